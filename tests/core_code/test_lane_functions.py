"""Every elementwise tile function, on a simulated core, against NumPy."""

import itertools
from collections.abc import Callable

import numpy as np
import pytest
from core_code.lane_cases import CASES, apply, errors_of, evaluate, measure
from core_code.one_core import DATA, STAGED, run_function
from ml_dtypes import bfloat16

from npuc.dialect.dtypes import Array
from npuc.dialect.elementwise import (
    FULL,
    ROUGH,
    ROUGH_EXP_SLOPE,
    WEIGHT,
    WEIGHT_SLOPE,
    WEIGHT_STEP,
    accuracy_of,
)
from npuc.dialect.isa import family_of
from npuc.dialect.skeleton import STANDARD
from npuc.passes.core.library import elementwise_function

SAMPLES = 3840 * 2
VARIANTS = [(fn, False) for fn in FULL if fn != "where"] + [(fn, True) for fn in ROUGH]

_MAGNITUDES = [0, 1e-30, 0.125, 0.5, 1, 2, 2.5, 3, 88.7, 88.8, 104, 2**24, 1e30, 3.4028235e38]
_NANS = np.array([0x7FC0_0000, 0xFFC0_0000, 0x7F80_0001, 0xFFFF_FFFF], np.uint32).view(np.float32)
_POSITIVE = np.array([*_MAGNITUDES, np.inf], np.float32)
SPECIAL_FLOATS = np.concatenate([_POSITIVE, -_POSITIVE, _NANS])
SPECIAL_INTEGERS = np.array(
    [0, 1, -1, 127, 128, -128, -129, 65535, 65536, 2**24 + 1, 2**24 + 3, 2**31 - 1, -(2**31)],
    np.int32,
)


def all_combinations(values: Array, arity: int) -> list[Array]:
    return [
        values[list(n)]
        for n in zip(*itertools.product(range(len(values)), repeat=arity), strict=True)
    ]


def random_words(count: int, seed: int = 0) -> Array:
    """Integers of every size."""
    random = np.random.default_rng(seed)
    words = random.integers(-(2**31), 2**31, count, np.int32)
    return np.concatenate([words, words >> random.integers(0, 32, count, np.int32)])


