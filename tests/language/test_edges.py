"""Inputs on which compilers give plausible wrong numbers. Each is right, or an error."""

import collections
import os
import random
import types

import numpy as np
import pytest
from language.written_kernels import python_kernel, ramp, run_cell, text_kernel

import npuc as npu

NARROW = [npu.bf16, npu.f16]
DYNAMIC = "x: npu.Tensor[[B]]"


def both(kernel, *arguments):
    """The interpreter's result, then the device's."""
    yield kernel.reference(*arguments)
    with npu.options(check=True):
        result = kernel(*arguments)
    yield result


@pytest.mark.parametrize("dtype", NARROW)
def test_a_value_is_the_same_for_all_its_users(dtype):
    @npu.jit
    def peaks(x):
        s = x / 0.7
        low = npu.min(s, axis=1, keepdims=True)
        by_top, by_max = s >= npu.topk(s, 1)[0], npu.max(s, axis=1) == s.T
        return by_top.sum(1), by_max.sum(0), npu.min(npu.sqrt(s - low), axis=1), s

    x = np.random.default_rng(0).normal(size=(16, 40)).astype(dtype.numpy)
    for by_top, by_max, least, s in both(peaks, x):
        ties = (s == s.max(1, keepdims=True)).sum(1)
        assert by_top.tolist() == by_max.tolist() == ties.tolist()
        assert not least.any()


def test_a_product_of_dynamic_sizes_does_not_wrap():
    kernel = python_kernel(DYNAMIC, "n = x.shape[0]\nreturn npu.sum(x) / (n * (n - 1))")
    for result in both(kernel, np.ones(50_000, np.float32)):
        assert result == pytest.approx(1 / 49_999, rel=1e-6)


def test_a_patched_integer_meets_floats_and_integers_in_one_step():
    kernel = python_kernel("x, k: npu.Index", "return (x + k) * 1.0 + k * k * k")
    for k in (3, -70_000, 2**20):
        np.testing.assert_allclose(
            kernel(np.arange(5, dtype=np.int32), k), np.arange(5) + k + k**3, 1e-6
        )


@pytest.mark.parametrize(
    ("dtype", "body", "fits"),
    [
        (np.int32, "x + k * k", 46_340),
        (np.int32, "x < k * k", 46_340),
        (np.int32, "k * k", 46_340),
        (np.int32, "npu.arange(0, 3 * k * k, k * k)", 32_767),
        (np.int8, "npu.maximum(x, k)", 127),
        (np.int8, "npu.where(x > 0, x, k)", 127),
        (np.int8, "npu.full([3], k, npu.i8)", 127),
    ],
)
def test_a_run_time_integer_beyond_the_type_is_an_error(dtype, body, fits):
    kernel, x = python_kernel("x, k: npu.Index", f"return {body}"), np.zeros(3, dtype)
    expected = eval(
        body.replace("npu.i8", "int").replace("npu.", "np."), {"x": x, "k": fits, "np": np}
    )
    for run in (kernel.reference, kernel):
        np.testing.assert_array_equal(run(x, fits), expected)
        with pytest.raises(npu.NpuError, match=r"the integer \d+ does not fit in i"):
            run(x, fits + 1)


@pytest.mark.parametrize("dtype", NARROW)
def test_a_scalar_is_rounded_before_it_is_compared(dtype):
    kernel = python_kernel("x, k: npu.Index", "return x == 0.3, x > 0.3, x * 1000 == k")
    x = np.array([0.25, 0.3, 0.7, 0.9, 4.097], dtype.numpy)
    for equal, above, scaled in both(kernel, x, 4097):
        assert equal.tolist() == [False, True, False, False, False]
        assert above.tolist() == [False, False, True, True, True]
        assert scaled.tolist() == (x * x.dtype.type(1000) == x.dtype.type(4097)).tolist()


BYTES = np.array([-128, 0, 127], np.int8)


@pytest.mark.parametrize(
    "body", ["npu.maximum(c, 200)", "npu.clip(c, 200, 300)", "npu.minimum(-200, c)", "c % 200"]
)
def test_a_scalar_that_i8_cannot_hold_is_an_error(body):
    with pytest.raises(npu.NpuError, match="200 does not fit in i8"):
        python_kernel("c", f"return {body}").ir(BYTES)


def test_a_wide_scalar_that_changes_nothing_or_wraps_is_taken():
    kernel = python_kernel(
        "c", "return npu.clip(c, -200, 200), c < 200, (c & 255) < 0, c // -1 < 0"
    )
    for results in both(kernel, BYTES):
        assert np.array(results).tolist() == [[-128, 0, 127], [1, 1, 1], [1, 0, 0], [1, 0, 1]]


class Hooked:
    def __init__(self, values):
        self.__dict__["values"] = values

    def __getattr__(self, name):
        return self.values[name]

    def __float__(self):
        return self.values["scale"]


