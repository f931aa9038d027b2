"""Every code block of the README and the docs runs, unless it says why it cannot."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from code_blocks import blocks_of
from page_runner import ROOT, PageRunner

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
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


def test_the_reference_is_what_the_code_gives() -> None:
    pytest.importorskip("torch")
    pages = runpy.run_path(str(ROOT / "scripts" / "write_reference.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text]
    assert pages and not stale, "run `make reference`"


def test_the_manual_builds_without_a_warning(tmp_path: Path) -> None:
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    assert (tmp_path / "guide" / "kernels" / "index.html").exists()


def test_the_guide_needs_no_word_of_the_glossary_that_it_does_not_define() -> None:
    glossary = (ROOT / "docs" / "internals" / "glossary.md").read_text(encoding="utf-8")
    guide = " ".join(path.read_text(encoding="utf-8") for path in (ROOT / "docs/guide").iterdir())
    defined = {"kernel", "step", "tile", "configuration", "dispatch", "schedule"}
    plain_english = {"part", "round", "trip", "page", "template", "role"}
    words = set(re.findall(r"^\| ([a-z ]+) \|", glossary, re.MULTILINE)) | {"memtile", "shim"}
    assert len(words) > 30
    assert [w for w in words - defined - plain_english if re.search(rf"\b{w}s?\b", guide)] == []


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
