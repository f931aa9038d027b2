"""Code that Peano has built, rebuilt from its description, and what Peano made of it.

Listings are those of llvm/test/CodeGen/AIE in Xilinx/llvm-aie. A listing's bytes are added up from
its bundles' formats. The ELF files are in Soket1/llama.cpp-xdna at da83b9a9. Cases go to the two
halves in turn. Descriptors of several dimensions and load FIFOs are rebuilt as plain pointers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product

from npuc.dialect.core.cycles import call_cycles
from npuc.dialect.core.schedule import Schedule, schedule
from npuc.dialect.generic.tree import Value
from npuc.dialect.machines import MACHINES, Generation
from npuc.dialect.machines import NPU1_GENERATION as NPU1
from npuc.dialect.machines import NPU2_GENERATION as NPU2
from npuc.dialect.target import OWN_LOCKS
from published.code import MEMORY, Code, vector
from published.products import Gemm, gemm
from published.rows import STRIX, Row

BF16, F32, WORDS = vector(32, "bf16"), vector(32, "f32"), vector(16, "i32")
BLOCK, SUMS, BYTES = vector(64, "i8"), vector(64, "f32"), vector(32, "i8")
BLOCK_MAC = "BFP576.BFP576.ACC2048.mac.conf"


def _two_by_two(c: Code, sums: list[Value], lefts: list[Value], rights: list[Value]) -> None:
    pairs = zip(sums, product(lefts, rights), strict=True)
    sums[:] = [c.call(BLOCK_MAC, SUMS, *pair, total, 780) for total, pair in pairs]


def block_float_gemm() -> Code:
    """Both operands are converted in the loop, and the right one is transposed first."""
    c = Code(3)
    (a, b, out), ones = c.memories, c.splat(vector(64, "bf16"))
    with c.loop(c.numbers[0], [c.load(out, 256 * n, SUMS) for n in range(4)], 4) as (k, sums):
        left, right, lefts, rights = c.at(a, k, 256), c.at(b, k, 256), [], []
        for first in (0, 128):
            halves = [c.widened(c.load(left, first + n, BF16)) for n in (0, 64)]
            lefts.append(c.block_floats(c.joined(*halves)))
        for first in (0, 128):
            pair = [c.load(right, first + n, BF16) for n in (0, 64)]
            turned = c.joined(c.moved(*pair, 52), c.moved(*pair, 53))
            rights.append(c.block_floats(c.call("I1024.bf.mul.conf", SUMS, turned, ones, 60)))
        _two_by_two(c, sums, lefts, rights)
    return c.finished()


def gelu_indices() -> Code:
    c = Code(2)
    with c.loop(c.numbers[0], least=8) as (n, _):
        x = c.widened(c.load(c.at(c.memories[0], n, 64), 0, BF16))
        x = c.narrowed(c.call("accfloat.add.conf", F32, x, c.splat(F32), 60))
        for _ in range(2):
            x = c.narrowed(c.call("I512.bf.mul.conf", F32, x, c.splat(BF16), 828))
        x = c.moved(c.moved(x), c.moved(x), 2)
        c.store(c.at(c.memories[1], n, 64), 0, c.moved(c.moved(x, c.splat(BF16)), c.splat(BF16)))
    return c.finished()


def to_block_floats() -> Code:
    c = Code(3, numbers=0)
    source, result, parameters = c.memories
    count, *strides = (c.load(parameters, 4 * n, "index") for n in range(3))
    with c.loop(count, least=4) as (n, _):
        here, there = c.at(source, n, strides[0]), c.at(result, n, strides[1])
        halves = [c.widened(c.load(here, offset, BF16)) for offset in (0, 64)]
        block = c.block_floats(c.joined(*halves))
        for offset in (0, 64):
            c.store(there, offset, block)
    return c.finished()


def bf16_sum() -> Code:
    c = Code(4)
    a, b, out, parameters = c.memories
    strides = [c.load(parameters, offset, "index") for offset in (32, 36)]
    with c.loop(c.numbers[0], least=6) as (n, _):
        places, there = (
            [c.at(x, n, by) for x, by in zip((a, b), strides, strict=True)],
            c.at(out, n, 128),
        )
        terms = [[c.widened(c.load(x, offset, BF16)) for x in places] for offset in (0, 64)]
        totals = [c.narrowed(c.call("accfloat.add.conf", F32, *pair, 60)) for pair in terms]
        for offset, total in zip((0, 64), totals, strict=True):
            c.store(there, offset, total)
    return c.finished()


def depthwise() -> Code:
    c = Code(4)
    image, weights, bias, out = c.memories
    start = c.widened(c.load(bias, 0, BF16))
    with c.loop(c.numbers[0], [start, start], least=2) as (n, sums):
        here = c.at(image, n, 192)
        x = [c.load(here, 64 * i, BF16) for i in range(3)]
        rows = [[x[i], *(c.moved(x[i], x[i + 1], by) for by in (16, 32, 48))] for i in range(2)]
        w = c.load(c.at(weights, n, 64), 0, BF16)
        taps = [c.moved(w) for _ in range(4)]
        for i, j in product(range(2), range(4)):
            sums[i] = c.call("I512.bf.mac.conf", F32, rows[i][j], taps[j], sums[i], 60)
    c.store(out, 0, c.moved(c.moved(*map(c.narrowed, sums), 2), c.splat(BF16)))
    return c.finished()


def block_float_convolution() -> Code:
    c = Code(3)
    a, b, out = c.memories
    with c.loop(c.numbers[0], [c.load(out, 256 * n, SUMS) for n in range(4)], 6) as (k, sums):
        left, right = c.at(a, k, 144), c.at(b, k, 144)
        pair, rights = ([c.load(x, 72 * n, BLOCK) for n in range(2)] for x in (left, right))
        _two_by_two(c, sums, [c.moved(*pair, mode) for mode in (52, 53)], rights)
    return c.finished()


def i8_product_in_order() -> Code:
    """Nothing promises a number of turns, and the second load stays behind the first store."""
    c = Code(3, aliased=True)
    with c.loop(c.numbers[0]) as (n, _):
        a, b, out = (c.at(memory, n, 64) for memory in c.memories)
        for offset in (0, 32):
            factors = c.load(a, offset, BYTES), c.load(b, offset, BYTES)
            wide = c.call("acc32.mul.conf", vector(32, "i32"), *factors, 808)
            c.store(out, offset, c.call("acc32.srs", BYTES, wide))
    return c.finished()


def i8_sum() -> Code:
    c, wide = Code(3), vector(32, "i32")
    with c.loop(c.numbers[0], least=2) as (n, _):
        a, b, out = (c.at(memory, n, 128) for memory in c.memories)
        for offset in range(0, 128, 32):
            terms = [c.call("acc32.ups", wide, c.load(x, offset, BYTES)) for x in (a, b)]
            c.store(out, offset, c.call("acc32.srs", BYTES, c.call("add.acc", wide, *terms, 0)))
    return c.finished()


def tanh_by_parabola() -> Code:
    """Each factor has 16 lanes, so the upper half of its register is cleared by a move."""
    c, half, total = Code(3, numbers=0), vector(16, "bf16"), vector(16, "f32")
    two, high, low, mask, small, quarter = (c.splat(BF16) for _ in range(6))
    start, one = c.splat(total), c.splat(total)

    def mac(x: Value, y: Value, *sum_: Value) -> Value:
        return c.call(f"aie2.bf.{'mac' if sum_ else 'mul'}16.conf", total, x, y, *sum_, 60)

    with c.loop(c.load(c.memories[2], 0, "index"), least=3) as (n, _):
        here, there = (c.at(memory, n, 64) for memory in c.memories[:2])
        for offset, x in [(offset, c.load(here, offset, half)) for offset in (0, 32)]:
            x = c.call("vmin", BF16, c.narrowed(mac(two, x)), high)
            x = c.moved(x, low)
            slope = c.narrowed(mac(small, c.moved(c.moved(x, mask))))
            x = c.moved(x)
            y = c.narrowed(mac(slope, x, mac(x, quarter, start)))
            c.store(there, offset, c.narrowed(c.call("sub.accfloat", total, mac(y, two), one, 28)))
    return c.finished()


def i8_convolution() -> Code:
    c, wide = Code(3), vector(32, "i32")
    (image, weights, out), zeros = c.memories, c.splat(WORDS)
    first = [*(c.load(out, 128 * n, wide) for n in range(8)), zeros, zeros]
    with c.loop(c.numbers[0], first, least=3) as (k, values):
        here, there = c.at(image, k, 128), c.at(weights, k, 128)
        rows = [c.moved(values[8 + i], c.load(here, 64 * i, WORDS), 33) for i in range(2)]
        pair = [c.moved(*rows, mode) for mode in (2, 3)]
        lefts = [*pair, *(c.moved(x, zeros, 11) for x in pair)]
        pairs = product([c.load(there, 64 * i, WORDS) for i in range(2)], lefts)
        sums = zip(pairs, values, strict=False)
        values[:] = [*(c.call("acc32.mac.conf", wide, *p, total, 8) for p, total in sums), *rows]
    return c.finished()


def running_sum() -> Code:
    c = Code(2, aliased=True)
    out, source = c.memories
    with c.loop(c.numbers[0], [c.load(out, 0, "i32")]) as (n, total):
        total[0] = c.arith("addi", total[0], c.value("memref.load", [source, n], "i32"))
        c.store(out, 0, total[0])
    return c.finished()


def clear(vectors: int) -> Code:
    c = Code(1, numbers=0)
    with c.loop(vectors) as (n, _):
        c.store(c.at(c.memories[0], n, 64), 0, c.splat(WORDS))
    return c.finished()


def narrowing_copy() -> Code:
    c = Code(2)
    with c.loop(c.numbers[0]) as (n, _):
        x = c.load(c.at(c.memories[0], n, 64), 0, vector(16, "f32"))
        c.store(c.at(c.memories[1], n, 32), 0, c.narrowed(x))
    return c.finished()


def gemm_core(converts: bool) -> Code:
    """Three loops with 64-bit counters around calls, over buffers that take turns."""
    c = Code(0, numbers=0)

    def buffer() -> Value:
        return c.value("memref.get_global", [], MEMORY)

    def lock(number: int) -> None:
        c.add("aie.use_lock", [c.constant(OWN_LOCKS + number), c.constant(-1)])

    def acquire(ring: int) -> Value:
        lock(2 * ring)
        second = c.arith("cmpi", c.load(turns, 4 * ring, "i32"), c.constant(1))
        return c.value("arith.select", [second, buffer(), buffer()], MEMORY)

    def release(ring: int) -> None:
        lock(2 * ring + 1)
        turn = c.load(turns, 4 * ring, "i32")
        up, down = (c.arith("addi", turn, c.constant(step)) for step in (1, -1))
        wraps = c.arith("cmpi", up, c.constant(1))
        c.store(turns, 4 * ring, c.value("arith.select", [wraps, down, up], "i32"))

    turns, counts = buffer(), buffer()
    for ring in range(3):
        c.store(turns, 4 * ring, c.constant(0))
    with c.loop(c.constant(2**63 - 1, "i64")):
        lock(6)
        steps, tiles = (c.load(counts, 8 * n, "i64") for n in range(2))
        with c.loop(tiles):
            total = buffer() if converts else acquire(2)
            c.add("func.call", [total], callee="zero")
            with c.loop(steps):
                c.add("func.call", [acquire(0), acquire(1), total], callee="matmul")
                release(0)
                release(1)
            if converts:
                lock(4)
                c.add("func.call", [total, buffer(), c.constant(4096)], callee="convert")
            release(2)
    return c.finished()


def blocked_product(shape: tuple[int, int, int], element: str, side: int, tile: int) -> Code:
    """A tile of constant size. Each turn keeps `side` by `side` blocks, and spells out all of k."""
    c, (m, k, n) = Code(3, numbers=0), shape
    total = vector(f"{m}x{n}", "i32" if element == "i8" else "f32")
    with c.loop(tile // (side * m)) as (row, _), c.loop(tile // (side * n)) as (column, _):
        a, b = c.at(c.memories[0], row, 1024), c.at(c.memories[1], column, 1024)
        out = c.at(c.at(c.memories[2], row, 4096), column, 1024)
        sums = [c.load(out, 256 * i, total) for i in range(side * side)]
        for step in range(tile // k):
            lefts = [c.load(a, step, vector(f"{m}x{k}", element)) for _ in range(side)]
            rights = [c.load(b, step, vector(f"{k}x{n}", element)) for _ in range(side)]
            pairs = zip(product(lefts, rights), sums, strict=True)
            sums = [c.contract(*pair, each) for pair, each in pairs]
        for i, each in enumerate(sums):
            c.store(out, 256 * i, each)
    return c.finished()


def outer_products() -> Code:
    """An exact product of 64 cubed on npu2, as sums of spread columns times spread rows."""
    c = Code(3, numbers=0)
    with c.loop(32) as (block, _):
        out = c.at(c.memories[2], block, 512)
        with c.loop(8, [c.load(out, 128 * n, F32) for n in range(4)]) as (k, sums):
            a, b = (c.at(memory, k, 256) for memory in c.memories[:2])
            lefts = [c.moved(c.load(a, 64 * n, BF16), 29) for n in range(2)]
            for half in range(2):
                rights = [c.load(b, 128 * n + 64 * half, BF16) for n in range(2)]
                for _ in range(4):
                    pairs = product([c.moved(c.moved(x), 28) for x in lefts], map(c.moved, rights))
                    sums[:] = [
                        c.call("I512.bf.mac.conf", F32, *pair, total, 60)
                        for pair, total in zip(pairs, sums, strict=True)
                    ]
        for n, total in enumerate(sums):
            c.store(out, 128 * n, total)
    return c.finished()


def packed_product() -> Code:
    """64 cubed, with both operands in BFP16, and sums that are kept in bf16."""
    c = Code(3, numbers=0)
    with c.loop(16) as (block, _):
        a, b, out = (c.at(memory, block, 1152) for memory in c.memories)
        halves = [c.widened(c.load(out, 64 * n, BF16)) for n in range(8)]
        sums = [c.joined(*halves[n : n + 2]) for n in range(0, 8, 2)]
        for _ in range(8):
            _two_by_two(c, sums, *([c.load(x, 0, BLOCK) for _ in range(2)] for x in (a, b)))
        for n, total in enumerate(sums):
            c.store(out, 128 * n, c.narrowed(total))
    return c.finished()


def _in_whole_design(cycles: int) -> int:
    """gemm-23's time for 32 cubed on a core, with the transfers that it does not overlap."""
    spec = Gemm((2048,) * 3, (128, 32, 64), (2, 4), 32**3 / cycles, 512, tasks_ahead=1)
    row = Row("gemm-23", STRIX, partial(gemm, spec=spec), spec.operations)
    return round(row.modelled_seconds() * MACHINES[STRIX].clock_hertz * 32 / 64**3)


