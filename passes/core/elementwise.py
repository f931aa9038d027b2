"""The tile functions that apply one function to every lane, or across the lanes."""

import functools
import operator
from collections.abc import Callable

from npuc.dialect.isa import LANES, VECTOR_BYTES
from npuc.dialect.target import AIE2
from npuc.passes.core import arithmetic, conversions, integers, rough, transcendental
from npuc.passes.core.arithmetic import rank, unless_nan
from npuc.passes.core.lanes import INFINITY, MAGNITUDE, SIGN, Floats, Ints, Lanes, repeat
from npuc.passes.core.memory import Index
from npuc.passes.core.staging import Places, staged_loop
from npuc.passes.core.variants import LaneFunction, Variants, one_function


def _on_floats(functions: dict[str, LaneFunction]) -> dict[str, LaneFunction]:
    def apply(function: LaneFunction, *operands: Ints) -> Lanes:
        return function(*(operand.floats for operand in operands))

    return {name: functools.partial(apply, function) for name, function in functions.items()}


def _on_ranks(compare: Callable[[Ints, Ints], Ints], with_nan: int) -> LaneFunction:
    def apply(a: Floats, b: Floats) -> Ints:
        return unless_nan(a, b, compare(rank(a), rank(b)), with_nan)

    return apply


_COMPARISONS: dict[str, Callable[[Ints, Ints], Ints]] = {
    "eq": lambda a, b: a.equals(b).choose(1, 0),
    "ne": lambda a, b: a.equals(b).choose(0, 1),
    "lt": lambda a, b: (a < b).choose(1, 0),
    "le": lambda a, b: (a > b).choose(0, 1),
}

UNARY: dict[str, LaneFunction] = {
    "copy": lambda x: x,
    "not": lambda x: 1 - x,
    "invert_i32": lambda x: x.hidden(-1) - x,
    "neg_i32": operator.neg,
    "abs_i32": lambda x: x.maximum(-x),
    "wrap_i8": conversions.wrap_i8,
    "wrap_u8": conversions.wrap_u8,
    "i32_to_f32": conversions.i32_to_f32,
    "byte_to_f32": conversions.small_to_float,
    "gelu_rough": rough.gelu,
    "gelu_tanh_rough": rough.gelu_tanh,
    "tanh_rough": rough.tanh,
    "erf_rough": rough.erf,
    **_on_floats(
        {
            "f32_to_i32": conversions.f32_to_i32,
            "round_bf16": conversions.round_to_bf16,
            "beyond_bf16": conversions.beyond_bf16,
            "round_f16": conversions.round_to_f16,
            "round_f32": conversions.round_to_integer,
            "floor_f32": conversions.floor,
            "ceil_f32": conversions.ceil,
            "rank_f32": lambda x: (x.magnitude > INFINITY).choose(MAGNITUDE, rank(x)),
            "neg_f32": operator.neg,
            "abs_f32": lambda x: x.magnitude,
            "reciprocal_f32": arithmetic.reciprocal,
            "reciprocal_rough": arithmetic.reciprocal_rough,
            "sqrt_f32": arithmetic.sqrt,
            "rsqrt_f32": arithmetic.rsqrt,
            "rsqrt_rough": arithmetic.rsqrt_rough,
            "exp_f32": transcendental.exp,
            "exp_rough": transcendental.exp_rough,
            "log_f32": transcendental.log,
            "log1p_f32": transcendental.log1p,
            "expm1_f32": transcendental.expm1,
            "erf_f32": transcendental.erf,
            "sin_f32": transcendental.sin,
            "cos_f32": transcendental.cos,
            "tanh_f32": transcendental.tanh,
            "sigmoid_f32": transcendental.sigmoid,
            "sigmoid_rough": transcendental.sigmoid_rough,
            "silu_rough": transcendental.silu_rough,
            "gelu_f32": transcendental.gelu,
            "gelu_tanh_f32": transcendental.gelu_tanh,
        }
    ),
}

BINARY: dict[str, LaneFunction] = {
    "add_i32": operator.add,
    "sub_i32": operator.sub,
    "mul_i32": integers.multiply,
    "floordiv_i32": integers.floor_divide,
    "mod_i32": integers.remainder,
    "xor_i32": integers.xor,
    "shift_left_i32": integers.shift_left,
    "shift_right_i32": integers.shift_right,
    "maximum_i32": Ints.maximum,
    "minimum_i32": Ints.minimum,
    "and_i32": operator.and_,
    "or_i32": operator.or_,
    "short_mul_rough": rough.multiply,
    "weight_rough": rough.weight,
    **{f"{name}_i32": compare for name, compare in _COMPARISONS.items()},
    **_on_floats(
        {
            "add_f32": operator.add,
            "sub_f32": operator.sub,
            "mul_f32": arithmetic.multiply,
            "mul_rough": arithmetic.multiply_rough,
            "mul_bf16": arithmetic.multiply_bf16,
            "div_f32": arithmetic.divide,
            "pow_f32": transcendental.power,
            "exp_sub_rough": lambda a, b: transcendental.exp_rough(a - b),
            "peak_f32": arithmetic.peak,
            "maximum_f32": arithmetic.maximum,
            "minimum_f32": arithmetic.minimum,
            **{
                f"{name}_f32": _on_ranks(compare, with_nan=int(name == "ne"))
                for name, compare in _COMPARISONS.items()
            },
        }
    ),
}

