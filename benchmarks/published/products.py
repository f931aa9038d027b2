"""The published matrix products. Their cores ran C++, and are given a rate in place of code."""

from dataclasses import dataclass
from itertools import product

from npuc.dialect.aie import ops
from npuc.dialect.machines import Generation
from npuc.dialect.target import CORE_ROWS, FIRST_CORE_ROW, MEMTILE_ROW, QUEUE_DEPTH, Direction, Tile
from npuc.simulator.design import Port
from published.builder import Builder, Rebuilt, Ring, building, holding, repeat

_A, _B, _C = range(3)  # The host buffers.


@dataclass(frozen=True)
class Gemm:
    """Output stationary: A is broadcast along the rows of cores, and B along the columns."""

    shape: tuple[int, int, int]  # M, K and N,
    tile: tuple[int, int, int]  # and those of a core.
    element_bytes: tuple[int, int]  # Of the operands and of the result.
    macs_per_cycle: float  # Of one core.
    staged_k: int = 0  # Of a block in the memtile, if that is more than a core's.
    b_row_major: bool = False
    c_row_major: bool = True
    c_buffers: int = 1
    task_per_row: bool = False  # A shim task serves a whole row of result tiles, not just one.
    tasks_ahead: int = QUEUE_DEPTH

    @property
    def operations(self) -> int:
        return 2 * self.shape[0] * self.shape[1] * self.shape[2]


