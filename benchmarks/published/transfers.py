"""The designs that only move data, and the elementwise sum."""

from npuc.dialect.aie import ops
from npuc.dialect.machines import Generation
from npuc.dialect.mlir import arith, ir, memref, vector
from npuc.dialect.target import FIRST_CORE_ROW, MEMTILE_ROW, Direction, Tile
from published.builder import Rebuilt, building, holding, index, repeat

PROBE_BYTES = 4 * 2**20  # For each channel.
_OBJECT_BYTES = 4096
_LANES = 16


def probe(
    generation: Generation,
    columns: int,
    reads: int,
    writes: int = 0,
    rows: tuple[int, int] | None = None,
) -> Rebuilt:
    """Channels of each column stream to or from its memtile. `rows` is (bytes, stride)."""
    walk = [(PROBE_BYTES, 1)]
    runs = (1, 0)
    if rows:  # The same 256 rows again and again.
        walk, runs = [(rows[0], 1), (256, rows[1])], (PROBE_BYTES // (256 * rows[0]), 0)
    with building(generation.target) as design:
        shims = []
        for column in range(columns):
            for direction in [Direction.MM2S] * reads + [Direction.S2MM] * writes:
                shim = design.shim(column, direction)
                far = design.endless(Tile(column, MEMTILE_ROW), Direction(1 - direction), 2**16)
                design.connect(*((shim, far) if direction == Direction.MM2S else (far, shim)))
                design.task(shim, direction, len(shims) * 2**25, walk, runs, token=True)
                shims.append(shim)
        design.wait(shims)
    return design.rebuilt


def copy(
    generation: Generation, size: int, columns: int, channels: int, by_cores: bool = False
) -> Rebuilt:
    """Each pair of channels copies one contiguous chunk, through a memtile or a core."""
    chunk = size // (columns * channels)
    with building(generation.target) as design:
        pairs = []
        for column in range(columns):
            for channel in range(channels):
                place = Tile(column, FIRST_CORE_ROW + channel if by_cores else MEMTILE_ROW)
                source = result = design.ring(place, _OBJECT_BYTES)
                if by_cores:
                    result = design.ring(place, _OBJECT_BYTES)
                    kernel = design.kernel("copy", 8 * _OBJECT_BYTES / generation.memory_port_bits)
                    with design.core(place), holding([source], [result]):
                        ops.call(kernel, [])
                read, write = (design.shim(column, way) for way in (Direction.MM2S, Direction.S2MM))
                design.connect(read, design.fill(source))
                design.connect(design.drain(result), write)
                pairs.append((read, write))
        for number, (read, write) in enumerate(pairs):
            design.task(read, 0, number * chunk, [(chunk, 1)])
            design.task(write, 1, number * chunk, [(chunk, 1)], token=True)
        design.wait([write for _, write in pairs])
    return design.rebuilt


def add(generation: Generation, elements: int, columns: int, tile: int = 2048) -> Rebuilt:
    """A bf16 sum on one core of each column. Its loop was generated, so it is written out here."""
    chunk = 2 * elements // columns
    with building(generation.target) as design:
        bf16, writes = ir.BF16Type.get(), []
        lanes, whole = ir.VectorType.get([_LANES], bf16), ir.MemRefType.get([tile], bf16)
        for column in range(columns):
            place = Tile(column, FIRST_CORE_ROW)
            rings = a, b, c = [design.ring(place, 2 * tile) for _ in range(3)]
            with design.core(place):
                for slot in range(2):
                    x, y, z = (
                        memref.view(whole, r.buffer, index(slot * r.size), []) for r in rings
                    )
                    with holding([a, b], [c]), repeat(tile, _LANES) as at:
                        total = arith.addf(vector.load(lanes, x, [at]), vector.load(lanes, y, [at]))
                        vector.store(total, z, [at])
            for buffer, ring in enumerate((a, b)):
                design.connect(read := design.shim(column, Direction.MM2S), design.fill(ring))
                design.task(read, buffer, column * chunk, [(chunk, 1)])
            writes.append(design.shim(column, Direction.S2MM))
            design.connect(design.drain(c), writes[-1])
            design.task(writes[-1], 2, column * chunk, [(chunk, 1)], token=True)
        design.wait(writes)
    return design.rebuilt
