"""The XRT device, against a double of pyxrt. None of this has run on XRT itself."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from devices.pyxrt_double import Bo, Hardware, State, Sync

import npuc as npu
from npuc.dialect.target import NPU1, NPU2, TARGETS, Target
from npuc.runtime.device import Configuration
from npuc.runtime.devices import choice
from npuc.runtime.devices.choice import LocalDevices, use_device
from npuc.runtime.devices.xrt import XrtDevice, open_npu

Double = Callable[..., tuple[Hardware, XrtDevice]]
PlugIn = Callable[[Target], Hardware]
TO_DEVICE, FROM_DEVICE = Sync
N = npu.Dim("N")
X = np.arange(300, dtype=np.int32)
STREAM = bytes(16)


@npu.jit
def add(x: npu.Tensor[[N], npu.i32], y: npu.Tensor[[N], npu.i32]):
    return x + y


def idle(hardware: Hardware) -> list[Configuration]:
    """Forty configurations, on hardware that runs nothing: for tests of the contexts alone."""
    hardware.simulator.run = lambda *_: None
    return [Configuration(hardware.target, f"design {n}", ()) for n in range(40)]


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (State.ERT_CMD_STATE_TIMEOUT, "ended in ERT_CMD_STATE_TIMEOUT"),
        (State.ERT_CMD_STATE_ABORT, "ended in ERT_CMD_STATE_ABORT"),
        (RuntimeError("EXEC_CMD IOCTL failed"), "could not run the dispatch: EXEC_CMD"),
    ],
)
def test_a_failed_run_gives_no_result_and_the_next_call_works(
    double: Double, failure: State | RuntimeError, message: str
) -> None:
    hardware, device = double()
    with use_device(device):
        add(X, X)
        hardware.failures.append(failure)
        with pytest.raises(npu.NpuError, match=message):
            add(X, X)
        np.testing.assert_array_equal(add(X, -3 * X), -2 * X)
    assert hardware.contexts_made == 2


def test_forty_kernels_run_in_six_contexts(double: Double) -> None:
    operations = [
        *(lambda x, y: x + y, lambda x, y: x - y, lambda x, y: x & y, lambda x, y: x | y),
        *(lambda x, y: -x + y, lambda x, y: ~x + y, lambda x, y: -x & y, lambda x, y: -x | y),
    ]

    def kernel_of(operation: Callable, constant: int) -> npu.Kernel:
        @npu.jit
        def kernel(x):
            return operation(x, constant)

        return kernel

    hardware, device = double(NPU1)
    with use_device(device):
        for n in range(40):
            operation = operations[n // 5]
            np.testing.assert_array_equal(kernel_of(operation, n + 1)(X), operation(X, n + 1))
    assert hardware.contexts_made > NPU1.hardware_contexts


@pytest.mark.parametrize("foreign", [0, 4])
def test_contexts_are_reused_and_evicted(double: Double, target: str, foreign: int) -> None:
    hardware, device = double(TARGETS[target])
    hardware.foreign_contexts = foreign
    configurations = idle(hardware)
    for configuration in configurations:
        device.run(configuration, STREAM, [])
    for configuration in configurations[-2:] * 3:
        device.run(configuration, STREAM, [])
    assert hardware.contexts_made == 40
    device.close()
    assert not hardware.contexts


def test_the_context_unused_for_longest_goes_first(double: Double) -> None:
    hardware, device = double(NPU2)
    favourite, *others = idle(hardware)
    for configuration in others:
        device.run(favourite, STREAM, [])
        device.run(configuration, STREAM, [])
    assert hardware.contexts_made == 40


def test_large_streams_make_room_in_the_drivers_heap(double: Double) -> None:
    hardware, device = double(NPU2)
    for configuration in idle(hardware)[:3]:
        device.run(configuration, bytes(21 * 2**20), [])
    assert len(hardware.contexts) == 2


def test_an_npu_with_no_free_context_says_so(double: Double) -> None:
    hardware, device = double(NPU2)
    hardware.foreign_contexts = 16
    with pytest.raises(npu.NpuError, match=r"CREATE_HWCTX.*16 contexts for all programs"):
        device.run(idle(hardware)[0], STREAM, [])


def test_what_would_crash_xrt_is_refused(double: Double) -> None:
    hardware, device = double(NPU2)
    configuration, buffer = idle(hardware)[0], device.allocate(64)
    hardware.memory_limit = hardware.locked_bytes + 1024
    for action, message in (
        (lambda: device.run(configuration, STREAM, [buffer] * 6), "6 buffers"),
        (lambda: device.run(configuration, bytes(2**26 + 4), []), "67108868 bytes"),
        (lambda: device.run(configuration, STREAM, [hardware.simulator.allocate(4)]), "another"),
        (lambda: device.run(replace(configuration, target=NPU1), STREAM, []), "is an npu2"),
        (lambda: device.allocate(2048), "cannot allocate 2048 bytes.*ulimit -l"),
        (lambda: buffer.read(60, 8), "outside a buffer of 64"),
    ):
        with pytest.raises(npu.NpuError, match=message):
            action()


def test_resident_tensors_and_repeated_streams_are_not_synced_again(double: Double) -> None:
    hardware, device = double()
    large = np.arange(2**16, dtype=np.int32)
    with use_device(device):
        resident = npu.to_device(large)
        add(resident, resident)
        hardware.synced_bytes = dict.fromkeys(Sync, 0)
        np.testing.assert_array_equal(add(resident, resident), 2 * large)
    assert hardware.synced_bytes == {TO_DEVICE: 0, FROM_DEVICE: large.nbytes}


def test_only_the_changed_words_of_a_stream_are_flushed(double: Double) -> None:
    @npu.jit
    def rows_from(x, start: npu.Index, out):
        out[:] = x[start : start + 8] + 1

    hardware, device = double()
    x = np.arange(64 * 32, dtype=np.int32).reshape(64, 32)
    with use_device(device):
        there, out = npu.to_device(x), npu.to_device(x[:8])
        rows_from(there, 3, out)
        hardware.synced_bytes[TO_DEVICE] = 0
        rows_from(there, 40, out)
        assert (
            0 < hardware.synced_bytes[TO_DEVICE] < sum(each.size() for each in hardware.streams) / 2
        )
        np.testing.assert_array_equal(out.numpy(), x[40:48] + 1)


def test_a_signal_does_not_fail_a_call(double: Double) -> None:
    hardware, device = double()
    hardware.signals = 3
    with use_device(device):
        np.testing.assert_array_equal(add(X, X), 2 * X)
    assert (hardware.signals, hardware.contexts_made) == (0, 1)


def test_locked_memory_is_in_proportion_to_what_is_stored(double: Double) -> None:
    torch = pytest.importorskip("torch")
    hardware, device = double(NPU2)
    hardware.simulator.run = lambda *_: None
    layers = [torch.nn.Linear(2048, 2048, False, "meta", torch.bfloat16) for _ in range(72)]
    model = torch.nn.Sequential(*layers).to_empty(device="cpu")
    stored = sum(weight.nbytes for weight in model.parameters())
    with use_device(device), torch.no_grad():
        torch.compile(model, backend="npuc")(torch.zeros(1, 2048, dtype=torch.bfloat16))
    assert 600e6 < stored < hardware.locked_bytes <= 1.25 * stored + 128 * 2**20


@pytest.mark.parametrize(
    ("cause", "mend"),
    [("name", r"'NPU Next'.*name it"), ("limit", "memlock unlimited"), ("tools", "Peano was not")],
)
def test_an_unusable_npu_warns_once(
    plug_in: PlugIn,
    machine: Callable,
    tmp_path: Path,
    monkeypatch: pytest.MonkeyPatch,
    cause: str,
    mend: str,
) -> None:
    hardware = plug_in(NPU1)
    machine()
    if cause == "name":
        hardware.name = "NPU Next"
    elif cause == "limit":
        hardware.memory_limit = 8 * 2**20
        monkeypatch.setattr("npuc.runtime.installed.npu.locked_memory_limit", lambda: 8 * 2**20)
    else:
        (tmp_path / "peano" / "bin" / "opt").unlink()
    with pytest.warns(choice.SimulatorWarning, match=f"(?s)run on the simulator.*{mend}") as given:
        for _ in range(2):
            np.testing.assert_array_equal(npu.jit(add)(X, X), 2 * X)
    assert (len(given), hardware.contexts_made) == (1, 0)


def test_an_unknown_npu_is_used_once_its_target_is_named(
    plug_in: PlugIn, machine: Callable
) -> None:
    hardware = plug_in(NPU1)
    hardware.name = "NPU Next"
    machine()
    with npu.options(target="npu1"):
        np.testing.assert_array_equal(npu.jit(add)(X, X), 2 * X)
    assert hardware.contexts_made == 1


def test_a_write_keeps_what_the_device_put_in_the_same_cache_line(double: Double) -> None:
    hardware, device = double()
    buffer, ones = device.allocate(192), np.ones(192, np.uint8)
    buffer.write(0, 0 * ones)
    hardware.simulator.run = lambda _, __, buffers: buffers[0].write(0, ones)
    device.run(Configuration(NPU1, "", ()), STREAM, [buffer])
    buffer.write(60, 2 * ones[:70])
    np.testing.assert_array_equal(buffer.read(0, 192), [1] * 60 + [2] * 70 + [1] * 62)


@pytest.mark.parametrize("missed", Sync)
def test_the_double_notices_a_missed_sync(
    double: Double, monkeypatch: pytest.MonkeyPatch, missed: Sync
) -> None:
    _, device = double()
    sync = Bo.sync
    with use_device(device):
        add(X, X)
        monkeypatch.setattr(Bo, "sync", lambda bo, way, *at: way is missed or sync(bo, way, *at))
        assert not np.array_equal(add(X, 2 * X), 3 * X)


def test_long_work_is_cut_for_the_watchdog(double: Double, monkeypatch: pytest.MonkeyPatch) -> None:
    @npu.jit
    def chain(x):
        return (x @ x) @ x

    _, device = double()
    x = np.eye(32, k=1, dtype=npu.bf16.numpy)
    assert 0 < device.dispatch_seconds < 2
    monkeypatch.setattr(XrtDevice, "dispatch_seconds", 1e-9)
    with use_device(device), npu.profile() as counts:
        np.testing.assert_array_equal(chain(x).astype(float), np.eye(32, k=3))
    assert counts.dispatches > 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, NPU1) for name in ("RyzenAI-npu1", "NPU Phoenix")),
        *((name, NPU2) for name in ("RyzenAI-npu4", "NPU Krackan")),
        *((name, NPU2) for name in ("NPU Gorgon Point 2", "NPU Gorgon Halo")),
    ],
)
def test_the_target_follows_from_the_devices_name(
    plug_in: PlugIn, name: str, expected: Target
) -> None:
    plug_in(NPU1).name = name
    assert open_npu().target is expected


def test_an_npu_and_its_tools_are_the_default(plug_in: PlugIn, machine: Callable) -> None:
    hardware = plug_in(NPU1)
    machine()
    np.testing.assert_array_equal(npu.jit(add)(X, X), 2 * X)
    assert hardware.contexts_made == 1
    with npu.options(target="npu2"), pytest.raises(npu.NpuError, match="is an npu1 and cannot run"):
        add(X, X)


@pytest.mark.filterwarnings("ignore::npuc.runtime.devices.choice.SimulatorWarning")
def test_asking_for_xrt_names_what_is_missing(
    plug_in: PlugIn, machine: Callable, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    def refused(message: str, default_target: Target) -> None:
        monkeypatch.setattr(choice, "_local", found := LocalDevices())
        with npu.options(device="xrt"), pytest.raises(npu.NpuError, match=message):
            add(X, X)
        device, target = found.resolve(None, None)
        assert (device.name, target) == ("sim", default_target)

    machine()
    monkeypatch.setattr("npuc.runtime.installed.npu.DEVICE_NODES", tmp_path / "accel")
    monkeypatch.setitem(sys.modules, "pyxrt", None)
    refused("pyxrt cannot be imported", NPU2)
    hardware = plug_in(NPU1)
    hardware.present = False
    refused(
        "XRT cannot open an NPU" + (".*\n.*no amdxdna driver" * (sys.platform == "linux")), NPU2
    )
    hardware.present, hardware.name = True, "xilinx_u250"
    refused("'xilinx_u250', is neither", NPU2)
    hardware.name = "NPU Phoenix"
    (tmp_path / "peano" / "bin" / "opt").unlink()
    refused("Peano was not found", NPU1)


@npu.jit
def two_steps(x):
    return npu.exp(x @ x).T @ npu.sin(x @ x)


def test_a_configuration_that_proves_too_large_is_split(plug_in: PlugIn, machine: Callable) -> None:
    x = np.eye(16, dtype=npu.bf16.numpy)
    whole = two_steps.compile(x, device="sim", target="npu1")
    assert len(whole.configurations) == 1
    plug_in(NPU1)
    machine(program=9000, per_function=6000, counted=r'sym_name = "shared\.(exp|sine)')
    split = two_steps.compile(x, device="xrt", check=True)
    assert len(split.configurations) > 1
    np.testing.assert_array_equal(split(x), whole(x))


def test_a_stack_that_proves_too_small_is_rebuilt(plug_in: PlugIn, machine: Callable) -> None:
    plug_in(NPU1)
    machine(frame=800)
    built = npu.jit(add).compile(X, X)
    assert built.configurations[0].stack_bytes >= 1600
    np.testing.assert_array_equal(built(X, X), 2 * X)


def test_a_single_step_that_is_too_large_is_an_error(plug_in: PlugIn, machine: Callable) -> None:
    plug_in(NPU1)
    machine(program=20000)
    with pytest.raises(npu.NpuError, match=r"takes 20000 bytes.*binary\.add_i32"):
        npu.jit(add)(X, X)
