"""`vector.contract`, in the shapes that the targets have."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import ir

from npuc.dialect.generic.tree import Operation, Value
from npuc.dialect.target import AIE2, AIE2P
from npuc.simulator.cores import lanes, sums
from npuc.simulator.cores.emitter import Emitter, Lowerings, unsupported
from npuc.simulator.cores.grouping import PRODUCTS, casts_to, narrow_source
from npuc.simulator.cores.lanes import F32, apply, join, like, pick
from npuc.simulator.native.primitives import I32

LOWERINGS = Lowerings()

_BLOCK_FLOAT = ((8, 8, 8), (4, 8, 8))  # On npu2, these round their bf16 operands to BFP16.
_SHAPES = {  # As (M, K, N).
    (AIE2, "bf16"): ((4, 8, 4),),
    (AIE2, "i8"): ((4, 8, 8),),
    (AIE2, "i16"): ((4, 2, 8),),
    (AIE2P, "bf16"): ((4, 8, 4), (8, 8, 4), *_BLOCK_FLOAT),
    (AIE2P, "i8"): ((8, 8, 8),),
    (AIE2P, "i16"): ((8, 2, 8),),
}
_HOST_LANES = 8  # Products are written in pieces of this many, which LLVM need not split.


def _is_row_major(op: Operation) -> bool:
    maps = [re.findall(r"\w+", text.partition("->")[2]) for text in op.attributes["indexing_maps"]]
    if [len(axes) for axes in maps] != [2, 2, 2] or "add" not in op.attributes.get("kind", "add"):
        return False
    (m, k), (k2, n), result = maps
    return k == k2 and result == [m, n]


def _shape(e: Emitter, op: Operation) -> tuple[int, int, int]:
    """M, K and N, if the target has such a product."""
    left, right = (narrow_source(operand)[0].type for operand in op.operands[:2])
    shape = (*left.sizes, *right.sizes[1:])
    if (
        not _is_row_major(op)
        or left.element != right.element
        or op.result.type.element != ("f32" if left.is_float else "i32")
        or shape not in _SHAPES.get((e.mode.target.architecture, left.element), ())
    ):
        raise unsupported(op, f"the product of {left} and {right} on {e.mode.target.name}")
    m, k, n = shape
    if (right.sizes, op.result.type.sizes, op.operands[2].type) != ((k, n), (m, n), op.result.type):
        raise ValueError("its types do not agree")
    return m, k, n


def _accumulator(e: Emitter, total: Value) -> Any:
    """Memory that holds the total, and may be changed."""
    casts = casts_to(total)
    if casts[-1] in e.carried and all(e.uses[value] == 1 for value in casts):
        return e.cell(casts[-1])
    return e.copy(e.fresh(total))


@LOWERINGS.of(PRODUCTS)
def _batch(e: Emitter, batch: Operation) -> None:
    chains: list[list[Operation]] = batch.attributes["members"]
    totals = [_accumulator(e, chain[0].operands[2]) for chain in chains]

    @cache
    def factor(value: Value) -> Any:
        return e.homes.get(value) or e.copy(e.value(value))

    def part(pointer: Any, number: int) -> Any:
        """Four rows of a left operand take as many bytes as four of a total."""
        return e.builder.gep(pointer, [I32(number)], source_etype=ir.VectorType(F32, sums.LANES))

    for step in range(max(map(len, chains))):
        products = []
        for chain, total in zip(chains, totals, strict=True):
            for op in chain[step : step + 1]:
                m, k, n = _shape(e, op)
                e.count_macs(m * k * n)
                x, y = (casts_to(narrow_source(value)[0])[-1] for value in op.operands[:2])
                products += [
                    sums.Product(part(total, n), part(factor(x), n), factor(y))
                    for n in range(m // sums.SIDE)
                ]
        sums.add_products(e.builder, products)
    for chain, total in zip(chains, totals, strict=True):
        e.load(chain[-1].result, total)


@LOWERINGS.of("vector.contract")
def _contract(e: Emitter, op: Operation) -> Any:
    """All but the exact bf16 products, which come in batches."""
    b, (m, k, n) = e.builder, _shape(e, op)
    e.count_macs(m * k * n)
    sources = [narrow_source(operand) for operand in op.operands[:2]]
    left = sources[0][0].type
    x, y = (e.value(source) for source, _ in sources)
    total = e.value(op.operands[2])
    if left.is_float:
        x = lanes.round_to_blocks(b, lanes.widen(b, x), 1, e.mode.rounding)
        y = lanes.round_to_blocks(b, lanes.widen(b, y), n, e.mode.rounding)
        return sums.add(b, total, _wide_product(b, x, y, total.type(None), k))
    x, y = (lanes.resize(b, e.value(source), 32, signed) for source, signed in sources)
    if left.element == "i16":
        return _wide_product(b, x, y, total, k)
    return byte_product(b, x, y, total)


def byte_product(b: Any, x: Any, y: Any, total: Any) -> Any:
    """Of widened bytes, 8 deep. They sum exactly in f32, where the host multiplies fastest."""
    x, y = (b.sitofp(operand, like(operand, F32)) for operand in (x, y))
    product = _wide_product(b, x, y, like(total, F32)(None), _HOST_LANES)
    return b.add(total, b.fptosi(product, total.type))


def _piece(builder: Any, vector: Any, number: int) -> Any:
    return pick(builder, vector, range(number * _HOST_LANES, (number + 1) * _HOST_LANES))


def _wide_product(builder: Any, x: Any, y: Any, total: Any, depth: int) -> Any:
    """total + x @ y, where a row of y fills one piece."""
    rows = [_piece(builder, y, k) for k in range(depth)]
    pieces = []
    for row in range(total.type.count // _HOST_LANES):
        partial = _piece(builder, total, row)
        for k in range(depth):
            factor = pick(builder, x, [row * depth + k] * _HOST_LANES)
            if isinstance(x.type.element, ir.IntType):
                partial = builder.add(partial, builder.mul(factor, rows[k]))
            else:
                partial = apply(builder, "fmuladd", factor, rows[k], partial)
        pieces.append(partial)
    return join(builder, pieces)


def block_float_product(builder: Any, x: Sequence[Any], y: Sequence[Any], total: Any) -> Any:
    """total + x @ y.T, for 8 by 8 blocks that are each given as mantissas and exponents.

    The eight products of an element share their unit, so they reach the adder as one exact term.
    """
    size = lanes.BFP_BLOCK
    rows = [i // size for i in range(size * size)]
    columns = [i % size for i in range(size * size)]

    def values(mantissas: Any, exponents: Any, blocks: list[int]) -> Any:
        whole = builder.sitofp(lanes.resize(builder, mantissas, 32, signed=True), total.type)
        return builder.fmul(whole, pick(builder, lanes.block_units(builder, exponents), blocks))

    turned = pick(builder, y[0], [c * size + r for r, c in zip(rows, columns, strict=True)])
    factors = values(x[0], x[1], rows), values(turned, y[1], columns)
    return sums.add(builder, total, _wide_product(builder, *factors, total.type(None), size))


def bf16_product(e: Emitter, x: Any, y: Any, total: Any) -> Any:
    """total + x @ y, for 4 by 8 and 8 by 4."""
    if (x.type.count, y.type.count, total.type.count) != (32, 32, 16):
        raise ValueError("its types do not agree")
    result = e.copy(total)
    sums.add_products(e.builder, [sums.Product(result, e.copy(x), e.copy(y))])
    return e.builder.load(result, typ=total.type, align=1)
