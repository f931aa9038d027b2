"""Every code block of the README and the docs runs, unless it says why it cannot."""

import re
from pathlib import Path

import pytest
from code_blocks import blocks_of
from page_runner import ROOT, PageRunner

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def run_page(page: Path, folder: Path) -> None:
    runner = PageRunner(folder)
    for block in blocks_of(page):
        try:
            runner.run(block)
        except Exception as error:
            error.add_note(f"in the block at {block}")
            raise


@each_page
def test_the_blocks_of_a_page_run(page: Path, tmp_path: Path) -> None:
    run_page(page, tmp_path)


@each_page
def test_the_links_of_a_page_lead_to_files(page: Path) -> None:
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [each for each in targets if not (page.parent / each).exists()] == []


@pytest.mark.parametrize(
    ("fence", "text", "message"),
    [
        ("python", "assert 1 == 2, 'wrong sum'", "wrong sum"),
        ("sh", "echo broken; false\ntrue", "broken"),
        ("text output", "3", "the output is"),
        ("python from=Makefile", "no such line", "no longer says"),
        ("diff file=dialect/target.py", "-no such line", "exactly once"),
        ("sh skip", "false", "needs a reason"),
        ("sh ignore", "false", "a mark other than"),
        ("", "false", "nothing runs"),
    ],
)
def test_a_bad_block_fails(fence: str, text: str, message: str, tmp_path: Path) -> None:
    page = tmp_path / "page.md"
    page.write_text(f"```python\nprint(2)\n```\n\n```{fence}\n{text}\n```\n")
    with pytest.raises(AssertionError, match=message):
        run_page(page, tmp_path)