def assert_same_floats(got: Array, expected: Array) -> None:
    np.testing.assert_array_equal(got, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize(("fn", "rough"), VARIANTS)
def test_error_is_within_the_stated_bound(target: str, fn: str, rough: bool) -> None:
    errors, bound = measure(target, fn, rough, SAMPLES), accuracy_of(fn, rough)
    assert errors.relative <= bound.relative, errors
    assert errors.relative >= bound.relative / 4, "the bound is too loose to catch anything"


@pytest.mark.parametrize(("fn", "rough"), VARIANTS)
def test_special_values_follow_numpy(target: str, fn: str, rough: bool) -> None:
    bound = accuracy_of(fn, rough)
    values = SPECIAL_FLOATS[~(np.isfinite(SPECIAL_FLOATS) & (abs(SPECIAL_FLOATS) > bound.domain))]
    if fn == "pow":  # C's pow(1, NaN) is 1 only for a quiet NaN.
        values = values[values.view(np.uint32) != 0x7F80_0001]
    operands = all_combinations(values, len(CASES[fn].samplers[0]))
    got, exact = evaluate(target, fn, rough, operands)
    errors = errors_of(got, exact, operands, bound)
    assert errors.relative <= bound.relative, errors
    ends = np.isinf(exact) | (exact == 0)
    np.testing.assert_array_equal(got[ends], exact[ends])
    if fn not in ("add", "sub", "maximum", "minimum"):
        assert_same_floats(got[ends], exact[ends])


def test_a_weight_is_within_its_bounds_and_zero_far_below_the_peak(target: str) -> None:
    gaps = np.append(
        2.0 ** np.random.default_rng(0).uniform(-20, 6.4, 7000), [0, 88, np.inf, np.nan]
    )
    gaps = gaps.astype(np.float32)
    got = apply(target, "binary.weight_rough", -gaps, np.zeros_like(gaps)).view(np.float32)
    np.testing.assert_array_equal(got[-4:], [1, 0, 0, np.nan])
    errors, gaps = np.abs(got[:-4] / np.exp(-gaps[:-4].astype(float)) - 1), gaps[:-4]
    assert np.all(
        errors <= WEIGHT.relative + 2.0**-15 * gaps
    )  # `check=True` allows for the distance.
    assert np.all(errors <= WEIGHT_STEP + WEIGHT_SLOPE * gaps)


def test_the_rough_exp_errs_less_near_zero(target: str) -> None:
    """So the many small rescalings of an online softmax lose no more than one large one."""
    x = np.append(-(2.0 ** np.random.default_rng(0).uniform(-20, 2, 7000)), 0).astype(np.float32)
    got, exact = evaluate(target, "exp", True, [x])
    assert np.all(np.abs(got / exact - 1) <= FULL["exp"].relative + ROUGH_EXP_SLOPE * np.abs(x))
    assert got[-1] == 1


@pytest.mark.parametrize("fn", ["sin", "cos"])
def test_waves_are_nan_beyond_their_domain(target: str, fn: str) -> None:
    x = (2.0 ** np.linspace(22.0001, 127.99, 1000) * np.resize([1, -1], 1000)).astype(np.float32)
    assert np.isnan(evaluate(target, fn, False, [x])[0]).all()


def test_log_next_to_one(target: str) -> None:
    x = (np.float32(1).view(np.int32) + np.arange(-2000, 2000, dtype=np.int32)).view(np.float32)
    np.testing.assert_allclose(*evaluate(target, "log", False, [x]), rtol=2.0**-23, atol=0)


def test_whole_powers_that_f32_holds_are_exact(target: str) -> None:
    """Every odd base with every power that fits, at several scales; and the roots of those."""
    cases = [(x, 1, x) for x in np.random.default_rng(0).integers(1, 2**24, 2000)]
    cases += [(2.0**k, n, 2.0 ** (k * n)) for k in (-3, -1, 1, 5) for n in range(-25, 26)]
    for odd, n in itertools.product(range(3, 4096, 2), range(2, 16)):
        if odd**n < 2**24:
            cases += [(odd << k, n, float(odd << k) ** n) for k in (0, 1, 6)]
            cases += [(-odd, n, (-odd) ** n), (odd**2, n / 2, odd**n)]
    a, b, expected = np.array(cases, np.float32).T.copy()
    np.testing.assert_array_equal(evaluate(target, "pow", False, [a, b])[0], expected)


def test_a_nan_from_the_adder_stays_one_in_a_product(target: str) -> None:
    nan = apply(target, "binary.add_f32", np.float32([np.nan]), np.float32([1]))
    assert nan[0] == 0x7F80_0001
    for name in ("mul_f32", "mul_rough", "short_mul_rough", "div_f32", "pow_f32"):
        for operands in itertools.permutations([nan, np.float32([3])]):
            assert np.isnan(apply(target, f"binary.{name}", *operands).view(np.float32)), name


def test_results_that_f32_can_hold_are_exact(target: str) -> None:
    random = np.random.default_rng(1)
    a, b = random.integers(1, 4096, (2, 1024)).astype(np.float32)
    below = np.nextafter(2.0 ** np.arange(-20, 20, dtype=np.float32), 0)
    for fn, operands, expected in (
        ("mul", [a, b], a * b),
        ("mul", [below, np.ones_like(below)], below),
        ("div", [below, np.ones_like(below)], below),
        ("div", [a * b, b], a),
        ("sqrt", [a * a], a),
    ):
        np.testing.assert_array_equal(evaluate(target, fn, False, operands)[0], expected)


def test_product_of_bf16_values_is_exact(target: str) -> None:
    with np.errstate(all="ignore"):
        values = np.concatenate([SPECIAL_FLOATS, np.random.default_rng(2).normal(size=20)])
        a, b = all_combinations(values.astype(bfloat16).astype(np.float32), 2)
        assert_same_floats(apply(target, "binary.mul_bf16", a, b).view(np.float32), a * b)


def test_rough_product_by_a_power_of_two_is_exact(target: str) -> None:
    random = np.random.default_rng(4)
    a = np.concatenate([SPECIAL_FLOATS, random.normal(size=2000).astype(np.float32)])
    b = (random.choice([-1, 1], len(a)) * 2.0 ** random.integers(-9, 9, len(a))).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = a * b
    got = apply(target, "binary.mul_rough", a, b).view(np.float32)
    assert_same_floats(got, expected)


def test_the_short_product_keeps_its_bound_and_special_values(target: str) -> None:
    drawn = np.random.default_rng(5).normal(size=40) * 2.0 ** np.arange(-20, 20)
    special = [0, np.inf, -np.inf, np.nan, np.finfo(np.float32).min]
    a, b = all_combinations(np.float32([*drawn, *special]), 2)
    with np.errstate(all="ignore"):
        expected = a * b
    got = apply(target, "binary.short_mul_rough", a, b).view(np.float32)
    np.testing.assert_allclose(got, expected, accuracy_of("mul", True, True).relative)


@pytest.mark.parametrize("name", STAGED)
def test_staged_versions_give_the_same_bits_in_place(target: str, name: str) -> None:
    memory = np.zeros(STANDARD.memory_bytes, np.uint8)
    memory[DATA:][:8192] = np.random.default_rng(6).normal(size=2048).astype("f4").view(np.uint8)
    for rows, vectors in ((1, 1), (3, 2), (3, 8)):
        tiles = {"dst": (DATA, 64, 256), "a": (DATA, 64, 256), "b": (DATA + 4096, 64, 0)}
        given = {
            pointer + end: value
            for pointer in family_of(name).pointers
            for end, value in zip(("", "_row", "_stride"), tiles[pointer], strict=True)
        }
        narrow, *wide = (
            run_function(target, name + width, memory.copy(), rows=rows, vectors=vectors, **given)
            for width in ("", ".x2", ".x4")
        )
        for each in wide:
            np.testing.assert_array_equal(each[DATA:], narrow[DATA:])


def test_rough_silu(target: str) -> None:
    random = np.random.default_rng(5)
    drawn = (random.uniform(-n, n, 3000).astype(np.float32) for n in (1, 8, 100))
    x, bound = np.concatenate([SPECIAL_FLOATS, *drawn]), accuracy_of("silu", rough=True)
    got = apply(target, "unary.silu_rough", x).view(np.float32)
    with np.errstate(all="ignore"):
        exact = x * (1 / (1 + np.exp(-x.astype(np.float64))))
    assert bound.relative / 4 <= errors_of(got, exact, [x], bound).relative <= bound.relative
    assert_same_floats(got[exact == 0], exact[exact == 0])


def test_the_functions_of_a_softmax(target: str) -> None:
    a, b = all_combinations(SPECIAL_FLOATS[~np.isnan(SPECIAL_FLOATS)], 2)
    peak = apply(target, "binary.peak_f32", a, b).view(np.float32)
    np.testing.assert_array_equal(peak, np.maximum(a, b))
    apart = apply(target, "unary.exp_rough", apply(target, "binary.sub_f32", a, b))
    np.testing.assert_array_equal(apply(target, "binary.exp_sub_rough", a, b), apart)
    i, j = all_combinations(SPECIAL_INTEGERS, 2)
    for name, holds in (("le", i <= j), ("lt", i < j)):
        got = apply(target, f"ternary.mask_{name}", i, j, a[: len(i)]).view(np.float32)
        assert_same_floats(got, np.where(holds, a[: len(i)], np.float32(-np.inf)))


COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}


