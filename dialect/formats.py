"""The block formats for weights, and how each chooses its codes and scales. A format is one entry.

`blocks` says what the fields mean. The names that start with q are those of GGUF.
"""

from functools import partial
from typing import Literal

import numpy as np

from npuc.dialect.blocks import EXPONENT_SHIFT, BlockFormat
from npuc.dialect.dtypes import DTYPES, Array, DType, bf16, f32
from npuc.dialect.errors import NpuError

RUN = 256  # Columns that share the f16 numbers of a format of two levels.


def _reciprocal(scales: Array) -> Array:
    """0 where there is none in f32. Such a scale is 0 in f16 anyway."""
    return np.nan_to_num(1 / scales, posinf=0, neginf=0)


def _peaks(x: Array, axis: int = -1) -> Array:
    """The first value of the largest magnitude."""
    return np.take_along_axis(x, np.abs(x).argmax(axis, keepdims=True), axis)


def _choose_q8_0(blocks: Array) -> tuple[Array, Array]:
    """The largest magnitude becomes 127. Ties round away from zero."""
    scales = np.abs(blocks).max(-1, keepdims=True) / np.float32(127)
    scaled = blocks * _reciprocal(scales)
    return np.trunc(2 * scaled) - np.trunc(scaled), scales


def _choose_signed(bits: int, blocks: Array) -> tuple[Array, Array]:
    """The peak becomes the lowest code. Ties round up."""
    half = 1 << bits - 1
    scales = _peaks(blocks) / np.float32(-half)
    biased = np.trunc(blocks * _reciprocal(scales) + np.float32(half + 0.5))
    return np.minimum(biased, 2 * half - 1) - half, scales


def _choose_from_minimum(bits: int, blocks: Array) -> tuple[Array, Array]:
    """The codes span the block's range. Ties round up."""
    low, most = blocks.min(-1, keepdims=True), 2**bits - 1
    scales = (blocks.max(-1, keepdims=True) - low) / np.float32(most)
    codes = np.trunc((blocks - low) * _reciprocal(scales) + np.float32(0.5))
    return np.clip(codes, 0, most), np.concatenate([scales, low], -1)


def _choose_k(bits: int, fine_bits: int, signed: bool, blocks: Array) -> tuple[Array, ...]:
    """Rounds the blocks' scales as if they were values, and then the values by what came of that.

    llama.cpp searches for better scales, so its own files are closer to their weights.
    """
    (*outer, count, size), low = blocks.shape, np.minimum(blocks.min(-1, keepdims=True), 0)
    codes, fine = (
        (-(2 ** (n - 1)), 2 ** (n - 1) - 1) if signed else (0, 2**n - 1) for n in (bits, fine_bits)
    )
    if signed:
        wanted = _peaks(blocks) / codes[0]
    else:
        wanted = np.concatenate([(blocks.max(-1, keepdims=True) - low) / codes[1], low], -1)
    run = RUN // size
    padded = np.pad(wanted, [*[(0, 0)] * len(outer), (0, -count % run), (0, 0)])
    coarse = _peaks(padded.reshape(*outer, -1, run, wanted.shape[-1]), -2) / max(fine, key=abs)
    scales = coarse[..., 0, :].astype(np.float16).astype(np.float32).repeat(run, -2)[..., :count, :]
    steps = np.clip(np.rint(wanted * _reciprocal(scales)), *fine)
    factors = scales * steps
    above = blocks if signed else blocks - factors[..., 1:]
    return np.clip(np.rint(above * _reciprocal(factors[..., :1])), *codes), scales, steps


def _choose_bfloat8_b(blocks: Array) -> tuple[Array, Array]:
    """The largest exponent is shared, and each value keeps 7 bits, rounded to nearest even.

    A scale is never subnormal, since the cores would take that for zero.
    """
    exponents = np.abs(blocks).max(-1, keepdims=True).view(np.int32) >> EXPONENT_SHIFT
    scales = (np.maximum(exponents - 6, 1) << EXPONENT_SHIFT).view(np.float32)
    return np.clip(np.rint(blocks / scales), -127, 127), scales


def _element_type(name: str) -> tuple[str, str, np.dtype[np.float32], Literal["block"]]:
    return name, f'!npu.block<"{name}">', f32.numpy, "block"


def _one_level(name: str, bits: int, has_minimum: bool = False) -> BlockFormat:
    choose = partial(_choose_from_minimum if has_minimum else _choose_signed, bits)
    return BlockFormat(*_element_type(name), 32, bits, "f16", choose, has_minimum)


def _two_levels(bits: int, block: int, fine_bits: int, has_minimum: bool) -> BlockFormat:
    choose = partial(_choose_k, bits, fine_bits, not has_minimum)
    return BlockFormat(*_element_type(f"q{bits}_k"), block, bits, "f16", choose, has_minimum, True)


bfloat8_b = BlockFormat(*_element_type("bfloat8_b"), 16, 8, "exponent", _choose_bfloat8_b)
bfp16 = BlockFormat(*_element_type("bfp16"), 8, 8, "exponent", _choose_bfloat8_b)
q8_0 = BlockFormat(*_element_type("q8_0"), 32, 8, "f16", _choose_q8_0)
q4_0, q4_1 = _one_level("q4_0", 4), _one_level("q4_1", 4, has_minimum=True)
q5_0, q5_1 = _one_level("q5_0", 5), _one_level("q5_1", 5, has_minimum=True)
q2_k = _two_levels(2, block=16, fine_bits=4, has_minimum=True)
q3_k = _two_levels(3, block=16, fine_bits=6, has_minimum=False)
q4_k = _two_levels(4, block=32, fine_bits=6, has_minimum=True)
q5_k = _two_levels(5, block=32, fine_bits=6, has_minimum=True)
q6_k = _two_levels(6, block=16, fine_bits=8, has_minimum=False)

_OF_GGUF = (q8_0, q4_0, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k)
FORMATS = {each.name: each for each in (bfloat8_b, bfp16, *_OF_GGUF)}
ELEMENT_TYPES: dict[str, DType] = {**DTYPES, **FORMATS}


def weight_format(name: object) -> DType:
    """The block format, or plain bf16, that a user means."""
    choices: dict[str, DType] = {bf16.name: bf16, **FORMATS}
    key = name.name if isinstance(name, DType) else name
    if not isinstance(key, str) or key not in choices:
        raise NpuError(f"unknown weight format {name!r}; the formats are {', '.join(choices)}")
    return choices[key]