class Looked:
    def __get__(self, instance, owner):
        return instance.values["scale"]


class Described:
    scale = Looked()

    def __init__(self, values):
        self.values = values


def shared_user_dict(values):
    holder = collections.UserDict()
    holder.data = values
    return holder


@pytest.mark.parametrize(
    ("wrap", "read"),
    [
        (Hooked, "held.scale"),
        (Hooked, "float(held)"),
        (Hooked, "getattr(held, 'scale', 7)"),
        (Described, "held.scale"),
        (shared_user_dict, "held['scale']"),
        (shared_user_dict, "held.get('scale')"),
        (shared_user_dict, "[v for v in held.values()][0]"),
        (collections.ChainMap, "held['scale']"),
        (types.MappingProxyType, "sum(held.values())"),
        (dict.values, "max(held)"),
    ],
)
def test_a_constant_that_changes_is_noticed_by_any_route(wrap, read):
    values = {"scale": 2.0}
    kernel = run_cell(f"@npu.jit\ndef k(x):\n    return x * {read}", {"held": wrap(values)})["k"]
    signature = kernel.signature_for(ramp(3))
    assert kernel.reference(ramp(3))[1] == 2 and kernel.signature_for(ramp(3)) is signature
    values["scale"] = 5.0
    assert kernel.reference(ramp(3))[1] == 5


def test_the_environment_and_an_arrays_element_are_read_again(monkeypatch):
    names = {"os": os, "held": {"table": np.array([2.0])}}
    source = "@npu.jit\ndef k(x):\n    return x * int(os.getenv('SCALE', 1)) + held['table'][0]"
    kernel = run_cell(source, names)["k"]
    assert kernel.reference(ramp(3))[1] == 3
    monkeypatch.setenv("SCALE", "10")
    assert kernel.reference(ramp(3))[1] == 12
    names["held"]["table"][0] = 4
    assert kernel.reference(ramp(3))[1] == 14


@pytest.mark.parametrize(
    ("read", "message"),
    [
        ("random.random()", "something else each time"),
        ("next(numbers)", "iterator that it captures"),
    ],
)
def test_what_cannot_be_checked_again_is_refused(read, message):
    names = {"random": random, "numbers": iter(range(9))}
    with pytest.raises(npu.NpuError, match=message):
        run_cell(f"@npu.jit\ndef k(x):\n    return x * {read}", names)["k"].ir(ramp(3))


def test_a_slice_with_no_stop_warns_where_numpy_would_fill_it():
    m = ramp(2, 3)
    with pytest.warns(RuntimeWarning, match="writes one element along that axis") as caught:
        python_kernel("m", "m[:, 1:] = m[:, :1]").reference(m)
    assert m.tolist() == [[0, 0, 2], [3, 3, 5]] and caught[0].lineno == 2


@pytest.mark.parametrize("take", ["next(it)", "it.__next__()", "[n for n in it][0]"])
def test_a_run_time_loop_cannot_advance_an_iterator(take):
    body = f"it = iter([1.0, 2.0])\nfor i in npu.loop(2):\n    x[i] = {take}"
    with pytest.raises(npu.NpuError, match="cannot change an iterator"):
        python_kernel("x", body).ir(ramp(2))


