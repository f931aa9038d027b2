"""What a call may pass, what it gets back, and when a kernel is specialised again."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
import pytest
from written_kernels import python_kernel, ramp

import npuc as npu
from npuc.runtime.arguments.signature_json import from_json, to_json
from npuc.runtime.options import Options, current_options

B = npu.Dim("B")


@dataclass(frozen=True)
class Config:
    heads: int
    scale: float | None = None
    dtype: npu.DType = npu.f32

    @property
    def factor(self) -> float:
        return self.scale or self.heads**-0.5


@dataclass(slots=True)
class Layer:
    weight: Annotated[Any, npu.Tensor[[B, 2]]]
    shift: npu.Index

    def apply(self, x: Any) -> Any:
        return x * self.weight + self.shift


class Output(NamedTuple):
    hidden: Any
    extras: dict[str, Any]


@npu.jit
def model(x: npu.Tensor[[B, 2], npu.f32], layers, config=Config(4), *, bias=None):
    for layer in layers:
        x = layer.apply(x)
    if bias is not None:
        x = x + bias["last"]
    return Output((x * config.factor).astype(config.dtype), {"rows": x.shape[0], "none": None})


def signature_of(kernel: npu.Kernel, *args: Any, **kwargs: Any) -> Any:
    return kernel._specialise(args, kwargs)[0].signature


def test_structures_go_in_and_come_out() -> None:
    x = ramp(3, 2)
    result = model.reference(x, [Layer(x, 1)] * 2, Config(1, 2.0, np.float16), bias={"last": x})
    expected = ((x * x + 1) * x + 1 + x) * 2
    np.testing.assert_array_equal(result.hidden, expected.astype(np.float16), strict=True)
    assert result.extras == {"rows": 3, "none": None}


def test_only_compile_time_values_specialise() -> None:
    def specialised(rows: int, shift: int, config: Config) -> Any:
        return signature_of(model, ramp(rows, 2), [Layer(ramp(rows, 2), shift)], config)

    first = specialised(3, 0, Config(4, 1.0))
    others = [specialised(3, 0, Config(4, scale)) for scale in (1, True, 0.0, -0.0, np.nan)]
    assert len({id(each) for each in [first, *others]}) == 6
    assert specialised(7, 5, Config(np.int64(4), np.float32(1), np.float32)) is first
    assert specialised(1, 1, Config(4, float("nan"))) is others[-1]


def test_any_strides_and_byte_order_are_read_and_written() -> None:
    x, memory = ramp(4, 6, dtype=">f4")[::-1, ::2], np.zeros((3, 8), np.int64)
    python_kernel("x, out", "out[...] = x").reference(x, memory.T[::2])
    np.testing.assert_array_equal(memory.T[::2], x)
    assert not memory.T[1::2].any()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((ramp(3, 3), []), "argument x: expected f32[B, 2], but got f32[3, 3]"),
        ((ramp(6), []), "argument x: expected f32[B, 2], but got f32[6]"),
        ((np.ones((3, 2)), []), "but got float64[3, 2]; convert it with .astype"),
        (([[1.0, 2.0]], []), "make it a NumPy array"),
        (
            (ramp(3, 2), [Layer(ramp(4, 2), 0)]),
            "layers[0].weight: expected f32[B, 2] with B = 3, as in x",
        ),
        (
            (ramp(3, 2), [Layer(ramp(3, 2), 0.5)]),
            "layers[0].shift: expected an integer, but got 0.5",
        ),
        ((ramp(3, 2), [Layer(ramp(3, 2), 2**40)]), "fits in i32"),
        ((ramp(1, 2), [Layer(np.array([[1, 2**31]]), 0)]), "holds 2147483648, which does not fit"),
        ((ramp(3, 2), [], Config(ramp(1, dtype=np.uint16))), "config.heads: expected a tensor of"),
        ((ramp(3, 2),), "missing a required argument: 'layers'"),
    ],
)
def test_a_bad_argument_is_named(args: tuple[Any, ...], message: str) -> None:
    model.reference(ramp(3, 2), [])
    with pytest.raises(npu.NpuError, match=re.escape(message)) as caught:
        model.reference(*args)
    assert "def model(" in str(caught.value)


def test_a_written_argument_must_be_writable() -> None:
    fill = python_kernel("out", "out[...] = 1")
    with pytest.raises(npu.NpuError, match="writes into argument out, but that array is read-only"):
        fill.reference(np.broadcast_to(ramp(2), (2, 2)))
    with pytest.raises(npu.NpuError, match="whose elements overlap"):
        fill.reference(np.lib.stride_tricks.as_strided(ramp(2), (2, 2), (0, 4)))


@pytest.mark.parametrize(
    ("body", "races"),
    [
        ("out[:] = x[:, :] * 2", False),
        ("for i in npu.loop(0, 4, 2):\n    out[i : i + 2] = x[i : i + 2] * 2", False),
        ("for i in npu.loop(3):\n    out[i : i + 2] = x[i : i + 2] * 2", True),
        ("for i in npu.loop(3):\n    out[i + 1] = x[i]", True),
        ("out[0] = 1\nreturn x + 1", True),
    ],
)
def test_one_array_may_be_read_and_written_unless_that_races(body: str, races: bool) -> None:
    kernel, x, wide = python_kernel("x, out", body), ramp(4, 2), ramp(5, 4)
    kernel.reference(wide[:4, :2], wide[:4, 2:])
    for args in [(wide[:4, :2], wide[1:, :2]), *[(x, x)] * races]:
        with pytest.raises(npu.NpuError, match="argument out, which overlaps argument x"):
            kernel.reference(*args)
    if not races:
        kernel.reference(x, x)
        np.testing.assert_array_equal(x, ramp(4, 2) * 2)


def test_a_signature_binds_the_same_after_json() -> None:
    x = ramp(3, 2)
    stored = json.loads(json.dumps(to_json(signature_of(model, x, [Layer(x, 1)], Config(9)))))
    signature = from_json(stored)
    call = signature.bind([ramp(5, 2), [Layer(ramp(5, 2), 7)], Config(9)])
    assert (call.sizes, call.arguments[2]) == ({"B": 5}, 7)
    assert call.finish(["first", "second"]) == ("first", {"rows": "second", "none": None})
    with pytest.raises(npu.NpuError, match=r"config\.heads: expected 9, for which this was compi"):
        signature.bind([x, [Layer(x, 1)], Config(8)])
    with pytest.raises(
        npu.NpuError, match="layers: expected a list of 1 items, but got a list of 0"
    ):
        signature.bind([x, [], Config(9)])
    with pytest.raises(npu.NpuError, match="version 0"):
        from_json(stored | {"version": 0})


def test_a_kernel_compiles_once_for_each_target_and_an_executable_checks_its_arguments() -> None:
    kernel = python_kernel("x: npu.Tensor[[B]], by: float", "return x * by + 0.375")
    with npu.profile() as counted:
        for size in (3, 40, 3):
            np.testing.assert_array_equal(kernel(ramp(size), 2.0), ramp(size) * 2 + 0.375)
        executable = kernel.compile(ramp(1), by=2.0, target="npu1")
    assert counted.compilations == 2
    assert executable(ramp(2), 2.0).tolist() == [0.375, 2.375]
    with pytest.raises(npu.NpuError, match=r"argument by: expected 2\.0, .* but got 3\.0"):
        executable(ramp(2), 3.0)


def test_a_device_tensor_follows_the_same_rule_of_overlap() -> None:
    x = npu.to_device(ramp(2, 2))
    python_kernel("x, out", "out[...] = x.T").reference(x, x)
    np.testing.assert_array_equal(x.numpy(), ramp(2, 2).T)
    with pytest.raises(npu.NpuError, match="argument out, which overlaps argument x"):
        python_kernel("x, out", "out[0] = 1\nreturn x + 1").reference(x, x)


def test_options_nest_and_are_checked() -> None:
    with npu.options(target="npu1", check=True), npu.options(check=False):
        assert current_options(precision="fast") == Options("npu1", None, False, "fast")
    assert current_options() == Options()
    with pytest.raises(npu.NpuError, match="target is 'npu1' or 'npu2', not 'npu3'"):
        npu.jit(target="npu3")
    with pytest.raises(npu.NpuError, match="unknown option 'chek'"):
        model.compile(ramp(3, 2), [], chek=True)


def test_torch_tensors_give_torch_results() -> None:
    torch = pytest.importorskip("torch")
    x, ids = (
        torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True),
        torch.zeros(2, dtype=torch.int64),
    )
    result = python_kernel("x, ids, to", "ids += 4\nreturn x.T * 2, x.astype(to)").reference(
        x, ids, torch.float16
    )
    assert torch.equal(result[0], torch.full((3, 2), 2, dtype=torch.bfloat16))
    assert (result[1].dtype, ids.tolist()) == (torch.float16, [4, 4])
