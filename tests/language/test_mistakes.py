"""A mistake in a kernel is an NpuError that says what is wrong, with the line and a caret."""

import re

import numpy as np
import pytest
from written_kernels import python_kernel, ramp, run_cell

import npuc as npu
from npuc.compiler import limits

PARAMETERS = "x: npu.Tensor[[B, 4]], w, ids, n: npu.Index"
LOOP = "for i in npu.loop(n):\n    "

# A body with ‸ where the caret belongs, and a part of the message.
AT_COMPILE_TIME = {
    "return ‸weight @ x": "unknown name 'weight'",
    "return x[‸idz]": "did you mean 'ids'?",
    "return ‸exp(x)": "in Python it is npu.exp",
    "return ‸npu.sigmod(x)": "did you mean 'sigmoid'?",
    "return ‸np.exp(x)": "cannot take a run-time value; use npu.exp",
    "return ‸x.to(npu.f16)": "use .astype",
    "return ‸npu.relu(x)": "use maximum(x, 0)",
    "return x.astype(‸npu.float16)": "use f16",
    "return ‸x.flatten()": "use .reshape(-1)",
    "‸x[x > 0] = 0": "x[...] = npu.where(mask, value, x)",
    "return ‸x.shap": "use .shape",
    "return ‸npu.max(x, dim=1)": "keepdims=False): it has no parameter 'dim'; use axis",
    "return ‸npu.matmul(x, w, b_trans=True)": "use b.mT",
    "return ‸npu.sum(x, axis=2)": "axis 2 is out of range for a tensor with 2 axes",
    "return ‸npu.sum(x, axis=n)": "an axis must be a compile-time integer",
    "return ‸max(x, 0)": "npu.maximum compares two",
    "return ‸npu.max(x, w)": "maximum compares two operands",
    "return ‸sum(x)": "npu.sum reduces a tensor",
    "return ‸x @ w": "the inner sizes 4 and 3 differ; is a transpose missing?",
    "return ‸x @ 2": "`*` scales",
    "return ‸ids @ ids": "cannot multiply i32 by i32",
    "return 1 + (‸x + w.T)": "the shapes [B, 4] and [4, 3] do not broadcast",
    "return ‸w.reshape(5, -1)": "cannot reshape [3, 4] to [5, -1]",
    "return ‸w[None].transpose(1, 2)": "swapaxes swaps two",
    "return ‸npu.concatenate([w, w.T])": "cannot concatenate the shapes [3, 4] and [4, 3]",
    "return ‸npu.concatenate(x, w)": "concatenate needs a list of tensors",
    "return ‸npu.zeros(2, 3)": "the shape is one list",
    "return ‸x.astype(np.float64)": "'float64' is not a dtype of the language",
    "return ‸npu.where(x, 1, 0)": "the condition must be bool",
    "return x > ‸0 & x < 1": "missing its parentheses",
    "return ‸x[x > 0]": "select with npu.where",
    "return ‸w[3]": "index 3 is out of range for axis 0, of size 3",
    "return ‸w[0, 0, 0]": "3 indices are too many",
    "return ‸w[::-1]": "a slice's step must be positive",
    "return ‸w[: 4 / 2]": "`//` divides to an integer",
    "return ‸ids + 2**31": "does not fit in i32",
    "return ‸npu.max(w[:0], axis=0)": "max over axis 0, which is empty",
    "return ‸npu.topk(x, 5)": "cannot take the top 5 of 4",
    "return ‸npu.zeros([B, 4])": "read the size from a tensor's .shape",
    "if ‸x.sum() > 0:\n    return x": "select with npu.where",
    "if ‸n > 0:\n    return x": "`n > 0` is known only at run time",
    "for i in ‸range(n):\n    pass": "npu.loop takes run-time ones",
    "for row in ‸x:\n    pass": "index it inside npu.loop",
    "for i in ‸npu.loop(0, 4, 0):\n    pass": "step must be positive, not 0",
    "for i in npu.loop(‸math.ceil(n / 4)):\n    pass": "(n + t - 1) // t",
    f"{LOOP}y = x[i]\nreturn ‸y": "only inside the npu.loop",
    f"rows = []\n{LOOP}‸rows.append(x[i])": "cannot change a list or dict from outside it",
    f"{LOOP}y = ‸[x, w][i]": "unroll the loop with range",
    f"‸{LOOP}break": "cannot be left by `break`",
    f"‸{LOOP}w = npu.concatenate([w, w])": "a carried value keeps its shape",
    f"s = w\n‸{LOOP}s = s + npu.view(w, [3, 4], [0, 0], [i, 4])": "valid shape of s changes",
    f"‸{LOOP}w[0] = 1\n    w = w * 2": "both writes into w and rebinds it",
    "‸a, b, c = x.shape": "cannot unpack 2 values into 3 names",
    "‸w[0] = x.T[:3, :1]": "cannot assign a value of shape",
    "‸w[2:] = w": "reaches past the end",
    "‸ids += 0.5": "cannot write the f32 result in place",
    "‸w.reshape(-1)[0] = 1": "which is a copy",
    "return ‸npu.view(w, [2, 4], [2, 0])": "[2, 4] at offsets [2, 0] lies outside",
    "return ‸npu.view(w, [2, 4], [0, 0], valid_shape=[3, 4])": "larger than its tile",
    "return ‸npu.view(w, [2, 4], [0])": "offsets needs an entry for each of the 2 axes",
    "return ‸npu.view(w, [3, 4], [0, 0], [3, 2]).reshape(12)": "would not stay a box",
    "‸npu.assemble(w, [0, 1], w)": "the assembled tile of valid shape [3, 4] at offsets [0, 1]",
    "‸npu.assemble(w, w, [0, 0])": "assemble takes a tile, its offsets and the tensor",
    "‸try:\n    pass\nfinally:\n    pass": "the language has no `try`",
    "‸assert w.ndim == 3, f'rank {w.ndim}'": "rank 2",
    "é = 'ü'; y = ‸1 // 0": "by zero",
    # The limits.
    "return ‸x[None, None, None, None, None, None, None]": "at most 8 axes",
    "for i in ‸range(10**12):\n    pass": "cannot unroll more than 65536",
    "for i in range(999):\n    for j in ‸range(999):\n        pass": "counting those of the loops",
    "return ‸npu.topk(x, 20000)": "k must be from 1 to 1024",
    f"s = [w * j for j in range(33)]\n‸{LOOP}s = [t + 1 for t in s]": "carries at most 32 values",
    "".join(f"{' ' * d}{'‸' * (d == 8)}for i in npu.loop(n):\n" for d in range(9))
    + " " * 9
    + "pass": "nest at most 8 deep",
    "return ‸10**10**10": "at most 4096 bits",
    "return ‸[0] * 10**10": "at most 65536 items",
    "return ‸npu.zeros([2**40, 2**40])": "elements",
    "def f(t):\n    return ‸f(t)\nreturn f(x)": "at most 32 deep",
}