@pytest.mark.parametrize("fn", COMPARISONS)
def test_float_comparisons(target: str, fn: str) -> None:
    a, b = all_combinations(SPECIAL_FLOATS, 2)
    got = apply(target, elementwise_function(fn, "f32"), a, b)
    np.testing.assert_array_equal(got, COMPARISONS[fn](a, b))


ON_INTEGERS: dict[str, np.ufunc] = {
    **COMPARISONS,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "invert": np.invert,
    "neg": np.negative,
    "abs": np.abs,
    "copy": np.positive,
}


@pytest.mark.parametrize("fn", ON_INTEGERS)
def test_integer_functions_are_exact_and_wrap(target: str, fn: str) -> None:
    special = all_combinations(SPECIAL_INTEGERS, ON_INTEGERS[fn].nin)
    operands = [np.concatenate([x, random_words(200, seed)]) for seed, x in enumerate(special)]
    if fn.startswith("shift"):
        operands[1][-300:] %= 34
    got = apply(target, elementwise_function(fn, "i32"), *operands)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(got, ON_INTEGERS[fn](*operands))


def test_booleans(target: str) -> None:
    flags, a, b = random_words(50) & 1, random_words(50, 1), random_words(50, 2)
    np.testing.assert_array_equal(apply(target, "unary.not", flags), flags == 0)
    np.testing.assert_array_equal(
        apply(target, "ternary.where", flags, a, b), np.where(flags, a, b)
    )


