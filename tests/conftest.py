"""Fixtures for every test, and a cache that is fresh for each run and shared by its workers."""

import os
import tempfile

import pytest
from hypothesis import settings

from npuc.dialect.target import TARGETS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        return  # A pytest-xdist worker inherits the controller's environment.
    cache = tempfile.TemporaryDirectory(prefix="npuc-tests-")
    config.add_cleanup(cache.cleanup)
    os.environ["NPUC_CACHE_DIR"] = cache.name


@pytest.fixture(params=list(TARGETS))
def target(request: pytest.FixtureRequest) -> str:
    """The name of each target in turn."""
    return str(request.param)
