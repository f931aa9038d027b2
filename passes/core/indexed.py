"""The tile functions whose addresses depend on data. Their time does not: none has a branch."""

from collections.abc import Callable, Sequence
from functools import partial

from npuc.dialect.isa import LANES, NO_LABEL, VECTOR_BYTES
from npuc.dialect.mlir import arith, ir
from npuc.dialect.target import WORD
from npuc.passes.core.elementwise import BINARY
from npuc.passes.core.emitter import integer
from npuc.passes.core.lanes import SIGN, Ints, repeat
from npuc.passes.core.memory import Index
from npuc.passes.core.variants import LaneFunction

SCATTERS = {name: BINARY[name] for name in ("add_f32", "add_i32", "maximum_i32")}
_AT_ONCE = 4


def _word(place: Index) -> ir.Value:
    return place.load_scalar(integer(32))


def _at_most(number: ir.Value, limit: Index) -> ir.Value:
    """A negative number counts as large."""
    return arith.minui(number, arith.index_cast(number.type, limit.value))


def _as_index(number: ir.Value, like: Index) -> Index:
    return Index(like.code, arith.index_cast(like.value.type, number))


def _group(start: Index, offset: Index) -> list[Ints]:
    return (start + offset).load_lanes(_AT_ONCE)


def gather(
    dst: Index,
    table: Index,
    indices: Index,
    first: Index,
    rows: Index,
    columns: Index,
    count: Index,
    dst_row: Index,
    table_row: Index,
    indices_row: Index,
) -> None:
    base, last = arith.index_cast(integer(32), first.value), count - 1
    for row in rows.each():
        results, own, wanted = (
            dst + row * dst_row,
            table + row * table_row,
            indices + row * indices_row,
        )
        for column in columns.each(step=_AT_ONCE):
            at, asked = results + column * WORD, wanted + column * WORD
            places = [arith.subi(_word(asked + n * WORD), base) for n in range(_AT_ONCE)]
            inside = [_at_most(place, last) for place in places]
            found = [_word(own + _as_index(place, own) * WORD) for place in inside]
            before = [_word(at + n * WORD) for n in range(_AT_ONCE)]
            for n, pair in enumerate(zip(places, inside, strict=True)):
                here = arith.cmpi(arith.CmpIPredicate.eq, *pair)
                (at + n * WORD).store_scalar(arith.select(here, found[n], before[n]))


def scatter(
    fold: LaneFunction,
    dst: Index,
    src: Index,
    indices: Index,
    first: Index,
    count: Index,
    rows: Index,
    vectors: Index,
    dst_row: Index,
    src_row: Index,
    src_stride: Index,
) -> None:
    base = arith.index_cast(integer(32), first.value)
    for column in vectors.each(step=2):
        totals, terms = dst + column * VECTOR_BYTES, src + column * src_stride
        for n in count.each():
            row = _at_most(arith.subi(_word(indices + n * WORD), base), rows)
            place = totals + _as_index(row, dst) * dst_row
            operands = place.load_lanes(2), (terms + n * src_row).load_strided(src_stride, 2)
            place.store(*dst.code.in_step(fold, *operands))


def select(
    dst: Index,
    src: Index,
    ramp: Index,
    scratch: Index,
    rows: Index,
    vectors: Index,
    count: Index,
    dst_half: Index,
    src_half: Index,
) -> None:
    """Each round finds the largest key, and then its first place. `scratch` has the places that are
    left, and NO_LABEL for the others.
    """
    code, word = dst.code, integer(32)
    lowest, gone = code.constant(word, -SIGN), code.constant(word, NO_LABEL)

    def over_keys(
        first: int, fold: Callable[[Ints, Ints], Ints], terms: Callable[[Index], Sequence[Ints]]
    ) -> Ints:
        def turn(counter: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
            a, b, c, d = terms(Index(code, counter) * (_AT_ONCE * VECTOR_BYTES))
            return [fold(Ints(code, carried[0]), fold(fold(a, b), fold(c, d))).words]

        (lanes,) = code.fold(groups.bound(), [Ints.of(code, first).words], turn)
        (whole,) = repeat(
            LANES.bit_length() - 1,
            lambda x: [fold(x.evens(x, 32), x.odds(x, 32))],
            Ints(code, lanes),
        )
        return whole.bits

    groups = Index(code, arith.shrui(vectors.value, code.index(2)), is_positive=True)
    for row in rows.each():
        keys, picks = src + row * (src_half * 2), dst + row * (dst_half * 2)
        for n in vectors.each():
            offset = n * VECTOR_BYTES
            absent = (keys + src_half + offset).load().equals(NO_LABEL)
            key, place = (keys + offset).load(), (ramp + offset).load()
            (keys + offset).store(absent.choose(SIGN, key))
            (scratch + offset).store(absent.choose(NO_LABEL, place))
        for rank in count.each():
            best = over_keys(SIGN, Ints.maximum, partial(_group, keys))

            def tied(at: Index, keys: Index = keys, best: Ints = best) -> list[Ints]:
                pairs = zip(_group(keys, at), _group(scratch, at), strict=True)
                return [key.equals(best).choose(place, NO_LABEL) for key, place in pairs]

            spare = scratch + vectors * VECTOR_BYTES
            spare.store(over_keys(NO_LABEL, Ints.minimum, tied))
            offset = _as_index(_at_most(_word(spare), vectors * LANES - 1), keys) * WORD
            found = [_word(keys + offset), _word(keys + src_half + offset)]
            (picks + rank * WORD).store_scalar(found[0])
            (picks + dst_half + rank * WORD).store_scalar(found[1])
            for part, value in ((keys, lowest), (keys + src_half, gone), (scratch, gone)):
                (part + offset).store_scalar(value)