def test_casts_of_integers(target: str) -> None:
    x = np.concatenate([SPECIAL_INTEGERS, random_words(2000)])
    assert_same_floats(apply(target, "unary.i32_to_f32", x).view(np.float32), x.astype(np.float32))
    np.testing.assert_array_equal(apply(target, "unary.wrap_i8", x), x.astype(np.int8))


def test_integers_that_f32_holds_go_there_and_back(target: str) -> None:
    near = [2**k + n for k in range(31) for n in range(-300, 300, 7)] + [16744449, 2**24 - 1]
    x = np.concatenate([near, np.negative(near), random_words(1000)]).astype(np.float32)
    x = x[np.abs(x) < 2**31].astype(np.int32)
    there = apply(target, "unary.i32_to_f32", x)
    np.testing.assert_array_equal(there.view(np.float32), x)
    np.testing.assert_array_equal(apply(target, "unary.f32_to_i32", there), x)


def floats_around_ties() -> Array:
    """Values with few bits, where narrowing meets ties, and their neighbours."""
    random = np.random.default_rng(3)
    coarse = random.integers(-4096, 4096, 1000) * 2.0 ** random.integers(-38, 22, 1000)
    edges = [65504, 65520, 70000, 2.0**-25, 2.0**-14, 2.0**31, -(2.0**31), 2.0**31 - 128]
    bits = np.concatenate([coarse[coarse != 0], edges]).astype(np.float32).view(np.int32)
    return np.concatenate([SPECIAL_FLOATS, *((bits + n).view(np.float32) for n in (-1, 0, 1))])


@pytest.mark.parametrize(("name", "dtype"), [("bf16", bfloat16), ("f16", np.float16)])
def test_rounding_to_narrow_floats(target: str, name: str, dtype: Callable[..., object]) -> None:
    x = floats_around_ties()
    with np.errstate(all="ignore"):
        expected = x.astype(dtype).astype(np.float32)
    assert_same_floats(apply(target, f"unary.round_{name}", x).view(np.float32), expected)


def test_cast_to_integer_truncates_and_saturates(target: str) -> None:
    x = floats_around_ties()
    with np.errstate(invalid="ignore"):
        expected = np.clip(np.trunc(np.nan_to_num(x.astype(np.float64))), -(2**31), 2**31 - 1)
    np.testing.assert_array_equal(apply(target, "unary.f32_to_i32", x), expected)
