"""Fixtures for every test, and a cache that is fresh for each run and shared by its workers."""

import importlib.util
import os
import tempfile
from collections.abc import Iterator

import pytest
from hypothesis import settings

from npuc.dialect.target import TARGETS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "xrt runs the tests of tests/devices/test_any_device.py on a real NPU"
    parser.addoption("--device", choices=("sim", "xrt"), default="sim", help=text)


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        return  # A pytest-xdist worker inherits the controller's environment.
    cache = tempfile.TemporaryDirectory(prefix="npuc-tests-")
    config.add_cleanup(cache.cleanup)
    os.environ["NPUC_CACHE_DIR"] = cache.name


@pytest.fixture(autouse=True, scope="session")
def _simulator_by_default() -> Iterator[None]:
    """Most tests read the simulator's counts, so an NPU must not become their default device."""
    with pytest.MonkeyPatch.context() as patch:
        if importlib.util.find_spec("pyxrt"):
            from npuc.runtime.devices import choice

            patch.setattr(choice, "_local", choice.LocalDevices(lambda: (None, None, ["disabled"])))
        yield


@pytest.fixture(params=list(TARGETS))
def target(request: pytest.FixtureRequest) -> str:
    """The name of each target in turn."""
    return str(request.param)
