"""The bounds of `check=True` take every right result, and refuse results that are a little off."""

from collections.abc import Callable

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuc.dialect import tensors
from npuc.dialect.context import new_context, verify
from npuc.dialect.dtypes import DTYPES, Array, DType, bf16, f16, f32, i8, i32
from npuc.dialect.elementwise import FUNCTIONS
from npuc.dialect.evaluation.functions import Block, read_function
from npuc.dialect.mlir import func, ir
from npuc.dialect.types import tensor_type
from npuc.runtime.bounds import CheckError, check_step
from npuc.runtime.interpreter.evaluator import Evaluator

SPECIALS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -88.0, 89.0, 1e-39, 6e4, 3e38, -3e38, 1e-20]
SPECIALS += [np.inf, -np.inf, np.nan]
ON_FLOATS = [f.name for f in FUNCTIONS.values() if f.form == "map" and "float" in f.kinds]


def step(body: Callable[..., ir.Value], *inputs: Array) -> Block:
    dtypes = {dtype.numpy: dtype for dtype in DTYPES.values()}
    with new_context(), ir.Location.file("kernel.npu", 7, 3):
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            types = [tensor_type(x.shape, dtypes[x.dtype]) for x in inputs]
            func.FuncOp.from_py_func(*types, name="step")(body)
        verify(module)
        return read_function(module.body.operations[0])


def interpreted(block: Block, *inputs: Array) -> Array:
    return np.array(Evaluator().run(block, inputs)[0])


def normal(dtype: DType, *shape: int, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype.numpy)


def floored(x: Array) -> Array:
    """To bf16, towards minus infinity."""
    bits = x.astype(np.float32).view(np.uint32)
    bits = np.where(x < 0, bits + 0xFFFF, bits) & 0xFFFF0000
    return bits.view(np.float32).astype(bf16.numpy)


def apply(name: str, *inputs: ir.Value, of: DType | None = None) -> ir.Value:
    return tensors.elementwise(name, inputs, of)


