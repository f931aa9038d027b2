"""`npu.Mesh`, in this process and under mpiexec on this host."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import mesh_job
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensors import normal

import npuc as npu

MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}")
needs_mpi = pytest.mark.skipif(MPIEXEC is None, reason="there is no mpiexec")
AXES = st.sampled_from([None, 0, 1, -1])


@settings(max_examples=50)
@given(st.integers(1, 4), st.integers(1, 4), AXES, AXES, st.integers(1, 5))
def test_join_undoes_shard_but_for_zeros_at_the_end(rows, columns, down, across, multiple):
    mesh, array = npu.Mesh(rows, columns), np.arange(1, 106).reshape(5, 7, 3)
    sharded = mesh.shard(array, down, across, multiples={1: multiple})
    (shape,) = {part.shape for part in sharded.parts.values()}
    joined = mesh.join(sharded, down, across)
    assert shape[1] % multiple == 0 and joined.sum() == array.sum()
    np.testing.assert_array_equal(joined[:5, :7, :3], array)


def test_sums_go_along_the_axis_asked_for_and_are_made_in_f32():
    mesh = npu.Mesh(2, 3)
    parts = mesh.shard(np.array([[256, 1, 1], [0, 2, 4]], npu.bf16), rows=0, columns=1)
    totals = {over: mesh.join(mesh.sum(parts, over), 0, 1) for over in ("rows", "columns", "both")}
    assert totals["rows"].tolist() == [[256, 3, 5]] * 2
    assert totals["columns"].tolist() == [[258] * 3, [6] * 3]
    assert totals["both"].tolist() == [[264] * 3] * 2 and totals["both"].dtype == npu.bf16.numpy


def test_each_device_runs_a_kernel_on_its_own_array():
    mesh, x, w = npu.Mesh(1, 2), normal((3, 70), npu.bf16), normal((70, 9), npu.bf16)
    resident = mesh.run(npu.to_device, mesh.shard(w, columns=0))
    with npu.profile() as profile:
        partial = mesh.run(npu.kernels.matmul, mesh.shard(x, columns=1), resident, npu.f32)
    assert (profile.dispatches, profile.configurations) == (2, 2)
    expected = x.astype(np.float64) @ w.astype(np.float64)
    np.testing.assert_allclose(mesh.join(mesh.sum(partial)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mesh: npu.Mesh(0, 2), "positive number of rows"),
        (lambda mesh: npu.Mesh(1.5, 2), "positive number of rows"),
        (lambda mesh: mesh.shard(np.ones(4), rows=1), "axis 1 is out of range"),
        (lambda mesh: mesh.shard([1, 2], rows=0), "tensors, not list"),
        (lambda mesh: mesh.sum(np.ones(4)), "not spread over this Mesh"),
        (lambda mesh: mesh.join(npu.Mesh(1, 2).replicate(np.ones(4))), "not spread over"),
        (lambda mesh: mesh.sum(mesh.replicate(np.ones(4)), "all"), "not 'all'"),
        (lambda mesh: mesh.sum(mesh.run(np.ones, mesh.positions)), "differ in shape"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(npu.NpuError, match=message):
        call(npu.Mesh(1, 2))


def mpiexec(ranks, *arguments):
    command = [MPIEXEC, "-n", ranks, sys.executable, mesh_job.__file__, *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=240)


@needs_mpi
@pytest.mark.parametrize("shape", [(1, 2), (2, 2)])
def test_ranks_give_what_one_process_gives(shape, tmp_path):
    logits, tokens = mesh_job.results(npu.Mesh(*shape))
    job = mpiexec(shape[0] * shape[1], *shape, tmp_path)
    assert job.returncode == 0, job.stderr
    for rank in range(shape[0] * shape[1]):
        saved = np.load(tmp_path / f"{rank}.npz")
        assert saved["logits"].tobytes() == logits.tobytes()
        assert saved["tokens"].tolist() == tokens.tolist()


@needs_mpi
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2, 2, "unused"), "a 2x2 mesh needs 4 MPI ranks, one for each device, but this job has 2"),
        ((1, 2, "raise"), "rank 1 failed, so the job ends"),
        ((1, 2, "raise early"), "rank 1 failed, so the job ends"),
        ((1, 2, "exit"), "rank 1 ended while the mesh still needed it"),
    ],
)
def test_a_failed_rank_ends_the_job(arguments, message):
    job = mpiexec(2, *arguments)
    assert job.returncode != 0 and message in job.stderr
