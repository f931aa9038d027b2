"""GGUF's quantised rows as codes and scales. The `gguf` package gives only their values."""

from collections.abc import Callable

import gguf
import numpy as np

from npuc.dialect.blocks import BlockFormat, Blocks
from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError

# Each takes stored blocks, one a row. It gives the unsigned codes, the f16 numbers, and in a format
# of two levels the fine ones as [blocks, 1 or 2].
_Reader = Callable[[Array], tuple[Array, ...]]


def blocks_of(format_: BlockFormat, rows: Array) -> Blocks:
    _, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format_.name.upper()]]
    codes, coarse, *fine = READERS[format_.name](rows.reshape(-1, size))
    scales = np.ascontiguousarray(coarse).view(np.float16).astype(np.float32)
    if not np.isfinite(scales).all():
        raise NpuError("a scale is not finite, so the file is damaged")
    if format_.has_fine and format_.has_minimum:
        scales[:, 1] *= -1
    shape = (len(rows), -1, scales.shape[-1])
    return Blocks(
        (codes - np.uint8(format_.bias)).view(np.int8).reshape(len(rows), -1, format_.block),
        scales.repeat(codes.shape[1] // format_.block, 0).reshape(shape),
        *(each.view(np.int8).reshape(shape) for each in fine),
    )


def _fields(data: Array, bits: int, run: int) -> Array:
    """Each `run` bytes give first all their lowest fields of so many bits, and then the next."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1
    return np.reshape(fields, (len(data), -1))


def _four_bits(x: Array) -> tuple[Array, Array]:
    return _fields(x[:, -16:], 4, 16), x[:, :-16]


def _five_bits(x: Array) -> tuple[Array, Array]:
    return _fields(x[:, -16:], 4, 16) | _fields(x[:, -20:-16], 1, 1) << 4, x[:, :-20]


def _q2_k(x: Array) -> tuple[Array, ...]:
    return _fields(x[:, 16:80], 2, 32), x[:, 80:], _fields(x[:, :16], 4, 1)


def _q3_k(x: Array) -> tuple[Array, ...]:
    fine = _fields(x[:, 96:104], 4, 8) | _fields(x[:, 104:108], 2, 4) << 4
    codes = _fields(x[:, 32:96], 2, 32) | _fields(x[:, :32], 1, 32) << 2
    return codes, x[:, 108:], fine - np.uint8(32)


def _six_bit_pairs(x: Array) -> Array:
    """Of eight scales and minimums, the last four keep their top bits in the first four's bytes."""
    first = x[:, 4:12]
    last = _fields(x[:, 12:16], 4, 4) | first >> 6 << 4
    return np.concatenate([each.reshape(-1, 2, 4) for each in (first & 63, last)], -1).swapaxes(
        1, 2
    )


def _q4_k(x: Array) -> tuple[Array, ...]:
    return _fields(x[:, 16:], 4, 32), x[:, :4], _six_bit_pairs(x)


def _q5_k(x: Array) -> tuple[Array, ...]:
    codes = _fields(x[:, 48:], 4, 32) | _fields(x[:, 16:48], 1, 32) << 4
    return codes, x[:, :4], _six_bit_pairs(x)


def _q6_k(x: Array) -> tuple[Array, ...]:
    return (
        _fields(x[:, :128], 4, 64) | _fields(x[:, 128:192], 2, 32) << 4,
        x[:, 208:],
        x[:, 192:208],
    )


READERS: dict[str, _Reader] = {
    **dict.fromkeys(("q4_0", "q4_1"), _four_bits),
    **dict.fromkeys(("q5_0", "q5_1"), _five_bits),
    "q8_0": lambda x: (x[:, 2:], x[:, :2]),
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": _q4_k,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
}