BEFORE_THE_DISPATCH = {
    "return ‸x + w": "the shapes [2, 4] and [3, 4] do not broadcast",
    "return ‸x[n]": "index 7 is out of range for axis 0, of size 2",
    "return ‸x[ids[0]]": "index -1 is out of range",
    "return ‸w[n : n + 1]": "the slice 7:8 is out of range",
    "return ‸npu.argmax(x[n:], axis=0)": "argmax over axis 0, which is empty",
    "return ‸x.reshape(n, -1)": "cannot reshape [2, 4] to [7, -1]",
    "return ‸npu.view(x, [4, 4], [0, 0], [n, 4])": "valid_shape [7, 4] is larger than its tile",
    "return ‸npu.view(x, [4, 4], [0, 0], [2 - n, 4])": "has a negative size",
    "for i in ‸npu.loop(0, 4, n - 7):\n    x[0] = 1": "step must be positive, not 0",
    f"{LOOP}‸npu.assemble(w[:1], [i, 0], x)": "at offsets [2, 0] lies outside",
    "return x[‸1 // (n - 7)]": "cannot divide by 0",
    "if n > x.shape[0]:\n    ‸raise ValueError(f'{{}} {n} of {x.shape}')": "7 of [2, 4]",
}


def check(marked: str, message: str, method: str) -> None:
    before = marked[: marked.index("‸")]
    line, column = before.count("\n") + 2, len(before.rpartition("\n")[2]) + 5
    kernel, x = python_kernel(PARAMETERS, marked.replace("‸", "")), ramp(2, 4)
    with pytest.raises(npu.NpuError, match=re.escape(message)) as caught:
        getattr(kernel, method)(x, ramp(3, 4), np.array([-1, 0]), 7)
    location = caught.value.location
    assert location is not None
    assert (location.line, location.column) == (line, column)
    assert f"\n{' ' * (column - 1)}^" in str(caught.value)
    np.testing.assert_array_equal(x, ramp(2, 4))


