"""A hook for MkDocs, which takes no fence that has the tests' marks after its language."""

import re
from typing import Any


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"(?m)^(```\w+) .*$", r"\1", markdown)
