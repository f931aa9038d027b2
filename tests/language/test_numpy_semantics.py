"""Indexing, aliasing and types mean what they mean in NumPy and torch."""

import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from written_kernels import python_kernel, ramp, run_cell

import npuc as npu

DYNAMIC_3D = "x: npu.Tensor[[npu.DYNAMIC, 4, B]]"
BOUNDS = st.sampled_from(
    ["", "", "0", "1", "2", "3", "7", "-1", "-2", "-9", "n", "n + 2", "-abs(n)"]
)
SLICES = st.builds("{}:{}{}".format, BOUNDS, BOUNDS, st.sampled_from(["", "", ":2", ":3"]))
KEYS = st.lists(
    st.one_of(SLICES, SLICES, st.sampled_from(["None", "0", "-1"])), min_size=1, max_size=3
).map(", ".join)


def in_numpy(parameters: str, body: str, *args: object) -> object:
    """Runs a kernel's body as plain Python, with NumPy in the place of npuc."""
    kernel = python_kernel(parameters, body).definition
    assert isinstance(kernel, types.FunctionType)
    return types.FunctionType(kernel.__code__, run_cell("", {"npu": np}))(*args)


@settings(max_examples=30)
@given(KEYS, st.sampled_from(["", ".T", "[None][:, 1:]", "[..., ::2].T[1:]"]))
def test_a_slice_reads_and_writes_what_numpy_does(key: str, after: str) -> None:
    body = f"part = x[None, {key}]{after}\nold = part + 0\npart[...] = -part\nreturn old"
    kernel = python_kernel(f"{DYNAMIC_3D}, n: npu.Index", body)
    for rows, columns, n in [(1, 5, 0), (5, 3, 2), (6, 8, 9)]:
        ours, theirs = ramp(rows, 4, columns), ramp(rows, 4, columns)
        expected = in_numpy("x, n", body, theirs, n)
        np.testing.assert_array_equal(kernel.reference(ours, n), expected, strict=True)
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    "body",
    [
        "row = x[0]\nx[0] = x[1]\nreturn row",
        "a = x[0, 0, 0]\nx[0, 0, 0] = x[1, 1, 1]\nx[1, 1, 1] = a\nreturn x",
        "y = x + 1\nz = y\ny += 1\nreturn z",
        "y = x + 1\nz = y[1]\nz *= 2\nreturn y",
        "y = x.copy()\ny[0] = 7\nreturn y - x",
        "x += 1\nx[1:3] *= x[:2]\nreturn x",
        "def fill(t):\n    t[0] = -1\ny = x * 2\nfill(y.T)\nfill(x[1])\nreturn y",
        "x[:, 0] = x[0, 0]\nx[0] = x[None, None, 1]\nreturn x",
        "return x[:, [3, -4, 0]]",
        "return x[0, :, [1, 2]]",
        "return x[:, 1, npu.arange(2)[:, None] + npu.arange(2)]",
        "return npu.take(x, -1, axis=2) + npu.take(x, 5)",
        "return x.reshape(-1, x.shape[2]) @ x[0, 0]",
        "return x[0, :, 0] @ x",
        "return x[:, None] @ x.swapaxes(1, 2)",
        "return npu.repeat(x, x.shape[0], axis=1)",
        "return npu.repeat(x, 2)",
        "return npu.concatenate([x[:1, : i % 3] for i in range(120)], axis=1)",
        "return npu.stack([row.sum() for row in x[0]])",
        "return x.argmax(keepdims=True) + (x > 9).sum(axis=(0, 2))",
        "return (x > 9).max(axis=0) | (x < 2).min(axis=0)",
        "return x**0 + x**1 + x**5 + (x + 1) ** -2 + x**0.5 + 1.01**x",
        "return x / x.shape[0] + 1 / math.sqrt(x.shape[2]) + float(len(x))",
        "return npu.arange(x.shape[0], -4, -2) * (x.size % 7 - x.shape[2] // -2)",
        "return npu.arange(0.5, 2, 0.25)",
        "return npu.where((x > 5) & (x.shape[0] > 2), x, x.shape[0] if x.shape[2] > 9 else -1)",
        "a, *rest = [x, x * 2, x * 3]\nreturn sum(t * i for i, t in enumerate(reversed(rest))) + a",
        "n = 0\nwhile True:\n    n += 1\n    if n == 2:\n        continue\n    if n > 3:\n"
        "        break\n    x = x + n\nreturn x",
    ],
)
def test_a_body_means_what_it_does_in_numpy(body: str) -> None:
    ours, theirs = ramp(3, 4, 5), ramp(3, 4, 5)
    result, expected = python_kernel(DYNAMIC_3D, body).reference(ours), in_numpy("x", body, theirs)
    assert result.shape == np.shape(expected)
    np.testing.assert_allclose(result, expected, rtol=1e-6)
    np.testing.assert_array_equal(ours, theirs)