@pytest.mark.parametrize(
    "copy",
    ["+x", "npu.clip(x)", "x ** 1", "npu.round(x)", "npu.concatenate([x])", "npu.repeat(x, 1, 0)"],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_a_function_that_changes_nothing_still_gives_a_copy(copy, dtype):
    x = ramp(3, dtype=dtype)
    assert python_kernel("x", f"y = {copy}\ny[0] = 9\nreturn y").reference(x)[0] == 9
    assert x[0] == 0


def test_whole_powers_are_exact():
    x, digits = ramp(1024) + 1, ramp(6)
    kernel = python_kernel("x, y, d", "return x**y, (10.0**d).astype(npu.i32)")
    same, tens = kernel(x, np.ones_like(x), digits)
    assert same.tolist() == x.tolist() and tens.tolist() == [10**n for n in range(6)]


def test_waves_are_right_or_nan():
    x = np.append(np.linspace(0, 2**20, 4000, dtype=np.float32), np.float32([1e7, 3e38]))
    results = python_kernel("x", "return npu.sin(x), npu.cos(x)")(x)
    for result, function in zip(results, (np.sin, np.cos), strict=True):
        np.testing.assert_allclose(result[:-2], function(x[:-2].astype(float)), rtol=0, atol=1e-6)
        assert np.isnan(result[-2:]).all()


def test_a_dynamic_size_that_does_not_broadcast_is_named():
    kernel = python_kernel("x, k: npu.Index", "y = x[k : k + 8]\nreturn y + y[-1:]")
    with pytest.raises(npu.NpuError, match=r"a dynamic size, here .*k.*even where it is 1"):
        kernel.reference(ramp(20), 2)


@pytest.mark.parametrize("name", ["mul", "cummax", "sinh", "selu", "argmin", "log2", "softmin"])
def test_no_suggestion_is_other_mathematics(name):
    for call in (f"npu.{name}(x)", f"x.{name}()"):
        with pytest.raises(npu.NpuError) as caught:
            python_kernel("x", f"return {call}").ir(ramp(3))
        assert "did you mean" not in caught.value.message and "use ." not in caught.value.message


def test_text_has_f_strings():
    source = 'kernel k(x: f32[?]):\n    assert x.shape[0] > 5, f"only {x.shape[0]} of {2.5:.2f}"\n'
    with pytest.raises(npu.NpuError, match=r"only 3 of 2\.50"):
        text_kernel(source + "    return x").reference(ramp(3))
    with pytest.raises(npu.NpuError, match="has no attribute '__class__'"):
        text_kernel('kernel k(x):\n    assert False, f"{inf.__class__}"').ir(ramp(3))


def test_a_nest_of_loops_has_one_limit():
    body = "for i in npu.loop(n):\n    for j in npu.loop(n):\n        x += 1"
    kernel = python_kernel("x, n: npu.Index", body)
    for run in (kernel, kernel.reference):
        for n in (2**24, 5000):
            with pytest.raises(npu.NpuError, match="with those around it, has"):
                run(ramp(3), n)


def test_a_loop_that_will_pass_a_limit_is_refused_in_its_first_iterations():
    seen = []
    source = "@npu.jit\ndef k(x):\n    for n in range(50_001):\n        x = x + 1; print(file=log)"
    log = types.SimpleNamespace(write=seen.append)
    with pytest.raises(npu.NpuError, match="more than 50000 tensor operations"):
        run_cell(source, {"log": log})["k"].ir(ramp(3))
    assert len(seen) < 20


@pytest.mark.parametrize(
    "line",
    ["x" + " + x" * 60_000, "(" * 125_000 + "x" + ")" * 125_000, "-" * 250_000 + "x"],
    ids=["sum", "brackets", "signs"],
)
def test_a_long_line_that_nests_too_deep_gives_a_short_message(line):
    with pytest.raises(npu.NpuError, match="nested more than 200 deep") as caught:
        text_kernel(f"kernel k(x):\n    return {line}\n")
    assert len(str(caught.value)) < 600


def test_operations_that_are_spelt_out_are_counted_before_any_is_built(monkeypatch):
    monkeypatch.setattr("npuc.compiler.limits.MAX_TENSORS", 20)
    body = ["y = x * 2", "y += x"] * 10 + ["y = y - 1", "return y"]
    with pytest.raises(npu.NpuError, match=r"(?s):23:.*spells out more than 20 tensor operations"):
        text_kernel("dim B\nkernel k(x: f32[B, ?]):\n" + "".join(f"    {n}\n" for n in body))
    with pytest.raises(npu.NpuError, match="spells out more than 20 tensor operations"):
        python_kernel("x", "\n".join(body)).ir(ramp(3))


@pytest.mark.parametrize("first", ["n: int", "n=0"])
def test_arithmetic_on_numbers_is_no_tensor_operation(monkeypatch, first):
    monkeypatch.setattr("npuc.compiler.limits.MAX_TENSORS", 20)
    body = ["m = x", "m = n"] + ["m = m + 1"] * 30 + ["return x + m"]
    kernel = text_kernel(f"kernel k(x, {first}):\n" + "".join(f"    {n}\n" for n in body))
    assert kernel.reference(ramp(3), 2).tolist() == (ramp(3) + 32).tolist()


@pytest.mark.parametrize(
    ("value", "expected"),
    [("x[4] >= -128", 1), ("x[4] < 0", 0), ("x[4] * 3 + 1", 13), ("x[4] - x[4]", 0)],
)
def test_arithmetic_on_an_element_has_a_tensors_methods(value, expected):
    kernel = python_kernel("x", f"return ({value}).astype(npu.f32)")
    for result in both(kernel, np.arange(6, dtype=np.int8)):
        assert (result.dtype, result.shape, result) == (np.float32, (), expected)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (npu.bf16, "npu.cumprod(x, axis=1) + 1"),
        (npu.f32, "npu.exp((x - x[0]).astype(npu.f32)).astype(npu.bf16)"),
    ],
)
def test_rough_functions_are_looked_for_past_scans_and_casts(dtype, value):
    x = np.random.default_rng(0).uniform(0.5, 1.5, (4, 16)).astype(dtype.numpy)
    expected, got = (each.astype(float) for each in both(python_kernel("x", f"return {value}"), x))
    np.testing.assert_allclose(got, expected, rtol=2**-7)