TERNARY: dict[str, LaneFunction] = {
    "where": lambda condition, a, b: (condition > 0).choose(a, b),
    # x where the comparison of two integers holds, and -inf elsewhere.
    "mask_le": lambda a, b, x: (a > b).choose(SIGN | INFINITY, x),
    "mask_lt": lambda a, b, x: (a < b).choose(x, SIGN | INFINITY),
}

ACROSS = {
    name: BINARY[name]
    for name in (f"{fn}_{kind}" for fn in ("add", "maximum", "minimum") for kind in ("f32", "i32"))
} | {"peak_f32": BINARY["peak_f32"]}

# These have long chains without loops, and no row of theirs depends on another.
_STAGED = [f for n, f in (UNARY | BINARY).items() if n.endswith("rough") and n != "rsqrt_rough"]


def map_tile(
    variant: LaneFunction | Variants[LaneFunction],
    rows: Index,
    vectors: Index,
    width: int = 1,
    **tiles: Index,
) -> None:
    """`tiles` holds `dst` and the operands, each with its strides: `a`, `a_row`, `a_stride`, ..."""
    if width > 1 and not isinstance(variant, Variants) and variant in _STAGED:
        paired = isinstance(variant, rough.OnGroups) and rows.code.target.architecture != AIE2
        _in_stages(variant, rows, vectors, width if paired else width // 2, tiles)
        return
    offsets = _offsets(vectors, width, tiles)
    names = list(offsets)
    for row in rows.each():
        starts = {name: tiles[name] + row * tiles[f"{name}_row"] for name in names}
        for column in vectors.each(step=width):
            firsts = {name: starts[name] + column * tiles[f"{name}_stride"] for name in names}
            dst, *operands = (
                [first, *(first + offset for offset in offsets[name])]
                for name, first in firsts.items()
            )
            loaded = [[place.load() for place in places] for places in operands]
            for place, result in zip(dst, _applied(one_function(variant), loaded), strict=True):
                place.store(result)


def _offsets(vectors: Index, width: int, tiles: dict[str, Index]) -> dict[str, list[Index]]:
    """For the result and each operand, from a group's first vector to its others."""
    names = (name for name in ("dst", "a", "b", "c") if name in tiles)
    return {name: [n * tiles[f"{name}_stride"] for n in others(vectors, width)] for name in names}


def _in_stages(
    function: LaneFunction, rows: Index, vectors: Index, width: int, tiles: dict[str, Index]
) -> None:
    """One loop goes through all rows. Its state is the vectors left in one, and the addresses."""
    offsets, span = _offsets(vectors, width, tiles), (vectors - 1) & -width
    starts, downs, alongs = (
        [tiles[name + end] for name in offsets] for end in ("", "_row", "_stride")
    )
    backs = [span * along for along in alongs]
    steps = [(down - back, x * width) for down, back, x in zip(downs, backs, alongs, strict=True)]
    lasts = [
        at + (rows - 1) * down + back for at, down, back in zip(starts, downs, backs, strict=True)
    ]

    def places_of(state: Places) -> tuple[Places, Places]:
        pairs = zip(state[1:], offsets.values(), strict=True)
        places = [place for at, own in pairs for place in (at, *(at + n for n in own))]
        return places[:width], places[width:]

    def following(state: Places) -> Places:
        choose = state[0].chooser_if_zero()
        dst, *operands = (at + choose(*step) for at, step in zip(state[1:], steps, strict=True))
        return [choose(span, state[0] - width), dst, *map(Index.minimum, operands, lasts[1:])]

    def apply(loaded: list[Ints]) -> list[Lanes]:
        return _applied(function, [loaded[n : n + width] for n in range(0, len(loaded), width)])

    count = rows * ((span >> width.bit_length() - 1) + 1)
    staged_loop(count, [span, *starts], places_of, following, apply)


def _applied(function: LaneFunction, operands: list[list[Ints]]) -> list[Lanes]:
    code, width = operands[0][0].code, len(operands[0])
    if not isinstance(function, rough.OnGroups) or width == 1 or code.target.architecture == AIE2:
        return code.in_step(function, *operands)
    pairs = [[[x.floats for x in each[n : n + 2]] for n in range(0, width, 2)] for each in operands]
    return [result for pair in code.in_step(function.of_group, *pairs) for result in pair]


def across(
    variant: LaneFunction | Variants[LaneFunction], dst: Index, count: Index, width: int = 1
) -> None:
    function = one_function(variant)

    def combine_neighbours(*vectors: Ints) -> list[Lanes]:
        return dst.code.in_step(lambda x: function(x.evens(x, 32), x.odds(x, 32)), vectors)

    offsets = [n * VECTOR_BYTES for n in others(count, width)]
    for n in count.each(step=width):
        first = dst + n * VECTOR_BYTES
        places = [first, *(first + offset for offset in offsets)]
        totals = repeat(LANES.bit_length() - 1, combine_neighbours, *(p.load() for p in places))
        for place, total in zip(places, totals, strict=True):
            place.store(total)


def others(count: Index, width: int) -> list[Index]:
    """Which vectors go with the first of a group. A short row repeats its last, to no effect."""
    return [(count - 1).minimum(n) for n in range(1, width)]
