"""The tile functions' addressing, on a simulated core. Each test compares all of its memory."""

from collections.abc import Sequence

import numpy as np
import pytest
from core_code.one_core import DATA, run_function
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from npuc.dialect.aie.size import PROGRAM_ROOM
from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.dialect.isa import WIDEST, widened
from npuc.dialect.skeleton import STANDARD
from npuc.dialect.target import NPU1, TARGETS
from npuc.passes.core.footprint import program_bytes, smallest
from npuc.passes.core.library import arrange_function, elementwise_function

A, B, DST = DATA + 64, 16 * 1024, 32 * 1024
STORED = {"bf16": bfloat16, "f16": np.float16, "i8": np.int8}


def noise(seed: int = 0) -> Array:
    return np.random.default_rng(seed).integers(0, 256, STANDARD.memory_bytes, np.uint8)


def at(
    memory: Array,
    address: int,
    dtype: type,
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
) -> Array:
    return np.ndarray(tuple(shape), dtype, memory, address, strides)


def check(target: str, name: str, before: Array, expected: Array, **parameters: int) -> None:
    after = run_function(target, name, before, **parameters)
    np.testing.assert_array_equal(after[DATA:], expected[DATA:])


strides = st.sampled_from([0, 64, 128, 320])


@settings(max_examples=20)
@given(
    st.sampled_from(list(TARGETS)),
    st.integers(1, 3),
    st.integers(1, 4),
    st.tuples(*[strides] * 6),
    st.booleans(),
)
def test_strides_broadcast_and_accumulate(
    name: str, rows: int, vectors: int, steps: tuple[int, ...], in_place: bool
) -> None:
    pointers = {"dst": DST, "a": DST if in_place else A, "b": B}
    before, expected = noise(), noise()
    for row, vector in np.ndindex(rows, vectors):
        dst, a, b = (
            at(expected, start + row * steps[2 * n] + vector * steps[2 * n + 1], np.int32, [16])
            for n, start in enumerate(pointers.values())
        )
        dst[:] = a - b
    fields = dict(
        zip([f"{p}_{s}" for p in pointers for s in ("row", "stride")], steps, strict=True)
    )
    check(
        name, "binary.sub_i32", before, expected, rows=rows, vectors=vectors, **pointers, **fields
    )


@pytest.mark.parametrize("fn", ["add", "maximum", "minimum"])
@pytest.mark.parametrize(("kind", "dtype"), [("f32", np.float32), ("i32", np.int32)])
def test_across(target: str, fn: str, kind: str, dtype: type) -> None:
    values = np.random.default_rng(0).integers(-1000, 1000, (16, 16)).astype(dtype)
    values[3] = -np.abs(values[3]) - 1
    before, expected = noise(), noise()
    at(before, DST, dtype, values.shape)[:] = values
    at(expected, DST, dtype, values.shape)[:] = getattr(np, fn).reduce(values, 1, keepdims=True)
    check(target, f"across.{fn}_{kind}", before, expected, dst=DST, count=16)


def test_generators(target: str) -> None:
    before = noise()
    for name, parameters, values in (
        ("fill.word", {"low": 0xBEEF, "high": 0xDEAD}, 0xDEADBEEF),
        ("iota.lanes", {"start": 60000}, 60000 + np.arange(48).reshape(3, 16)),
        ("iota.rows", {"start": 7}, 7 + np.arange(3)[:, None]),
        ("splat.word", {"src": A + 4}, at(before, A + 4, np.uint32, (3, 1))),
    ):
        expected = noise()
        at(expected, DST, np.uint32, (3, 16))[:] = values
        check(target, name, before, expected, dst=DST, count=3, **parameters)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_move_transposes_between_odd_places(target: str, size: int) -> None:
    before, expected, dtype = noise(), noise(), np.dtype(f"u{size}").type
    src, dst = A + 3 * size, DST + size
    at(expected, dst, dtype, (3, 5), (size, 7 * size))[:] = at(
        before, src, dtype, (3, 5), (11 * size, size)
    )
    steps = {"dst_row": size, "dst_column": 7 * size, "src_row": 11 * size, "src_column": size}
    check(target, f"move.{size}", before, expected, dst=dst, src=src, rows=3, columns=5, **steps)


