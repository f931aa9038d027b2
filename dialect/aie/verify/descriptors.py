"""Rules for static buffer descriptors and their channels."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from npuc.dialect.aie.verify.design import Design, Port, element_bits, integer, optional_integer
from npuc.dialect.aie.verify.layout import routed_ports
from npuc.dialect.mlir import ir
from npuc.dialect.target import (
    MAX_PADDING,
    MAX_RUNS,
    MAX_STATIC_SIZE,
    MEMTILE,
    NEIGHBOURLY_CHANNELS,
    WORD,
    Direction,
    Tile,
    TileKind,
)

WORD_BITS = 8 * WORD


def usable_descriptors(kind: TileKind, channel: int) -> range:
    """A memtile's even channels use the lower half of its descriptors, the odd ones the upper."""
    if kind is not MEMTILE:
        return range(kind.descriptors)
    half = kind.descriptors // 2
    return range(half, kind.descriptors) if channel % 2 else range(half)


def dma_reaches(port: Port, other: Tile) -> bool:
    sideways = port.tile.kind is MEMTILE and port.channel < NEIGHBOURLY_CHANNELS
    return other.row == port.tile.row and abs(other.column - port.tile.column) <= sideways


def check_channels(design: Design) -> Iterator[str]:
    routed = routed_ports(design)
    needed: Counter[tuple[Tile, range]] = Counter()
    numbers: Counter[tuple[Tile, int]] = Counter()
    for port, count in Counter(chain.port for chain in design.chains).items():
        if count > 1:
            yield f"{port} is started {count} times"
    for chain in design.chains:
        port, kind = chain.port, chain.port.tile.kind
        if port.channel >= kind.channels:
            yield f"there is no {port}: the tile has {kind.channels} channels"
        elif port not in routed:
            yield f"{port} has descriptors but no flow"
        if chain.repeats >= MAX_RUNS:
            yield f"{port} runs its task {chain.repeats + 1} times; at most {MAX_RUNS} fit"
        usable = usable_descriptors(kind, port.channel)
        for op in (op for block in chain.blocks for op in block if op.name == "aie.dma_bd"):
            needed[port.tile, usable] += 1
            if (number := optional_integer(op, "bd_id")) is not None:
                numbers[port.tile, number] += 1
                if number not in usable:
                    yield f"{port} uses descriptor {number}, not one of {usable[0]} to {usable[-1]}"
            buffer = design.buffers.get(op.operands[0])
            if buffer is not None and not dma_reaches(port, buffer.tile):
                yield f"{port} cannot reach {buffer}"
            yield from (f"a descriptor of {port} {problem}" for problem in _check_fields(op, port))
    for (tile, usable), count in needed.items():
        if count > len(usable):
            yield f"{tile} needs {count} descriptors where it has {len(usable)}"
    for (tile, number), count in numbers.items():
        if count > 1:
            yield f"descriptor {number} of {tile} is used {count} times"


def _check_fields(op: ir.Operation, port: Port) -> Iterator[str]:
    kind, memory = port.tile.kind, op.operands[0].type
    if len(op.operands) > 1:
        yield "has a size or offset that is not a constant"
        return
    bits, elements = element_bits(memory), math.prod(memory.shape)
    offset, length = integer(op, "static_offset", 0), integer(op, "static_len", elements)
    for name, value in (("offset", offset), ("length", length)):
        if value * bits % WORD_BITS:
            yield f"has a {name} of {value * bits // 8} bytes, which is not whole words"
    if length * bits // WORD_BITS > kind.max_length:
        yield f"moves {length * bits // WORD_BITS} words; at most {kind.max_length} fit"

    sizes, strides = (_innermost_first(op, name) for name in ("static_sizes", "static_strides"))
    yield from _check_dimensions(sizes, strides, bits, kind)
    reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)) + 1
    end = offset + (reach if sizes else length)
    if offset < 0 or end > elements:
        yield f"reaches element {end - 1} of a buffer of {elements}"
    if "pad_dimensions" in op.attributes:
        yield from _check_padding(op.attributes["pad_dimensions"], bits, port)


def _innermost_first(op: ir.Operation, name: str) -> list[int]:
    return list(op.attributes[name])[::-1] if name in op.attributes else []


def _check_dimensions(
    sizes: list[int], strides: list[int], bits: int, kind: TileKind
) -> Iterator[str]:
    if len(sizes) > kind.dimensions:
        yield f"has {len(sizes)} dimensions; a {kind.name} has {kind.dimensions}"
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        packed = axis == 0 and stride == 1
        if axis == 0 and not packed and bits < WORD_BITS:
            yield f"has an inner stride of {stride} over {bits}-bit elements; only 1 is possible"
        elif (size if packed else stride) * bits % WORD_BITS:
            yield f"has a dimension {axis} that is not whole words"
        elif not packed and not 1 <= stride * bits // WORD_BITS <= kind.max_stride:
            yield f"has a stride of {stride * bits // WORD_BITS} words, not 1 to {kind.max_stride}"
        wrap = size * bits // WORD_BITS if packed else size
        if size > MAX_STATIC_SIZE:
            yield f"has a size of {size}; mlir-aie takes at most {MAX_STATIC_SIZE}"
        elif axis + 1 < kind.dimensions and wrap > kind.max_wrap:
            yield f"has a wrap of {wrap}; at most {kind.max_wrap} fits"


def _check_padding(padding: ir.Attribute, bits: int, port: Port) -> Iterator[str]:
    if port.tile.kind is not MEMTILE or port.direction is not Direction.MM2S:
        yield "pads, which only a memtile's MM2S channels do"
        return
    # The attribute is mlir-aie's own, so only its text is at hand.
    pairs = re.findall(r"before = (\d+), const_pad_after = (\d+)", str(padding))
    for axis, pair in enumerate(reversed(pairs)):
        amount = max(map(int, pair)) * (bits if axis == 0 else WORD_BITS) // WORD_BITS
        limit = MAX_PADDING[axis] if axis < len(MAX_PADDING) else 0
        if amount > limit:
            yield f"pads dimension {axis} by {amount}; at most {limit} fits"
