"""Kernels on torch's tensors, and as torch's operators."""

import subprocess
import sys

import pytest

import npuc as npu

torch = pytest.importorskip("torch")

from npuc.torch import custom_op, report  # noqa: E402

ROWS = npu.Dim("rows")


@npu.jit
def twice(x: npu.Tensor[[ROWS, npu.STATIC]], first: npu.Index, scale: float = 1.0):
    return npu.concatenate([x, x[first:]]) * scale, npu.argmax(x, axis=1)


@npu.jit
def accumulate(x, total):
    total += x


TWICE = custom_op("npuc_tests::twice", twice, returns=2)
ACCUMULATE = custom_op("npuc_tests::accumulate", accumulate, returns=0, mutates_args=["total"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int64])
def test_tensors_of_any_strides_go_in_and_are_written(dtype):
    x, whole = torch.arange(12).to(dtype).reshape(4, 3).T, torch.ones(3, 8, dtype=dtype)
    accumulate(x, whole[:, ::2])
    assert torch.equal(whole[:, ::2], x + 1) and bool((whole[:, 1::2] == 1).all())


def test_an_op_runs_its_kernel_on_the_device():
    x = torch.randn(5, 8, dtype=torch.bfloat16)
    with npu.profile() as counts:
        rows, best = torch.ops.npuc_tests.twice(x, 3, 2.0)
    torch.testing.assert_close(rows, torch.cat([x, x[3:]]) * 2, rtol=0, atol=0)
    assert best.tolist() == x.argmax(1).tolist() and counts.dispatches == 1


def test_torch_accepts_the_schema_and_the_fake_implementation(interpreted):
    torch.library.opcheck(TWICE, (torch.randn(5, 8), 3))
    torch.library.opcheck(ACCUMULATE, (torch.randn(5, 8), torch.zeros(5, 8)))


def test_an_op_traces_once_for_all_dynamic_sizes(interpreted):
    graphs = []

    def counting(module, inputs):
        graphs.append(module)
        return module

    run = torch.compile(
        lambda x: TWICE(x, 1)[0] + 1, backend=counting, dynamic=True, fullgraph=True
    )
    assert [len(run(torch.randn(rows, 8))) for rows in (5, 9)] == [9, 17]
    assert len(graphs) == 1


def test_the_backend_fuses_an_op_with_its_neighbours(interpreted):
    x = torch.randn(5, 8)
    with report() as split:
        result = torch.compile(lambda x: TWICE(x.exp(), 1)[0] + 1, backend="npuc")(x)
    torch.testing.assert_close(result, torch.cat([x, x[1:]]).exp() + 1)
    assert split.kernels == [("aten.exp.default", "npuc_tests.twice.default", "aten.add.Tensor")]


def test_a_wrong_declaration_is_refused_before_anything_is_written():
    total = torch.zeros(4)
    with pytest.raises(npu.NpuError, match="mutates_args"):
        custom_op("npuc_tests::undeclared", accumulate, returns=0)(torch.ones(4), total)
    with pytest.raises(npu.NpuError, match="returns=2"):
        custom_op("npuc_tests::miscounted", twice)(torch.ones(4, 4), 0)
    assert not total.any()


@pytest.mark.parametrize("first", ["torch", "npuc.api"])
def test_torch_and_the_mlir_wheel_share_a_process_in_either_order(first):
    program = (
        f"import sys, {first}\n"
        f"assert ('torch' in sys.modules) == {first == 'torch'}\n"
        "import torch, npuc\n"
        "print(npuc.jit(lambda x: x + x).reference(torch.ones(2) @ torch.eye(2)).tolist())"
    )
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (0, "[2.0, 2.0]\n"), ran.stderr