def gemm(generation: Generation, spec: Gemm) -> Rebuilt:
    (m, k, n), (operand, result) = spec.tile, spec.element_bytes
    columns, staged = generation.target.columns, spec.staged_k or k
    with building(generation.target) as design:
        clear = design.kernel("zero", 8 * m * n * result / generation.memory_port_bits)
        multiply = design.kernel("matmul", m * k * n / spec.macs_per_cycle)
        lefts, rights, results = {}, {}, {}
        for column, row in product(range(columns), range(CORE_ROWS)):
            place = Tile(column, FIRST_CORE_ROW + row)
            a = lefts[column, row] = design.ring(place, m * k * operand)
            b = rights[column, row] = design.ring(place, k * n * operand)
            c = results[column, row] = design.ring(place, m * n * result, spec.c_buffers)
            with design.core(place), holding(writes=[c]):
                ops.call(clear, [])
                with repeat(spec.shape[1] // k), holding([a, b]):
                    ops.call(multiply, [])
        a_reads, b_reads, writes = [], [], []
        for row in range(CORE_ROWS):
            cores = [lefts[column, row] for column in range(columns)]
            a_reads.append(_feed(design, row * columns // CORE_ROWS, m * staged * operand, cores))
        for column in range(columns):
            cores = [rights[column, row] for row in range(CORE_ROWS)]
            b_reads.append(_feed(design, column, n * staged * operand, cores))
            writes.append(_join(design, column, [results[column, row] for row in range(CORE_ROWS)]))
        _gemm_stream(design, spec, a_reads, b_reads, writes)
    return design.rebuilt


def _feed(design: Builder, column: int, size: int, cores: list[Ring]) -> Port:
    """A shim channel that reaches the cores through two buffers in the memtile."""
    read, staged = design.shim(column, Direction.MM2S), design.ring(Tile(column, MEMTILE_ROW), size)
    design.connect(read, design.fill(staged))
    design.connect(design.drain(staged), *map(design.fill, cores))
    return read


def _join(design: Builder, column: int, cores: list[Ring]) -> Port:
    staged = [design.ring(Tile(column, MEMTILE_ROW), core.size, core.depth) for core in cores]
    for core, ring in zip(cores, staged, strict=True):
        design.connect(design.drain(core), design.fill(ring))
    design.connect(design.drain(*staged), write := design.shim(column, Direction.S2MM))
    return write


def _gemm_stream(
    design: Builder, spec: Gemm, a_reads: list[Port], b_reads: list[Port], writes: list[Port]
) -> None:
    (height, depth, width), (m, k, n) = spec.shape, spec.tile
    (operand, result), staged = spec.element_bytes, spec.staged_k or k
    tall, wide = CORE_ROWS * m, len(writes) * n
    runs = width // wide if spec.task_per_row else 1

    def along_k(rows: int) -> list[tuple[int, int]]:
        block = staged * operand
        return [(block, 1), (rows, depth * operand), (depth // staged, block)]

    b_walk, b_stride = along_k(n), depth * operand
    if spec.b_row_major:
        b_walk = [(n * operand, 1), (k, width * operand), (depth // k, k * width * operand)]
        b_stride = operand
    c_walk, c_steps = [(n * result, 1), (tall, width * result)], (width * result, result)
    if not spec.c_row_major:
        c_walk, c_steps = [(tall * result, 1), (n, height * result)], (result, height * result)

    rounds = list(product(range(0, height, tall), range(0, width, wide * runs)))
    for number, (top, left) in enumerate(rounds):
        if number >= spec.tasks_ahead:
            design.wait(writes)
        for row, read in enumerate(a_reads):
            design.task(read, _A, (top + row * m) * depth * operand, along_k(m), (runs, 0))
        for column, (read, write) in enumerate(zip(b_reads, writes, strict=True)):
            first = left + column * n
            design.task(read, _B, first * b_stride, b_walk, (runs, wide * b_stride))
            corner = top * c_steps[0] + first * c_steps[1]
            design.task(write, _C, corner, c_walk, (runs, wide * c_steps[1]), token=True)
    design.wait(writes * min(spec.tasks_ahead, len(rounds)))


def direct_gemv(
    generation: Generation, shape: tuple[int, int], columns: int, rows: int, outputs: int
) -> Rebuilt:
    """bf16. A shim feeds each column's one core `rows` rows at a time; the vector stays there."""
    height, depth = shape[0] // columns, shape[1]
    with building(generation.target) as design:
        kernel = design.kernel("matvec", rows * depth / generation.lanes_multiplied)
        writes = []
        for column in range(columns):
            place = Tile(column, FIRST_CORE_ROW)
            a, x = design.ring(place, 2 * rows * depth), design.ring(place, 2 * depth, depth=1)
            y = design.ring(place, 2 * outputs)
            with (
                design.core(place),
                holding([x]),
                repeat(height // outputs),
                holding(writes=[y]),
                repeat(outputs // rows),
                holding([a]),
            ):
                ops.call(kernel, [])
            for buffer, ring, size in ((_B, x, x.size), (_A, a, 2 * height * depth)):
                design.connect(read := design.shim(column, Direction.MM2S), design.fill(ring))
                design.task(read, buffer, column * size * (buffer == _A), [(size, 1)])
            writes.append(design.shim(column, Direction.S2MM))
            design.connect(design.drain(y), writes[-1])
            design.task(writes[-1], _C, 2 * column * height, [(2 * height, 1)], token=True)
        design.wait(writes)
    return design.rebuilt


def staged_gemv(generation: Generation, shape: tuple[int, int], rows: int = 8) -> Rebuilt:
    """bf16. Each launch gives every column's one core `rows` rows, and waits for the results."""
    (height, depth), columns = shape, range(generation.target.columns)
    with building(generation.target) as design:
        kernel = design.kernel("matvec", rows * depth / generation.lanes_multiplied)
        reads, writes, vectors = [], [], []
        for column in columns:
            place = Tile(column, FIRST_CORE_ROW)
            a, x, y = (
                design.ring(place, 2 * size, depth=1) for size in (rows * depth, depth, rows)
            )
            with design.core(place), holding([a, x], [y]):
                ops.call(kernel, [])
            reads.append(_feed(design, column, a.size, [a]))
            writes.append(_join(design, column, [y]))
            vectors.append(design.fill(x))
        design.connect(vector_read := design.shim(0, Direction.MM2S), *vectors)
        for launch in range(0, height, rows * len(columns)):
            tops = [launch + column * rows for column in columns]
            for top, read in zip(tops, reads, strict=True):
                design.task(read, _A, 2 * top * depth, [(2 * rows * depth, 1)])
            design.task(vector_read, _B, 0, [(2 * depth, 1)])
            for top, write in zip(tops, writes, strict=True):
                design.task(write, _C, 2 * top, [(2 * rows, 1)], token=True)
            design.wait(writes)
    return design.rebuilt
