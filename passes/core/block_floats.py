"""BFP16, the operands of npu2's fast multiplier: each 8 bytes of mantissa share an exponent.

These are the intrinsics that mlir-aie makes of a bf16 8x8x8 `vector.contract`. Called directly,
they let a block be converted once for all the products that it takes part in.
"""

from collections.abc import Sequence
from typing import NamedTuple

from npuc.dialect.isa import BLOCK
from npuc.dialect.mlir import ir, vector
from npuc.dialect.vector_unit import BFP16_8X8_8X8T
from npuc.passes.core.emitter import Code, integer, vector_of
from npuc.passes.core.lanes import Lanes
from npuc.passes.core.memory import Index

UNIT_BELOW = 6  # The binades from an exponent down to its mantissas' unit.
_ELEMENTS = BLOCK * BLOCK


class Block(NamedTuple):
    """8 by 8 numbers, with an exponent for each row. In memory the exponents come second."""

    mantissas: ir.Value
    exponents: ir.Value


def _types() -> list[ir.Type]:
    return [vector_of(_ELEMENTS, integer(8)), vector_of(BLOCK, integer(8))]


def convert(upper: Lanes, lower: Lanes) -> Block:
    """Rounds the upper and the lower four rows of a bf16 block."""
    code, lanes = upper.code, _ELEMENTS // 2
    wide = vector_of(lanes, ir.F32Type.get())
    halves = [
        code.intrinsic("v32bf16.to.v32accfloat", wide, half.view(lanes, ir.BF16Type.get()))
        for half in (upper, lower)
    ]
    return from_sums(code, halves)


def from_sums(code: Code, halves: Sequence[ir.Value]) -> Block:
    """Rounds the upper and the lower four rows of a block of f32."""
    whole = vector.shuffle(*halves, list(range(_ELEMENTS)))
    return Block(*code.intrinsic_results("v64accfloat.to.v64bfp16ebs8", _types(), whole))


def load(at: Index) -> Block:
    return Block(*at.load_record(_types()))


def store(at: Index, block: Block) -> None:
    at.store_vectors([block.mantissas])
    (at + _ELEMENTS).store_vectors([block.exponents])


def add_product(code: Code, total: ir.Value, left: Block, right: Block) -> ir.Value:
    """total + left @ right.T, in f32."""
    words = code.bitcast(total, vector_of(_ELEMENTS, integer(32)))
    operands = (*left, *right, words, BFP16_8X8_8X8T)
    result = code.intrinsic("BFP576.BFP576.ACC2048.mac.conf", words.type, *operands)
    return code.bitcast(result, total.type)
