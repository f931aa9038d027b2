"""`vector.contract`, in the shapes that the targets have."""

import re
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from npuc.dialect.target import NPU1, NPU2
from npuc.simulator.cores import lanes
from npuc.simulator.cores.emitter import Emitter, Lowerings, unsupported
from npuc.simulator.cores.lanes import F32, I16, apply, join, like, pick, splat, view
from npuc.simulator.native.primitives import I32
from npuc.simulator.text.tree import Operation, Value

LOWERINGS = Lowerings()

_BLOCK_FLOAT = ((8, 8, 8), (4, 8, 8))  # On npu2, these round their bf16 operands to BFP16.
_SHAPES = {  # As (M, K, N).
    (NPU1, "bf16"): ((4, 8, 4),),
    (NPU1, "i8"): ((4, 8, 8),),
    (NPU1, "i16"): ((4, 2, 8),),
    (NPU2, "bf16"): ((4, 8, 4), (8, 8, 4), *_BLOCK_FLOAT),
    (NPU2, "i8"): ((8, 8, 8),),
    (NPU2, "i16"): ((8, 2, 8),),
}
_HOST_LANES = 8  # Products are written in pieces of this many, which LLVM need not split.


def _is_row_major(op: Operation) -> bool:
    maps = [re.findall(r"\w+", text.partition("->")[2]) for text in op.attributes["indexing_maps"]]
    if [len(axes) for axes in maps] != [2, 2, 2] or "add" not in op.attributes.get("kind", "add"):
        return False
    (m, k), (k2, n), result = maps
    return k == k2 and result == [m, n]


def _narrow_source(value: Value) -> tuple[Value, bool]:
    """The operand before any extension, and whether it is signed."""
    if value.owner and value.owner.name in ("arith.extf", "arith.extsi", "arith.extui"):
        return value.owner.operands[0], value.owner.name != "arith.extui"
    return value, True


@LOWERINGS.of("vector.contract")
def _contract(e: Emitter, op: Operation) -> Any:
    b = e.builder
    sources = [_narrow_source(operand) for operand in op.operands[:2]]
    left, right = (source.type for source, _ in sources)
    shape = (*left.sizes, *right.sizes[1:])
    if (
        not _is_row_major(op)
        or left.element != right.element
        or op.result.type.element != ("f32" if left.is_float else "i32")
        or shape not in _SHAPES.get((e.mode.target, left.element), ())
    ):
        raise unsupported(op, f"the product of {left} and {right} on {e.mode.target.name}")
    m, k, n = shape
    e.count_macs(m * k * n)
    x, y = (e.value(source) for source, _ in sources)
    total = e.value(op.operands[2])
    if left.is_float and shape not in _BLOCK_FLOAT:
        return bf16_product(b, x, y, total)
    if left.is_float:
        x = lanes.round_to_blocks(b, lanes.widen(b, x), 1, e.mode.rounding)
        y = lanes.round_to_blocks(b, lanes.widen(b, y), n, e.mode.rounding)
        return _wide_product(b, x, y, total, k)
    x, y = (lanes.resize(b, e.value(source), 32, signed) for source, signed in sources)
    if left.element == "i16":
        return _wide_product(b, x, y, total, k)
    # Eight products of bytes sum exactly in f32, where the host multiplies fastest.
    x, y = (b.sitofp(operand, like(operand, F32)) for operand in (x, y))
    product = _wide_product(b, x, y, like(total, F32)(None), k)
    return b.add(total, b.fptosi(product, total.type))


def _piece(builder: Any, vector: Any, number: int) -> Any:
    return pick(builder, vector, range(number * _HOST_LANES, (number + 1) * _HOST_LANES))


def _wide_product(builder: Any, x: Any, y: Any, total: Any, depth: int) -> Any:
    """total + x @ y, where a row of y fills one piece."""
    rows = [_piece(builder, y, k) for k in range(depth)]
    sums = []
    for row in range(total.type.count // _HOST_LANES):
        partial = _piece(builder, total, row)
        for k in range(depth):
            factor = pick(builder, x, [row * depth + k] * _HOST_LANES)
            if isinstance(x.type.element, ir.IntType):
                partial = builder.add(partial, builder.mul(factor, rows[k]))
            else:
                partial = apply(builder, "fmuladd", factor, rows[k], partial)
        sums.append(partial)
    return join(builder, sums)


def block_float_product(builder: Any, x: Sequence[Any], y: Sequence[Any], total: Any) -> Any:
    """total + x @ y.T, for 8 by 8 blocks that are each given as mantissas and exponents."""
    size = lanes.BFP_BLOCK
    rows = [i // size for i in range(size * size)]
    columns = [i % size for i in range(size * size)]

    def values(mantissas: Any, exponents: Any, blocks: list[int]) -> Any:
        whole = builder.sitofp(lanes.resize(builder, mantissas, 32, signed=True), total.type)
        return builder.fmul(whole, pick(builder, lanes.block_units(builder, exponents), blocks))

    turned = pick(builder, y[0], [c * size + r for r, c in zip(rows, columns, strict=True)])
    return _wide_product(
        builder, values(x[0], x[1], rows), values(turned, y[1], columns), total, size
    )


def _doubled_row(builder: Any, y: Any, k: int) -> Any:
    """Row k of an 8 by 4 bf16 matrix, twice over in f32. Zeros between its lanes widen it."""
    words = pick(builder, view(builder, y, I32), [k // 2 * 4 + i % 4 for i in range(_HOST_LANES)])
    both_rows = view(builder, words, I16)
    columns = [half + k % 2 * 4 + column for half in (0, 8) for column in range(4)]
    order = [lane for column in columns for lane in (16 + column, column)]
    return view(builder, pick(builder, both_rows, order, both_rows.type(None)), F32)


def bf16_product(builder: Any, x: Any, y: Any, total: Any) -> Any:
    """total + x @ y, for M by 8 and 8 by 4. A piece holds two rows of the result."""
    numbers = range(total.type.count // _HOST_LANES)
    sums = [_piece(builder, total, number) for number in numbers]
    pairs = [_piece(builder, view(builder, x, I32), number) for number in numbers]
    even = [builder.shl(words, splat(words.type, I16.width)) for words in pairs]
    odd = [builder.and_(words, splat(words.type, 0xFFFF0000)) for words in pairs]
    for k in range(8):
        row = _doubled_row(builder, y, k)
        for number, half in enumerate(odd if k % 2 else even):
            factor = pick(builder, view(builder, half, F32), [k // 2] * 4 + [4 + k // 2] * 4)
            sums[number] = apply(builder, "fmuladd", factor, row, sums[number])
    return join(builder, sums)
