"""Bounds on matrix products.

The cores multiply bf16 parts of the operands, which is exact, and add the partial products in f32
in any order. An f32 has three parts, and the three smallest of their nine products are left out.
"""

from dataclasses import dataclass
from operator import itemgetter

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from npuc.dialect.accuracy import SMALLEST_NORMAL
from npuc.dialect.dtypes import Array, DType, bf16, f16, f32, i32
from npuc.dialect.formats import FORMATS
from npuc.dialect.isa import BLOCK
from npuc.runtime.bounds.interval import LARGEST, Interval, accumulated, roundoff

_PARTS: dict[DType, int] = {f32: 3, i32: 3} | dict.fromkeys((f16, *FORMATS.values()), 2)
_PARTIAL_PRODUCTS = 6
_LEFT_OUT = 2.0**-21 + 2.0**-30
_BEYOND_TWO_PARTS = 2.0**-15
_BEYOND_HEAD_AND_TAIL = 2.0**-15
_BFP16_ERROR = 2.0**-7 * 256 / 255  # Of the block's largest: half a step, once that has rounded up.
_CHUNK = 1 << 21  # Elements of a right operand that are held in f64 at once.


@dataclass(frozen=True)
class _Ball:
    """An operand as centres and radii, with zero in place of an end that is not finite."""

    centre: Array
    radius: Array | None
    special: Array  # It may be infinite or NaN.

    @property
    def magnitude(self) -> Array:
        return np.abs(self.centre) if self.radius is None else np.abs(self.centre) + self.radius


def product(
    a: Array | Interval,
    b: Array | Interval,
    types: tuple[DType, DType],
    lossy: bool,
    rough: bool = False,
) -> Interval:
    """`lossy` allows BFP16, in which each 8 elements along the summed axis share an exponent.

    A `rough` product, one that gives bf16, may round the values of a block format to that.
    """
    left = _ball(a, types[0], -1, lossy, rough)
    *others, columns = (b.low if isinstance(b, Interval) else b).shape
    width = max(1, _CHUNK // max(1, int(np.prod(others))))
    pieces = []
    for start in range(0, max(columns, 1), width):
        cut = itemgetter((..., slice(start, start + width)))
        piece = b.map(cut) if isinstance(b, Interval) else cut(b)
        right = _ball(piece, types[1], -2, lossy, rough)
        pieces.append(_with_specials(_finite_product(left, right, types), a, piece, left, right))
    fields = zip(*((piece.low, piece.high, piece.nan) for piece in pieces), strict=True)
    return Interval(*(np.concatenate(field, -1) for field in fields))


def _ball(x: Array | Interval, dtype: DType, axis: int, lossy: bool, rough: bool) -> _Ball:
    radius: Array | None = None
    if isinstance(x, Interval):
        low, high = (np.nan_to_num(end, posinf=0, neginf=0) for end in (x.low, x.high))
        centre, radius = (high + low) / 2, np.abs(high - low) / 2
        special = ~np.isfinite(x.magnitude) | x.nan
    else:
        centre = x.astype(np.float64)
        special = ~np.isfinite(centre)
        centre[special] = 0
    ball = _Ball(centre, radius, special)
    error: Array | None = None
    packed = dtype.kind == "block"
    if (packed and rough) or (lossy and dtype in _PARTS):
        error = roundoff(bf16) * ball.magnitude  # It is made a bf16 first.
    elif packed:
        error = _BEYOND_HEAD_AND_TAIL * ball.magnitude
    elif dtype == f16 and radius is not None:
        error = _BEYOND_TWO_PARTS * ball.magnitude  # It may have been kept wider than f16.
    if lossy and centre.size:
        error = (0 if error is None else error) + _BFP16_ERROR * _nearby_peak(ball.magnitude, axis)
    if error is None:
        return ball
    return _Ball(centre, error if radius is None else radius + error, special)


def _nearby_peak(x: Array, axis: int) -> Array:
    """The largest element that can share a block with each, wherever the blocks start."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (BLOCK - 1, BLOCK - 1)
    return np.asarray(sliding_window_view(np.pad(x, widths), 2 * BLOCK - 1, axis).max(-1))


def _finite_product(a: _Ball, b: _Ball, types: tuple[DType, DType]) -> Interval:
    centre, depth = a.centre @ b.centre, a.centre.shape[-1]
    a_size, b_size = a.magnitude, b.magnitude
    error = np.zeros(centre.shape)
    if a.radius is not None:
        error += a.radius @ b_size
    if b.radius is not None:
        error += np.abs(a.centre) @ b.radius
    if all(dtype.kind == "int" for dtype in types):
        return Interval.between(centre - error, centre + error)
    parts = _PARTS.get(types[0], 1) * _PARTS.get(types[1], 1)
    terms = depth * min(parts, _PARTIAL_PRODUCTS)
    mass = a_size @ b_size
    error += (accumulated(terms) + (_LEFT_OUT if parts > 3 else 0)) * mass
    flushed = 2 * terms + 3 * (a_size.sum(-1, keepdims=True) + b_size.sum(-2, keepdims=True))
    error += np.where(mass > 0, SMALLEST_NORMAL * flushed, 0)
    finite = Interval(centre - error, centre + error, np.zeros(centre.shape, bool))
    return finite.unknown_where(mass + error > LARGEST)


def _with_specials(
    finite: Interval, a: Array | Interval, b: Array | Interval, left: _Ball, right: _Ball
) -> Interval:
    """Account for infinities and NaN. Times an exact zero they give NaN, or are skipped."""
    touched = left.special.any(-1, keepdims=True) | right.special.any(-2, keepdims=True)
    if not touched.any():
        return finite
    x, y = Interval.of(a), Interval.of(b)

    def meet(first: Array, second: Array) -> Array:
        return np.asarray(first.astype(np.float32) @ second.astype(np.float32) > 0)

    def terms(sign: int) -> Array:
        """Where a term may be infinite with this sign."""
        found = np.zeros(finite.low.shape, bool)
        for x_end, x_sign in ((x.high, 1), (x.low, -1)):
            y_end = y.high if x_sign == sign else -y.low
            found |= meet(x_end * x_sign == np.inf, y_end > 0)
            found |= meet(x_end * x_sign > 0, y_end == np.inf)
        return found

    def certain(in_x: Array, in_y: Array) -> Array:
        """Where one of these elements is multiplied by what cannot be zero."""
        return np.asarray(meet(in_x, ~y.reaches(0)) | meet(~x.reaches(0), in_y))

    up, down, never_finite = terms(1), terms(-1), certain(x.never_finite, y.never_finite)
    low = np.where(down, -np.inf, np.where(never_finite, np.inf, finite.low))
    high = np.where(up, np.inf, np.where(never_finite, -np.inf, finite.high))
    only_nan = certain(x.only_nan, y.only_nan) | (low > high)
    return Interval(low, high, finite.nan | touched).nan_where(only_nan)