@settings(max_examples=80)
@given(
    st.lists(
        st.sampled_from([*ON_FLOATS, "where", "sum", "max", "softmax", "matmul"]),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([bf16, f16, f32]),
    st.sampled_from([0.0, 0.02, 0.5]),
    st.integers(0, 1000),
)
def test_rounded_and_widely_kept_chains_pass(
    names: list[str], dtype: DType, special: float, seed: int
) -> None:
    random = np.random.default_rng(seed)
    values = random.standard_normal((2, 12, 12)) * 3
    values = np.where(
        random.random(values.shape) < special, random.choice(SPECIALS, values.shape), values
    )
    with np.errstate(over="ignore"):
        x, y = values.astype(dtype.numpy)

    def chain(inner: DType) -> Callable[..., ir.Value]:
        def body(a: ir.Value, b: ir.Value) -> ir.Value:
            for number, name in enumerate(names, 1):
                of = dtype if number == len(names) else inner
                if name == "where":
                    a = apply("where", apply("lt", a, b), a, apply("neg", b), of=of)
                elif name in ("sum", "max"):
                    a = tensors.broadcast(tensors.reduce(name, a, 1, of), (12, 12))
                elif name == "softmax":
                    a = tensors.softmax(a, 1, of)
                elif name == "matmul":
                    a = tensors.matmul(a, b, of)
                else:
                    a = apply(name, *(a, b)[: FUNCTIONS[name].arity], of=of)
            return a

        return body

    checked = step(chain(dtype), x, y)
    for inner in {dtype, f32}:
        check_step(checked, [x, y], [interpreted(step(chain(inner), x, y), x, y)])


@pytest.mark.parametrize("name", ["add", "mul", "exp", "sigmoid", "matmul"])
def test_floor_rounding_is_caught(name: str) -> None:
    x, y = normal(bf16, 64, 64), normal(bf16, 64, 64, seed=1)

    def block(of: DType) -> Block:
        if name == "matmul":
            return step(lambda a, b: tensors.matmul(a, b, of), x, y)
        return step(lambda a, b: apply(name, *(a, b)[: FUNCTIONS[name].arity], of=of), x, y)

    wide = interpreted(block(f32), x, y)
    check_step(block(bf16), [x, y], [wide.astype(bf16.numpy)])
    with pytest.raises(CheckError, match=r"kernel\.npu:7:3: check failed"):
        check_step(block(bf16), [x, y], [floored(wide)])


@pytest.mark.parametrize("wrong", [100.0, np.nan, np.inf])
def test_the_worst_element_is_reported(wrong: float) -> None:
    x = normal(f32, 5, 7)
    got = np.exp(x.astype(np.float64)).astype(np.float32)
    got[0, 0] *= 1.0001
    got[3, 4] = wrong
    with pytest.raises(CheckError, match=r"2 of 35 elements.*at \[3, 4\]") as caught:
        check_step(step(lambda a: apply("exp", a), x), [x], [got])
    assert caught.value.index == (3, 4)
    assert caught.value.expected == pytest.approx(np.exp(x[3, 4]))
    assert 0 < caught.value.bound < 1e-6 * caught.value.expected


def test_a_cast_must_round() -> None:
    x = normal(f32, 32)
    block = step(lambda a: tensors.cast(tensors.cast(a, bf16), f32), x)
    check_step(block, [x], [x.astype(bf16.numpy).astype(np.float32)])
    with pytest.raises(CheckError):
        check_step(block, [x], [x])


def test_an_f32_product_may_not_lose_a_part() -> None:
    x, y = normal(f32, 16, 32), normal(f32, 32, 16)
    block = step(lambda a, b: tensors.matmul(a, b, f32), x, y)
    check_step(block, [x, y], [x @ y])
    with pytest.raises(CheckError):
        check_step(block, [x, y], [x @ y.astype(bf16.numpy).astype(np.float32)])


def test_bfp16_products_pass_only_when_fast() -> None:
    def bfp16(x: Array) -> Array:
        blocks = x.astype(np.float64).reshape(len(x), -1, 8)
        unit = 2.0 ** (np.floor(np.log2(np.abs(blocks).max(-1, keepdims=True))) - 6)
        return (np.clip(np.round(blocks / unit), -127, 127) * unit).reshape(x.shape)

    x, y = normal(bf16, 16, 64), normal(bf16, 64, 24)
    block = step(lambda a, b: tensors.matmul(a, b, f32), x, y)
    got = (bfp16(x) @ bfp16(y.T).T).astype(np.float32)
    check_step(block, [x, y], [got], "fast")
    with pytest.raises(CheckError):
        check_step(block, [x, y], [got], "exact")
    with pytest.raises(CheckError):
        check_step(block, [x, y], [np.zeros_like(got)], "fast")


def test_integers_are_exact_and_wrap() -> None:
    x = np.random.default_rng(0).integers(-128, 128, (8, 8)).astype(np.int8)
    block = step(lambda a: tensors.matmul(apply("mul", a, a, of=i8), a, i32), x)
    got = (x * x).astype(np.int32) @ x.astype(np.int32)
    check_step(block, [x], [got])
    got[2, 5] += 1
    with pytest.raises(CheckError, match=r"at \[2, 5\]"):
        check_step(block, [x], [got])


def test_nan_and_infinity_must_come_through_a_product() -> None:
    x, y = normal(bf16, 4, 8), normal(bf16, 8, 4)
    x[0, 0], x[1, 1] = np.nan, np.inf
    block = step(lambda a, b: tensors.matmul(a, b, f32), x, y)
    got = interpreted(block, x, y)
    check_step(block, [x, y], [got])
    for row, value in ((0, 0.0), (1, 0.0), (1, -got[1, 0]), (2, np.nan)):
        wrong = got.copy()
        wrong[row, 0] = value
        with pytest.raises(CheckError, match=rf"at \[{row}, 0\]"):
            check_step(block, [x, y], [wrong])


def test_an_online_softmax_may_round_its_weights_and_skip_masked_keys() -> None:
    scores, values = normal(f32, 8, 40) * 2, normal(bf16, 40, 16)
    scores[:, 33:], values[33:] = -np.inf, np.nan
    block = step(lambda s, v: tensors.matmul(tensors.softmax(s, 1, bf16), v, bf16), scores, values)

    def attend(keys: int) -> list[Array]:
        weights = np.exp(scores - scores.max(1, keepdims=True))[:, :keys]
        rounded = weights.astype(bf16.numpy).astype(np.float32)
        total = rounded @ values[:keys].astype(np.float32)
        return [(total / weights.sum(1, keepdims=True)).astype(bf16.numpy)]

    check_step(block, [scores, values], attend(33))
    with pytest.raises(CheckError):
        check_step(block, [scores, values], attend(32))


def test_a_computed_f16_operand_may_be_cut_to_two_parts() -> None:
    x, y = normal(f16, 64, 1), normal(f16, 1, 8)
    block = step(lambda a, b: tensors.matmul(apply("exp", a), b, f32), x, y)
    wide = np.exp(x.astype(np.float32))
    two_parts = (wide.view(np.uint32) & 0xFFFFFF00).view(np.float32)
    check_step(block, [x, y], [two_parts @ y.astype(np.float32)])