def _wide_values(stored: str, shape: Sequence[int]) -> Array:
    random = np.random.default_rng(0)
    if stored == "i8":
        return random.integers(-1000, 1000, shape, np.int32)
    values = random.integers(-4096, 4096, shape) * 2.0 ** random.integers(-36, 8, shape)
    return values.astype(np.float32)


@pytest.mark.parametrize("stored", STORED)
def test_load_widens(target: str, stored: str) -> None:
    dtype, before, expected = STORED[stored], noise(), noise()
    wide = _wide_values(stored, (3, 64))
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    for memory in (before, expected):
        at(memory, A + 32, dtype, (3, 64), (160, narrow.itemsize))[:] = narrow
    at(expected, DST, wide.dtype.type, (3, 64))[:] = narrow
    check(
        target,
        f"load.{stored}",
        before,
        expected,
        dst=DST,
        src=A + 32,
        rows=3,
        groups=2,
        src_row=160,
    )


@pytest.mark.parametrize("stored", STORED)
def test_store_narrows(target: str, stored: str) -> None:
    before, expected = noise(), noise()
    wide = _wide_values(stored, (8, 6, 16))
    for memory in (before, expected):
        at(memory, A, wide.dtype.type, wide.shape, (64, 512, 4))[:] = wide
    with np.errstate(over="ignore"):
        at(expected, DST + 32, STORED[stored], wide.shape)[:] = wide.astype(STORED[stored])
    extent = {"rows": 8, "groups": 3, "src_row": 64, "src_stride": 512}
    check(target, f"store.{stored}", before, expected, dst=DST + 32, src=A, **extent)


