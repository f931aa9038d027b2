"""Functions for results that end as bf16, computed on 16-bit factors and 32 lanes at once.

A polynomial's sums stay in an accumulator, and leave it only as two rounded bf16 parts. npu2's
multiplier takes 32 lanes, so each function here works on a *group* of one or two vectors. A lane's
arithmetic is the same in both.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from npuc.dialect.isa import LANES
from npuc.dialect.mlir import ir, vector
from npuc.dialect.target import AIE2
from npuc.dialect.vector_unit import ELEMENTWISE_BF16
from npuc.passes.core.emitter import Code, vector_of
from npuc.passes.core.lanes import (
    FRACTION,
    INFINITY,
    NAN,
    Bf16s,
    Floats,
    Ints,
    Lanes,
    Product,
    bf16_parts,
    bits_of,
)

Group = Sequence[Floats]
_Factor = Lanes | float  # A bf16 number for each lane of a group, or one for all.
_Parts = tuple[Lanes, Lanes]  # Their sum is good to 2^-17.

# Minimax fits, constant term first. Each tail is a logarithm to base 2.
_GELU_TAIL = (-1.000048, -1.150227, -0.4617285, -0.05010492, 0.006412413, -0.0003837617)
_GELU_TANH_TAIL = (
    *(-0.9999532, -1.152623, -0.4512125, -0.06712824),
    *(0.02178244, -0.006007655, 0.0004648447),
)
_GELU_LIMIT = 5.5
# 1 - f(x) from 1/2 on, and f(x) / x in x^2 below that.
_TANH = (
    (-0.004585519, -1.392701, -0.8907389, 0.2453784, -0.02552813),
    (0.9999774, -0.3316913, 0.1152084),
)
_ERF = (-0.0112494, -1.570642, -1.024341, -0.06226669), (1.128367, -0.375239, 0.1032665)
# (1 + f - 2^f) / (1/4 - g^2), with g = f - 1/2. bf16 holds the constant.
_SAG = 0.34375, 0.078125

_OFFSET = 255.0  # From 128 to 256, the bits of a float are a fixed-point exponent and fraction.
_FRACTION_SHIFT = 7
_LOG2_E = bf16_parts(1.4426950408889634, 2)
_NO_WEIGHT = 87.7  # So far below the peak, a weight has the exponent field 0.


@dataclass(frozen=True)
class OnGroups:
    """A lane function that can also take two vectors of each operand at once."""

    of_group: Callable[..., Sequence[Lanes]]

    def __call__(self, *operands: Ints) -> Lanes:
        return self.of_group(*([operand.floats] for operand in operands))[0]


@dataclass(frozen=True)
class _Sums:
    """A group's f32 numbers, in one accumulator."""

    code: Code
    value: ir.Value
    count: int

    @staticmethod
    def of(like: Group, number: float) -> "_Sums":
        code, count = like[0].code, len(like)
        return _Sums(code, code.constant(vector_of(count * LANES, ir.F32Type.get()), number), count)

    @staticmethod
    def holding(group: Group) -> "_Sums":
        values = [each.f32 for each in group]
        whole = vector.shuffle(*values, list(range(2 * LANES))) if values[1:] else values[0]
        return _Sums(group[0].code, whole, len(group))

    @property
    def vectors(self) -> list[Floats]:
        if self.count == 1:
            return [Floats(self.code, self.value)]
        halves = ([*range(at, at + LANES)] for at in (0, LANES))
        return [Floats(self.code, vector.shuffle(self.value, self.value, at)) for at in halves]

    def plus(self, *products: tuple[_Factor, _Factor]) -> "_Sums":
        code, total, bf16 = self.code, self.value, ir.BF16Type.get()
        for pair in products:
            a, b = (
                x.view(2 * LANES, bf16)
                if isinstance(x, Lanes)
                else code.constant(vector_of(2 * LANES, bf16), x)
                for x in pair
            )
            if self.count == 1:
                total = (Floats(code, total) + Product(code, a, b)).f32
            else:
                name = "I512.I512.ACC1024.bf.mac.conf"
                total = code.intrinsic(name, total.type, a, b, total, ELEMENTWISE_BF16)
        return _Sums(code, total, self.count)

    def plus_product(self, a: _Parts, b: _Parts | Sequence[float]) -> "_Sums":
        return self.plus((a[1], b[0]), (a[0], b[1]), (a[0], b[0]))

    def rounded(self) -> Lanes:
        return _joined([each.narrow() for each in self.vectors], self.code)

    def parts(self) -> _Parts:
        high = self.rounded()
        return high, self.plus((high, -1.0)).rounded()


def _joined(halves: Sequence[ir.Value], code: Code) -> Lanes:
    first, second = (*halves, code.constant(halves[0].type, 0.0))[:2]
    return Lanes(code, vector.shuffle(first, second, list(range(2 * LANES))))


def _heads(group: Group) -> Lanes:
    """Cut towards zero, so that none overflows."""
    return group[0].odds(group[1] if group[1:] else Ints.of(group[0].code, 0), 16)


