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
from npuc.simulator.cores.lanes import F32, I16, apply, pick, splat, view
from npuc.simulator.native.primitives import I32, POINTER, VOID

DEPTH = 8
_PAIR = ir.VectorType(F32, 8)  # Two rows of a sum.
_WORDS = ir.VectorType(I32, 8)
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
        e.builder.call(_spreader(e, pairs), [spread, *(left.pointer for left in lefts)])
        for start in range(0, len(band), _KERNEL_STRIPS):
            tile = band[start : start + _KERNEL_STRIPS]
            rights = [strip[0].right.pointer for strip in tile]
            totals = [product.total for strip in tile for product in strip]
            e.builder.call(_kernel(e, pairs, len(tile)), [spread, *rights, *totals])


def _helper(e: Emitter, name: str, pointers: int) -> tuple[Any, Any]:
    """A function of the module, and a builder for its body if it has none yet."""
    module = e.function.module
    if name in module.globals:
        return module.globals[name], None
    function = ir.Function(module, ir.FunctionType(VOID, [POINTER] * pointers), name)
    function.linkage = "internal"
    function.attributes.add("nounwind")
    return function, ir.IRBuilder(function.append_basic_block())


def _at(builder: Any, pointer: Any, type_: Any, index: int) -> Any:
    return builder.gep(pointer, [I32(index)], source_etype=type_)


def _vectors(builder: Any, pointers: Sequence[Any], counts: Sequence[int]) -> list[Any]:
    return [
        _at(builder, pointer, _PAIR, index)
        for pointer, count in zip(pointers, counts, strict=True)
        for index in range(count)
    ]


def _spreader(e: Emitter, pairs: list[int]) -> Any:
    """For each k and each two rows, makes a vector of their two elements, four times each."""
    function, b = _helper(e, f"spread {pairs}", 1 + len(pairs))
    if b:
        spread, *lefts = function.args
        for pair, place in enumerate(_vectors(b, lefts, pairs)):
            words = b.load(place, typ=_WORDS, align=1)
            halves = b.shl(words, splat(_WORDS, 16)), b.and_(words, splat(_WORDS, 0xFFFF0000))
            for k in range(DEPTH):
                factor = pick(b, halves[k % 2], [k // 2] * 4 + [4 + k // 2] * 4)
                b.store(factor, _at(b, spread, _PAIR, k * _KERNEL_PAIRS + pair))
        b.ret_void()
    return function


def _doubled_row(builder: Any, right: Any, k: int) -> Any:
    """Row k of an 8 by 4 matrix, twice over in f32. Zeros between its lanes widen it."""
    half = ir.VectorType(I32, 4)
    words = builder.load(_at(builder, right, half, k // 2), typ=half, align=1)
    both_rows = view(builder, pick(builder, words, [0, 1, 2, 3] * 2), I16)
    columns = [start + k % 2 * 4 + column for start in (0, 8) for column in range(4)]
    order = [lane for column in columns for lane in (16 + column, column)]
    return view(builder, pick(builder, both_rows, order, both_rows.type(None)), F32)


def _kernel(e: Emitter, pairs: list[int], strips: int) -> Any:
    """Takes the spread operand, each strip's right operand, and then the totals, strip by strip."""
    function, b = _helper(e, f"multiply {pairs} {strips}", 1 + strips * (1 + len(pairs)))
    if b:
        spread, *rest = function.args
        places = _vectors(b, rest[strips:], pairs * strips)
        sums = [b.load(place, typ=_PAIR, align=1) for place in places]
        for k in range(DEPTH):
            rows = [_doubled_row(b, right, k) for right in rest[:strips]]
            for pair in range(sum(pairs)):
                factor = b.load(_at(b, spread, _PAIR, k * _KERNEL_PAIRS + pair), typ=_PAIR)
                for strip, row in enumerate(rows):
                    n = strip * sum(pairs) + pair
                    sums[n] = apply(b, "fmuladd", factor, row, sums[n])
        for total, place in zip(sums, places, strict=True):
            b.store(total, place, align=1)
        b.ret_void()
    return function