PROMOTIONS = {
    "b * 2.5": npu.bf16,
    "b + h": npu.f32,
    "b * i": npu.bf16,
    "b * f[0, 0]": npu.bf16,
    "c * f[0, 0]": npu.f32,
    "b / b.shape[0] ** 0.5": npu.bf16,
    "c + 1": npu.i8,
    "c + i": npu.i32,
    "c * 0.5": npu.f32,
    "c / c": npu.f32,
    "c**2": npu.i8,
    "m + 1": npu.i32,
    "m * c": npu.i8,
    "m * m": npu.bool,
    "c < 1000": npu.bool,
    "npu.exp(c)": npu.f32,
    "npu.where(m, h, -math.inf)": npu.f16,
    "npu.where(m, 1.0, 0)": npu.f32,
    "npu.sum(c)": npu.i32,
    "npu.sum(b)": npu.bf16,
    "npu.mean(h)": npu.f16,
    "npu.mean(i)": npu.f32,
    "npu.max(c)": npu.i8,
    "c @ c": npu.i32,
    "h @ c": npu.f16,
    "b @ f": npu.f32,
    "npu.matmul(b, b, out_dtype=npu.f32)": npu.f32,
    "npu.matmul(c, c, out_dtype=npu.bf16)": npu.bf16,
    "npu.concatenate([c, h])": npu.f16,
    "f.astype(np.float16)": npu.f16,
}


def test_types_promote_as_in_torch() -> None:
    kernel = python_kernel(
        "b: npu.Tensor[[B, B]], h, f, c, i, m", f"return {', '.join(PROMOTIONS)}"
    )
    types_ = (npu.bf16, npu.f16, npu.f32, npu.i8, npu.i32, npu.bool)
    results = kernel.reference(*(np.ones((2, 2), each) for each in types_))
    found = {text: result.dtype for text, result in zip(PROMOTIONS, results, strict=True)}
    assert found == {text: dtype.numpy for text, dtype in PROMOTIONS.items()}


def test_a_scalar_is_applied_in_f32() -> None:
    result = python_kernel("x", "return x * 100000.0").reference(np.array([2**-10], np.float16))
    assert result == np.float16(100000 / 1024)


def test_an_open_slice_is_filled_as_far_as_the_value_reaches() -> None:
    out = np.zeros((5, 2), np.float32)
    body = "out[n:] = x\nout[0:, ...] = x[0] + 9\nout[4:] = -1"
    python_kernel("x, out, n: npu.Index", body).reference(np.ones((2, 1), np.float32), out, 2)
    assert out.tolist() == [[10, 10], [0, 0], [1, 1], [1, 1], [-1, -1]]


def test_a_size_of_zero_gives_an_empty_result() -> None:
    body = "return npu.softmax(x.reshape(x.shape[0], -1)), npu.sum(x, axis=0)"
    rows, total = python_kernel("x: npu.Tensor[[B, 2, 3]]", body).reference(ramp(0, 2, 3))
    assert rows.shape == (0, 6)
    assert total.tolist() == [[0] * 3] * 2


@pytest.mark.parametrize("bounds", [(9, 0, -2), (0, 9, -1), (3, -4, -3), (0, 7, 2)])
def test_arange_with_a_run_time_step_of_either_sign(bounds):
    @npu.jit
    def counted(start: npu.Index, stop: npu.Index, step: npu.Index):
        return npu.arange(start, stop, step)

    assert counted.reference(*bounds).tolist() == list(range(*bounds))