def _parts(group: Group) -> _Parts:
    code = group[0].code
    high = [each.narrow() for each in group]
    pairs = zip(group, high, strict=True)
    low = [(each - Bf16s(code, _joined([part], code).value)).narrow() for each, part in pairs]
    return _joined(high, code), _joined(low, code)


def _polynomial(x: Group, parts: _Parts, coefficients: Sequence[float]) -> _Sums:
    *others, second, leading = coefficients
    total = _Sums.of(x, second).plus_product(parts, bf16_parts(leading, 2))
    for coefficient in reversed(others):
        total = _Sums.of(x, coefficient).plus_product(parts, total.parts())
    return total


def _power_of_two(exponent: _Sums) -> list[Floats]:
    """Of `exponent - _OFFSET`, from -127 to 0. Its bits, shifted, are 2^n (1 + f) already."""
    vectors = exponent.vectors
    whole = _heads(vectors)
    sums_two = exponent.code.target.architecture == AIE2  # Of the 32 products, to each lane.
    high, low = exponent.plus((whole, -1.0), (-0.25 if sums_two else -0.5, 1.0)).parts()
    bow = _Sums.of(vectors, -0.25).plus((high, high), (high, low), (high, low)).rounded()
    slope = _Sums.of(vectors, 0.0).plus((high, _SAG[1])).rounded()
    curved = exponent.plus((bow, slope), (bow, _SAG[0]))
    return [((each.bits & FRACTION) << _FRACTION_SHIFT).floats for each in curved.vectors]


def _tail(size: Group, parts: _Parts, coefficients: Sequence[float]) -> list[Floats]:
    return _power_of_two(_polynomial(size, parts, (coefficients[0] + _OFFSET, *coefficients[1:])))


@OnGroups
def weight(scores: Group, peaks: Group) -> list[Lanes]:
    """exp(score - peak), for a peak that is no less than the score."""
    gaps = [(peak - score).magnitude for score, peak in zip(scores, peaks, strict=True)]
    near = [gap.minimum(bits_of(_NO_WEIGHT)).floats for gap in gaps]
    exponent = _Sums.of(near, _OFFSET).plus_product(_parts(near), [-part for part in _LOG2_E])
    beyond = [(gap > INFINITY).choose(NAN, 0) for gap in gaps]
    powers = zip(gaps, _power_of_two(exponent), beyond, strict=True)
    return [(gap < bits_of(_NO_WEIGHT)).choose(power, other) for gap, power, other in powers]


@OnGroups
def multiply(a: Group, b: Group) -> list[Lanes]:
    """To 2^-14, and a zero is positive. An infinity has no parts, and gives the rounded product."""
    zero, (x, y) = _Sums.of(a, 0.0), (_Sums.holding(each) for each in (a, b))
    x0, y0 = _heads(a), _heads(b)
    x1, y1 = x.plus((x0, -1.0)).rounded(), y.plus((y0, -1.0)).rounded()
    products = zero.plus((x1, y1), (x1, y0), (x0, y1), (x0, y0)).vectors
    others = zero.plus((x.rounded(), y.rounded())).vectors
    pairs = zip(products, others, strict=True)
    return [(each.magnitude > INFINITY).choose(other, each) for each, other in pairs]


def _gelu(coefficients: Sequence[float]) -> OnGroups:
    def of_group(group: Group) -> list[Lanes]:
        """max(x, 0) less |x| times the distribution's tail."""
        sizes = [x.magnitude.minimum(bits_of(_GELU_LIMIT)).floats for x in group]
        parts = _parts(sizes)
        lost = _Sums.of(group, 0.0).plus_product(parts, _parts(_tail(sizes, parts, coefficients)))
        results: list[Lanes] = []
        for x, less in zip(group, lost.vectors, strict=True):
            kept = x.bits.maximum(0)
            # LLVM would join this half's extraction and the sum's padding into one odd shuffle.
            near = (kept.floats - less.opaque()).bits
            far = (x.magnitude < INFINITY).choose(kept, (x.bits < 0).choose(NAN, x))
            results.append((x.magnitude < bits_of(_GELU_LIMIT)).choose(near, far) | x.sign)
        return results

    return OnGroups(of_group)


def _sigmoidal(tail: Sequence[float], slope: Sequence[float], limit: float) -> OnGroups:
    def of_group(group: Group) -> list[Lanes]:
        sizes = [x.magnitude.minimum(bits_of(limit)).floats for x in group]
        parts, zero = _parts(sizes), _Sums.of(group, 0.0)
        ratio = _polynomial(group, zero.plus_product(parts, parts).parts(), slope)
        small = zero.plus_product(parts, ratio.parts()).vectors
        results: list[Lanes] = []
        for x, near, rest in zip(group, small, _tail(sizes, parts, tail), strict=True):
            size = x.magnitude
            far = (size < bits_of(limit)).choose(
                1.0 - rest, (size > INFINITY).choose(NAN, bits_of(1))
            )
            results.append((size < bits_of(0.5)).choose(near, far) | x.sign)
        return results

    return OnGroups(of_group)


gelu, gelu_tanh = _gelu(_GELU_TAIL), _gelu(_GELU_TANH_TAIL)
tanh, erf = _sigmoidal(*_TANH, limit=5.0), _sigmoidal(*_ERF, limit=3.0)
