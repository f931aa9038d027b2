"""The tile functions that fold the taps of a window."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from npuc.dialect.isa import VECTOR_BYTES
from npuc.dialect.mlir import ir
from npuc.passes.core.elementwise import ACROSS, others
from npuc.passes.core.emitter import integer
from npuc.passes.core.lanes import INFINITY, MAGNITUDE, Floats, Ints, Lanes
from npuc.passes.core.memory import Index


class Fold(NamedTuple):
    """`step` takes a vector's `sums`, a tap and its weight, and `end` makes one vector of them."""

    step: Callable[..., Sequence[Lanes]]
    weights: str = ""
    sums: int = 1
    end: Callable[..., Lanes] = lambda total: total


def _exact(total: Ints, x: Ints, weight: Ints) -> Sequence[Lanes]:
    return [total.floats + x.floats.head() * weight.floats.head()]


def _in_parts(leading: Ints, rest: Ints, x: Ints, weight: Ints) -> Sequence[Lanes]:
    """Six of the nine products of parts. Only the leading one has a meaning for infinities."""
    (x0, x1, x2), (w0, w1, w2) = x.floats.parts(3), weight.floats.parts(3)
    return [leading.floats + x0 * w0, rest.floats + x1 * w1 + x0 * w2 + x2 * w0 + x0 * w1 + x1 * w0]


def _joined(leading: Ints, rest: Ints) -> Lanes:
    total: Floats = leading.floats + rest.floats
    return ((leading & leading.hidden(MAGNITUDE)) < INFINITY).choose(total, leading)


def _of(function: Callable[..., Lanes]) -> Fold:
    return Fold(lambda total, x: [function(total, x)])


FOLDS = {name: _of(function) for name, function in ACROSS.items() if name != "peak_f32"}
FOLDS |= {f"{weights}_bf16": Fold(_exact, weights) for weights in ("lanes", "scalar")}
FOLDS |= {f"{weights}_f32": Fold(_in_parts, weights, 2, _joined) for weights in ("lanes", "scalar")}


def window(
    fold: Fold,
    dst: Index,
    a: Index,
    b: Index,
    rows: Index,
    vectors: Index,
    taps: Index,
    dst_row: Index,
    a_row: Index,
    a_tap: Index,
    b_row: Index,
    b_stride: Index,
    b_tap: Index,
    width: int = 1,
) -> None:
    code, further = rows.code, others(vectors, width)
    offsets: list[Index | int] = [0, *(n * VECTOR_BYTES for n in further)]
    strides: list[Index | int] = [0, *(n * b_stride for n in further)]
    for row in rows.each():
        for column in vectors.each(step=width):
            first = dst + row * dst_row + column * VECTOR_BYTES
            source, factors = (
                a + row * a_row + column * VECTOR_BYTES,
                b + row * b_row + column * b_stride,
            )

            def tap(
                counter: ir.Value,
                carried: list[ir.Value],
                source: Index = source,
                factors: Index = factors,
            ) -> list[ir.Value]:
                number, sums = Index(code, counter), [Ints(code, value) for value in carried]
                operands = [sums[n :: fold.sums] for n in range(fold.sums)]
                operands.append((source + number * a_tap).load_unaligned(offsets))
                if fold.weights == "lanes":
                    weights = factors + number * b_tap
                    operands.append([(weights + stride).load() for stride in strides])
                elif fold.weights:
                    word = (factors + number * b_tap).load_scalar(integer(32))
                    operands.append([Ints.broadcast(code, word)] * width)
                return [each.words for sums in code.in_step(fold.step, *operands) for each in sums]

            zeros = [Ints.of(code, 0)] * (fold.sums - 1)
            initial = [each.words for at in offsets for each in ((first + at).load(), *zeros)]
            totals = [Ints(code, value) for value in code.fold(taps.bound(), initial, tap)]
            for n, offset in enumerate(offsets):
                (first + offset).store(fold.end(*totals[n * fold.sums : (n + 1) * fold.sums]))
