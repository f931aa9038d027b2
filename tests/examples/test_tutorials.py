"""Each tutorial compares its results with a reference, and raises if they differ."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TUTORIALS = sorted((ROOT / "examples" / "tutorials").glob("*.py"))


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_a_tutorial_runs(path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


def test_the_page_lists_every_tutorial() -> None:
    page = (ROOT / "docs" / "guide" / "index.md").read_text(encoding="utf-8")
    assert len(TUTORIALS) >= 7
    assert [path.name for path in TUTORIALS if path.name not in page] == []