@pytest.mark.parametrize(("marked", "message"), AT_COMPILE_TIME.items())
def test_a_mistake_at_compile_time(marked: str, message: str) -> None:
    check(marked, message, "ir")


@pytest.mark.parametrize(("marked", "message"), BEFORE_THE_DISPATCH.items())
def test_a_mistake_that_only_a_call_shows(marked: str, message: str) -> None:
    check(marked, message, "reference")


def test_an_error_in_a_helper_names_the_call() -> None:
    source = "def helper(t):\n    return t[9]\n@npu.jit\ndef kernel(x):\n    return helper(x)"
    with pytest.raises(npu.NpuError, match=r"(?s):2:12: index 9.*called from <cell \d+>:5:12"):
        run_cell(source)["kernel"].reference(ramp(2))


def test_a_captured_array_is_refused() -> None:
    kernel = run_cell("W = np.ones(2, 'f')\nkernel = npu.jit(lambda x: x * W)")["kernel"]
    with pytest.raises(npu.NpuError, match="cannot capture the array W; pass it as an argument"):
        kernel.reference(ramp(2))


def test_a_function_outside_a_kernel_says_so() -> None:
    with pytest.raises(npu.NpuError, match=r"only inside a kernel; decorate .* with @npu\.jit"):
        npu.exp(ramp(2))


def test_an_inlined_kernel_keeps_its_annotations() -> None:
    names = run_cell("""
        @npu.jit
        def inner(a: npu.Tensor[[B], npu.f32], b: npu.Tensor[[B]]):
            return npu.concatenate([a, b])
        outer = npu.jit(lambda a, b: inner(a, b=b))
    """)
    assert names["outer"].reference(ramp(2), ramp(2)).tolist() == [0, 1, 0, 1]
    with pytest.raises(npu.NpuError, match=r"argument b: .*3 is not 2"):
        names["outer"].reference(ramp(2), ramp(3))
    with pytest.raises(npu.NpuError, match=r"argument a: expected f32\[B\], but got a tensor f16"):
        names["outer"].reference(ramp(2, dtype=np.float16), ramp(2))


def test_a_kernel_that_only_rebinds_its_output_is_warned_of() -> None:
    kernel = python_kernel("x, out", "out = x + 1")
    with pytest.warns(RuntimeWarning, match=r"kernel returns nothing .* `out\[...\] = ...` writes"):
        kernel.reference(ramp(2), ramp(2))


def test_mistakes_around_a_kernel() -> None:
    with pytest.raises(npu.NpuError, match="the Dim B takes no arithmetic"):
        npu.Tensor[[2 * npu.Dim("B")], npu.f32]
    with pytest.raises(npu.NpuError, match="Tensor only annotates"):
        npu.Tensor(np.ones(2))
    with pytest.raises(AttributeError, match="no attribute 'bfloat16'; use bf16"):
        _ = npu.bfloat16
    with pytest.raises(npu.NpuError, match=r"'check'; options go in `with npu\.options"):
        python_kernel("x", "return x")(ramp(2), check=True)


@pytest.mark.parametrize("name", ["f16", "float16"])
def test_a_dtype_may_be_given_by_name(name: str) -> None:
    assert python_kernel("x", f"return x.astype({name!r})").reference(ramp(2)).dtype == np.float16


def test_a_function_of_a_compile_time_number_is_a_number() -> None:
    kernel = python_kernel("t", "return npu.sigmoid(-1000.0 * t), npu.rsqrt(4 * t)")
    assert kernel.reference(1) == (0.0, 0.5)
    for t in (0, -1):
        with pytest.raises(npu.NpuError, match=rf"rsqrt\({4 * t}\) has no finite value"):
            kernel.reference(t)


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_TENSORS", "tensor operations"), ("MAX_EXPRESSIONS", "expressions")]
)
def test_unrolling_stops_at_its_limits(
    limit: str, message: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(limits, limit, 100)
    kernel = python_kernel("x", "for i in range(200):\n    x = x + 1\nreturn x")
    with pytest.raises(npu.NpuError, match=f"unrolls to more than 100 {message}; use npu.loop"):
        kernel.ir(ramp(2))
