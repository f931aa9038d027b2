"""The cores' floating-point adder in integers: a reference that owes nothing to the simulator.

Arrays are f32, or anything that converts to it exactly, and broadcast. Factors hold bf16 values.
`target` is "npu1" or "npu2".
"""

from typing import NamedTuple

import numpy as np

NAN = 0x7F800001
_INFINITY = 0x7F800000
_NONE = -1000  # The binade of a zero.


class Term(NamedTuple):
    """mantissa * 2^scale, which the adder takes to lie in the binade of 2^binade."""

    mantissa: np.ndarray
    scale: np.ndarray
    binade: np.ndarray
    kind: np.ndarray  # NaN, an infinity, or else the sign, as a float.


def bits(x):
    return np.asarray(x, np.float32).view(np.uint32)


def _length(magnitude):
    return np.frexp(magnitude.astype(np.float64))[1].astype(np.int64)


def _shift(mantissa, left):
    """mantissa * 2^left, rounded to nearest even."""
    right = np.clip(-left, 0, 60)
    kept, dropped = np.divmod(np.abs(mantissa) << np.clip(left, 0, 60), 1 << right)
    return np.sign(mantissa) * (kept + (2 * dropped + kept % 2 > 1 << right))


def _decode(x, target):
    word = bits(x).astype(np.int64)
    field, fraction, sign = word >> 23 & 0xFF, word & 0x7FFFFF, 1 - 2 * (word >> 31)
    subnormal = fraction if target == "npu1" else 0
    mantissa = sign * np.where(field > 0, fraction + (1 << 23), subnormal)
    binade = np.maximum(field, 1) - 127
    kind = np.where(field == 0xFF, np.where(fraction > 0, np.nan, sign * np.inf), np.sign(mantissa))
    return Term(mantissa, binade - 23, np.where(mantissa == 0, _NONE, binade), kind)


def _product(a, b, target):
    """On npu2 a product is an f32 before it is added."""
    if target != "npu1":
        x, y = (np.where(bits(z) & _INFINITY, z, 0).astype(np.float64) for z in (a, b))
        with np.errstate(all="ignore"):
            return _decode(np.where(np.abs(x * y) < 2.0**-126, 0, x * y), target)
    a, b = _decode(a, target), _decode(b, target)
    mantissa, binade = a.mantissa * b.mantissa, a.binade + b.binade
    with np.errstate(invalid="ignore"):
        kind = a.kind * b.kind
    return Term(mantissa, a.scale + b.scale, np.where(mantissa == 0, _NONE, binade), kind)


def _sum(terms):
    grid = np.max(np.broadcast_arrays(*(term.binade for term in terms)), axis=0) - 23
    total = sum(_shift(term.mantissa, term.scale - grid) for term in terms)
    length = _length(np.abs(total))
    rounded = _shift(np.abs(total), 24 - length)  # 2^23 to 2^24, which carries into the exponent.
    word = np.minimum((grid + length + 125 << 23) + rounded, _INFINITY)
    word = np.where((word < 1 << 23) | (total == 0), 0, word | (total < 0).astype(np.int64) << 31)
    with np.errstate(invalid="ignore"):
        kind = sum(term.kind for term in terms)
    word = np.where(np.isinf(kind), bits(kind), np.where(np.isnan(kind), NAN, word))
    return word.astype(np.uint32).view(np.float32)


def add(x, y, target="npu2"):
    return _sum([_decode(x, target), _decode(y, target)])


def subtract(x, y, target="npu2"):
    return add(x, (bits(y) ^ np.uint32(1 << 31)).view(np.float32), target)


def multiply_add(total, *pairs, target="npu2"):
    """One instruction: the total plus the product of each pair."""
    return _sum([_decode(total, target), *(_product(a, b, target) for a, b in pairs)])


def matrix_product(total, a, b, target):
    """total + a @ b. npu1 adds eight products at once, and npu2 one at a time."""
    pairs = [(a[:, k, None], b[None, k]) for k in range(a.shape[1])]
    step = 8 if target == "npu1" else 1
    for start in range(0, len(pairs), step):
        total = multiply_add(total, *pairs[start : start + step], target=target)
    return total


def to_blocks(x):
    """BFP16 of each row of eight, rounded to nearest even: mantissas, and the exponent's byte."""
    term = _decode(x, "npu2")
    binade = np.maximum(term.binade.max(-1, keepdims=True), -120)
    binade = binade + (_shift(term.mantissa, term.scale + 6 - binade).max(-1, keepdims=True) > 127)
    byte = np.where(term.mantissa.any(-1, keepdims=True), np.minimum(binade + 127, 255), 0)
    return _shift(term.mantissa, term.scale + 6 - binade), byte


def block_product(total, a, b):
    """total + a @ b for a depth of eight, with both operands in BFP16."""
    (left, rows), (right, columns) = to_blocks(a), to_blocks(b.T)
    return add(total, np.ldexp(left @ right.T, rows + columns.T - 2 * (127 + 6)))
