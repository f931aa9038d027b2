"""These tests need the extra `torch`, and each starts with nothing compiled by it."""

from collections.abc import Iterator

import pytest

import npuc as npu


@pytest.fixture(autouse=True)
def _fresh_torch() -> Iterator[None]:
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def interpreted(monkeypatch: pytest.MonkeyPatch) -> None:
    """Kernels run on the interpreter, which is quicker where only their meaning is in question."""
    monkeypatch.setattr(npu.Kernel, "__call__", npu.Kernel.reference)
    monkeypatch.setattr(npu.Kernel, "compile", npu.Kernel.ir)
