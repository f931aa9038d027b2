"""The devices that these tests run on: the simulator and the pyxrt double, or a real NPU."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from devices import stand_in_tools
from devices.pyxrt_double import Hardware
from devices.stand_in_tools import MARK

from npuc.dialect.target import NPU1, Target
from npuc.runtime.device import Device
from npuc.runtime.devices import SimDevice
from npuc.runtime.devices.choice import LocalDevices, use_device
from npuc.runtime.devices.xrt import XrtDevice, open_npu
from npuc.runtime.options import options


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "device" in metafunc.fixturenames:
        kinds = ["xrt"] if metafunc.config.getoption("--device") == "xrt" else ["sim", "double"]
        metafunc.parametrize("device", kinds, indirect=True)


@pytest.fixture
def plug_in(monkeypatch: pytest.MonkeyPatch) -> Iterator[Callable[[Target], Hardware]]:
    """Makes `import pyxrt` give the double of an NPU. No rule of it may be broken by the end."""
    plugged: list[Hardware] = []

    def plug(target: Target) -> Hardware:
        plugged.append(Hardware(target))
        monkeypatch.setitem(sys.modules, "pyxrt", plugged[-1].module())
        return plugged[-1]

    yield plug
    assert [violation for hardware in plugged for violation in hardware.violations] == []


@pytest.fixture
def double(
    plug_in: Callable[[Target], Hardware],
) -> Iterator[Callable[..., tuple[Hardware, XrtDevice]]]:
    """Gives the XRT device on the double. Its xclbins are stand-ins that hold the design."""
    devices: list[XrtDevice] = []

    def make(target: Target = NPU1) -> tuple[Hardware, XrtDevice]:
        hardware = plug_in(target)
        devices.append(XrtDevice(open_npu(), lambda loaded: MARK + loaded.text.encode()))
        return hardware, devices[-1]

    yield make
    for device in devices:
        device.close()


@pytest.fixture
def device(request: pytest.FixtureRequest) -> Iterator[Device]:
    """A fresh device, which the test's calls use."""
    if request.param == "xrt":
        made, target = LocalDevices().resolve("xrt", None)
    elif request.param == "double":
        made, target = request.getfixturevalue("double")(NPU1)[1], NPU1
    else:
        made, target = SimDevice(), NPU1
    with use_device(made), options(target=target.name):
        yield made
    if isinstance(made, XrtDevice):
        made.close()


@pytest.fixture
def machine(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Callable[..., None]:
    """Starts npuc afresh on a machine with stand-ins for the tools."""

    def start(**settings: object) -> None:
        for name, value in stand_in_tools.install(tmp_path, **settings).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("NPUC_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setattr("npuc.runtime.devices.choice._local", LocalDevices())

    return start