@dataclass(frozen=True)
class Case:
    """`real` counts the bundles of a loop's turn, a function's bytes, or a call's cycles."""

    source: str
    generation: Generation
    build: Callable[[], Code]
    unit: str
    real: float
    fitted: bool = False

    @cached_property
    def modelled(self) -> int:
        code = self.build()
        found: Schedule = schedule(code.function, self.generation, code.least_trips)
        if self.unit == "cycles":
            cycles = call_cycles("", (), {"": (code.function, found)})
            return _in_whole_design(cycles) if self.source == "gemm-23" else cycles
        return found.program_bytes if self.unit == "bytes" else found.turns.popitem()[1].bundles

    @property
    def error(self) -> float:
        """Positive where the model is slower or larger than Peano."""
        return self.modelled / self.real - 1


_TURNS = [
    ("gemm-bfp16.ll", NPU2, block_float_gemm, 8),
    ("gelu-templated.ll", NPU2, gelu_indices, 6),
    ("conv2d_bfp16_convert.ll", NPU2, to_block_floats, 4),
    ("add-att-broadcasting.ll", NPU2, bf16_sum, 5),
    ("conv2d-dw-bf16.ll", NPU2, depthwise, 12),
    ("conv2d_bfp16_kernel_red.ll", NPU2, block_float_convolution, 4),
    ("Mul2D.ll", NPU1, i8_product_in_order, 32),
    ("Add2D-red.ll", NPU1, i8_sum, 11),
    ("TanhTemplated-swp.ll", NPU1, tanh_by_parabola, 19),
    ("Conv2D-red-swp.ll", NPU1, i8_convolution, 9),
    ("hardware-loops/simple.ll", NPU1, running_sum, 11),
]
_SIZES = [
    ("ore-hardware-loops.ll", NPU2, to_block_floats, 304),
    ("add-att-broadcasting.ll", NPU2, bf16_sum, 256),
    ("conv2d-dw-bf16.ll", NPU2, depthwise, 352),
    ("TanhTemplated-swp.ll", NPU1, tanh_by_parabola, 608),
    ("ELF, core with f32 sums", NPU2, partial(gemm_core, True), 768),
    ("ELF, core with bf16 sums", NPU2, partial(gemm_core, False), 816),
    ("ELF, zero_f32", NPU2, partial(clear, 256), 176),
    ("ELF, convert_copy_f32_to_bf16", NPU2, narrowing_copy, 208),
]
# Cycles of one tile. The blocking is assumed but for core_kernel-101, and so is a clock of 1.6 GHz
# for core_kernel-13. gemm-24 runs on one column, so its time is all put down to the cores.
_CALLS = [
    ("core_kernel-13", NPU1, partial(blocked_product, (4, 8, 4), "bf16", 1, 32), 32**3 / 41.9),
    ("core_kernel-14", NPU2, partial(blocked_product, (8, 8, 8), "i8", 2, 64), 64**3 / 237.5),
    ("core_kernel-101", NPU2, packed_product, 563),
    ("gemm-23", NPU2, partial(blocked_product, (8, 8, 8), "bf16", 2, 32), 32**3 / 47.9),
    ("gemm-24", NPU2, outer_products, 64**3 / 24.6),
]
CASES = [
    Case(source, generation, build, unit, real, fitted=number % 2 == 0)
    for unit, cases in (("bundles", _TURNS), ("cycles", _CALLS), ("bytes", _SIZES))
    for number, (source, generation, build, real) in enumerate(cases)
]
TIMED = [case for case in CASES if case.unit != "bytes"]
SIZED = [case for case in CASES if case.unit == "bytes"]
