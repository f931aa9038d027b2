"""The fenced blocks of a Markdown page. docs/internals/contributing.md explains their marks."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

_FENCED = re.compile(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)
_MARKS = {"file", "from", "output", "skip", "needs"}


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    marks: dict[str, str]
    text: str

    def __str__(self) -> str:
        return f"{self.page.name}:{self.line}"


def blocks_of(page: Path) -> list[Block]:
    text, blocks = page.read_text(encoding="utf-8"), []
    for found in _FENCED.finditer(text):
        language, *words = shlex.split(found[2]) or [""]
        marks = {name: value for name, _, value in (word.partition("=") for word in words)}
        line = text.count("\n", 0, found.start()) + 1
        blocks.append(Block(page, line, language, marks, textwrap.dedent(found[3])))
        assert marks.keys() <= _MARKS, f"{blocks[-1]} has a mark other than {sorted(_MARKS)}"
    assert "```" not in re.sub(r"`` .*? ``", "", _FENCED.sub("", text)), f"{page}: an open fence"
    return blocks