def _panels(target: str, part: str, values: Array) -> Array:
    (rows, columns), before = values.shape, noise()
    at(before, A, np.float32, (rows, columns // 16, 16), (64, 1024, 4))[:] = values.reshape(
        rows, -1, 16
    )
    extent = {"rows": rows, "groups": columns // 32, "src_row": 64, "src_stride": 1024}
    after = run_function(target, f"panels.{part}", before, dst=DST, src=A, **extent)
    np.testing.assert_array_equal(after[DST + 2 * values.size :], before[DST + 2 * values.size :])
    strips = at(after, DST, bfloat16, (columns // 8, rows, 8))
    return np.concatenate(strips, axis=1).astype(np.float64)


def test_panels_round_or_split(target: str) -> None:
    random = np.random.default_rng(0)
    x = (random.normal(size=(16, 64)) * 2.0 ** random.integers(-90, 120, (16, 64))).astype(
        np.float32
    )
    x[0, :7] = np.inf, -np.inf, np.nan, 0, 3.4028235e38, -3.4028235e38, 1 + 2.0**-8
    finite = np.isfinite(x)
    with np.errstate(over="ignore"):
        for part in ("round", "round.x4"):
            np.testing.assert_array_equal(
                _panels(target, part, x), x.astype(bfloat16).astype(float)
            )
    high, middle, low = (_panels(target, part, x) for part in ("high", "middle", "low"))
    np.testing.assert_array_equal(high + middle + low, x)
    np.testing.assert_array_equal(_panels(target, "finite", x), np.where(finite, high, 0))
    assert not middle[~finite].any() and not low[~finite].any()
    assert np.all(np.abs(middle[finite]) <= 2.0**-8 * 1.01 * np.abs(x[finite]))
    assert np.all(np.abs(low[finite]) <= 2.0**-16 * np.abs(x[finite]))


def _place(
    target: str, memory: Array, address: int, operand: str, type_: str, matrix: Array, wide: bool
) -> tuple[Array, int, int]:
    """Stores a matrix as arranged panels. Gives the strides of its rows' and columns' blocks."""
    stored = matrix.T if operand.endswith("t") else matrix
    rows, columns = stored.shape
    block, strip = 64 * stored.itemsize, 8 * rows * stored.itemsize + 64
    strips = at(
        memory, address, stored.dtype.type, (columns // 8, 8 * rows), (strip, stored.itemsize)
    )
    strips[:] = stored.reshape(rows, -1, 8).transpose(1, 0, 2).reshape(strips.shape)
    if name := arrange_function(operand, type_, TARGETS[target]):
        extent = {"outer": columns // 8, "inner": rows // 8, "outer_stride": strip}
        memory = run_function(
            target, widened(name, WIDEST if wide else 1), memory, dst=address, **extent
        )
    return (memory, strip, block) if operand.endswith("t") else (memory, block, strip)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 2, 1), (3, 6, 5), (2, 4, 8), (2, 4, 11)])
@pytest.mark.parametrize("width", [1, 2, WIDEST])
@pytest.mark.parametrize(("left", "right"), [("a", "b"), ("at", "bt")])
@pytest.mark.parametrize(
    ("name", "type_"),
    [("npu1", "bf16"), ("npu1", "i8"), ("npu2", "bf16"), ("npu2", "i8"), ("npu2", "bfp16")],
)
def test_products_accumulate(
    name: str, type_: str, left: str, right: str, width: int, m: int, n: int, k: int
) -> None:
    """The operands are small integers, so every variant is exact."""
    narrow, wide, limit = (np.int8, np.int32, 128) if type_ == "i8" else (bfloat16, np.float32, 32)
    random, memory = np.random.default_rng(0), noise()
    a, b = (random.integers(-limit, limit, (8 * x, 8 * y)) for x, y in ((m, k), (k, n)))
    memory, a_m, a_k = _place(name, memory, A, left, type_, a.astype(narrow), width > 1)
    memory, b_k, b_n = _place(name, memory, B, right, type_, b.astype(narrow), width > 1)
    tile = (8 * m, n // 2, 16), (64, 512 * m, 4)
    at(memory, DST, wide, *tile)[:] = 0
    expected = memory.copy()
    at(expected, DST, wide, *tile)[:] = (2 * a @ b).reshape(tile[0])
    operands = {"a": A, "b": B, "a_m": a_m, "a_k": a_k, "b_n": b_n, "b_k": b_k}
    operands |= {"c": DST, "c_stride": 512 * m}
    function = widened(f"mma.{type_}", width)
    for _ in range(2):
        memory = run_function(name, function, memory, m=m, n=n // 2, k=k, **operands)
    spare = slice(DST + 256 * m * n, DST + 256 * m * (n + n % 4))
    expected[spare] = memory[spare]
    check(name, f"unblock.{type_}", memory, expected, dst=DST, count=m * n // 2)


def test_lookup_falls_back_to_the_full_variant() -> None:
    assert elementwise_function("exp", "f32", rough=True) == "unary.exp_rough"
    assert elementwise_function("log", "f32", rough=True) == "unary.log_f32"
    assert elementwise_function("mul", "i32", rough=True) == "binary.mul_i32"


def test_missing_functions_are_named() -> None:
    with pytest.raises(NpuError, match="no function 'exp' on i32"):
        elementwise_function("exp", "i32")
    with pytest.raises(NpuError, match="npu1 has no bfp16 product"):
        arrange_function("b", "bfp16", NPU1)


DECODER = """
    mma.bf16 arrange.b_bf16 arrange.bt_bf16 panels.round unblock.bf16 load.bf16 store.bf16 move.2
    move.4 fill.word iota.lanes iota.rows splat.word across.add_f32 across.maximum_f32
    across.minimum_i32 unary.copy unary.round_bf16 unary.exp_f32 unary.sigmoid_f32
    unary.reciprocal_f32 unary.rsqrt_f32 binary.add_f32 binary.sub_f32 binary.mul_f32
    binary.maximum_f32 binary.eq_f32 binary.lt_f32 binary.add_i32 binary.minimum_i32
    binary.lt_i32 binary.le_i32 ternary.where
"""


def test_a_decoder_leaves_room_for_a_weight_format(target: str) -> None:
    assert program_bytes(smallest(DECODER.split()), TARGETS[target]) <= PROGRAM_ROOM - 2048
