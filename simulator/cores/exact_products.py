"""Exact bf16 products, M by 8 by 4, as calls of small kernels that work on memory.

A host vector holds two rows of a sum. A left operand is spread out once, for all the products that
share it, and a kernel works on 8 rows by 8 columns: enough sums to keep the host's multipliers
busy. Every sum still adds its products one at a time, in the order of k.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from npuc.simulator.cores.emitter import Emitter
from npuc.simulator.cores.lanes import F32, I16, apply, pick, view
from npuc.simulator.native.primitives import I32, POINTER, VOID

DEPTH = 8
_PAIR = ir.VectorType(F32, 8)  # Two rows of a sum.
_KERNEL_PAIRS, _KERNEL_STRIPS = 4, 2


class Factor(NamedTuple):
    """An operand in memory. Products share it if they have the same pointer."""

    pointer: Any
    rows: int


class Product(NamedTuple):
    """total += left @ right."""

    left: Factor
    right: Factor
    total: Any


def add_products(e: Emitter, products: Sequence[Product]) -> None:
    """No two of them have the same total."""
    strips: dict[Factor, list[Product]] = defaultdict(list)
    for product in products:
        strips[product.right].append(product)
    bands: dict[tuple[Factor, ...], list[list[Product]]] = defaultdict(list)
    for strip in strips.values():
        while strip:
            count = 2 if sum(p.left.rows for p in strip[:2]) <= 2 * _KERNEL_PAIRS else 1
            bands[tuple(product.left for product in strip[:count])].append(strip[:count])
            del strip[:count]
    spread = e.scratch(ir.ArrayType(_PAIR, DEPTH * _KERNEL_PAIRS))
    for lefts, band in bands.items():
        pairs = [left.rows // 2 for left in lefts]
        for start in range(0, len(band), _KERNEL_STRIPS):
            tile = band[start : start + _KERNEL_STRIPS]
            sources = [] if start else [left.pointer for left in lefts]
            rights = [strip[0].right.pointer for strip in tile]
            totals = [product.total for strip in tile for product in strip]
            kernel = _kernel(e.function.module, pairs, len(tile), spreads=not start)
            e.builder.call(kernel, [spread, *rights, *totals, *sources])


def _at(builder: Any, pointer: Any, type_: Any, index: int) -> Any:
    return builder.gep(pointer, [I32(index)], source_etype=type_)


def _vectors(builder: Any, pointers: Sequence[Any], counts: Sequence[int]) -> list[Any]:
    return [
        _at(builder, pointer, _PAIR, index)
        for pointer, count in zip(pointers, counts, strict=True)
        for index in range(count)
    ]


def _spread_column(builder: Any, rows: Any, k: int) -> Any:
    """Element k of each of two rows, four times over in f32."""
    halves = builder.load(rows, typ=ir.VectorType(I16, 2 * DEPTH), align=1)
    return _widened(builder, halves, [k] * 4 + [DEPTH + k] * 4)


def _widened(builder: Any, halves: Any, lanes: list[int]) -> Any:
    """Those of 16 lanes of bf16, in f32. Zeros between them widen them."""
    order = [each for lane in lanes for each in (16 + lane, lane)]
    return view(builder, pick(builder, halves, order, halves.type(None)), F32)


def _doubled_row(builder: Any, right: Any, k: int) -> Any:
    """Row k of an 8 by 4 matrix, twice over in f32."""
    half = ir.VectorType(I32, 4)
    words = builder.load(_at(builder, right, half, k // 2), typ=half, align=1)
    both_rows = view(builder, pick(builder, words, [0, 1, 2, 3] * 2), I16)
    columns = [start + k % 2 * 4 + column for start in (0, 8) for column in range(4)]
    return _widened(builder, both_rows, columns)


def _kernel(module: Any, pairs: list[int], strips: int, spreads: bool) -> Any:
    """Takes the spread operand, each strip's right operand, and then the totals, strip by strip.

    One that `spreads` takes the left operands too, and makes the spread operand as it goes.
    """
    name, count = f"multiply {pairs} {strips} {spreads}", len(pairs) * strips
    if name in module.globals:
        return module.globals[name]
    pointers = [POINTER] * (1 + strips + count + spreads * len(pairs))
    function = ir.Function(module, ir.FunctionType(VOID, pointers), name)
    function.linkage = "internal"
    function.attributes.add("nounwind")
    b, (spread, *rest) = ir.IRBuilder(function.append_basic_block()), function.args
    places = _vectors(b, rest[strips:][:count], pairs * strips)
    lefts = _vectors(b, rest[strips + count :], pairs) if spreads else []
    sums = [b.load(place, typ=_PAIR, align=1) for place in places]
    for k in range(DEPTH):
        rows = [_doubled_row(b, right, k) for right in rest[:strips]]
        for pair in range(sum(pairs)):
            place = _at(b, spread, _PAIR, k * _KERNEL_PAIRS + pair)
            factor = _spread_column(b, lefts[pair], k) if spreads else b.load(place, typ=_PAIR)
            if spreads:
                b.store(factor, place)
            for strip, row in enumerate(rows):
                n = strip * sum(pairs) + pair
                sums[n] = apply(b, "fmuladd", factor, row, sums[n])
    for total, place in zip(sums, places, strict=True):
        b.store(total, place, align=1)
    b.ret_void()
    return function
