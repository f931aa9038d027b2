"""Checks the functions' examples against NumPy, and the guide's kernels on the device."""

import math
import re
import runpy
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import npuc as npu
from npuc.compiler.language.namespace import FUNCTIONS

GUIDE = Path(__file__).parents[2] / "docs" / "guide"
PAGE = (GUIDE / "kernels.md").read_text(encoding="utf-8")
EXAMPLES = Path(__file__).with_name("function_examples.toml").read_text(encoding="utf-8")
TABLES = {title: list(rows.items()) for title, rows in tomllib.loads(EXAMPLES).items()}


def blocks(language: str) -> str:
    return "\n".join(
        re.findall(rf"^```{language}[^\n]*\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
    )


def table_kernels(title: str, folder: Path) -> tuple[npu.Kernel, npu.Kernel]:
    """A kernel that returns all the examples of a table, in Python and as text."""
    definition = f"table(x, y, ids):\n    return [{', '.join(row[0] for row in TABLES[title])}]\n"
    (folder / "table.py").write_text(f"import npuc as npu\n@npu.jit\ndef {definition}")
    (folder / "table.npu").write_text(f"kernel {definition.replace('npu.', '')}")
    return runpy.run_path(str(folder / "table.py"))["table"], npu.load(folder / "table.npu").table


@pytest.fixture
def inputs() -> dict[str, Any]:
    x, y = np.random.default_rng(0).standard_normal((2, 4, 6), np.float32)
    return {"x": x, "y": y, "ids": np.array([3, 0, -2], np.int32)}


@pytest.mark.parametrize("executor", ["reference", "__call__"])
@pytest.mark.parametrize("title", TABLES)
def test_examples_equal_their_numpy(
    title: str, executor: str, inputs: dict[str, Any], tmp_path: Path
) -> None:
    results = getattr(table_kernels(title, tmp_path)[0], executor)(**inputs)
    assert len(results) >= 4
    for (example, in_numpy), result in zip(TABLES[title], results, strict=True):
        expected = np.asarray(eval(in_numpy, {"np": np, "math": math, **inputs}))
        rtol = 1e-3 if expected.dtype == np.float16 else 1e-5
        np.testing.assert_allclose(result, expected, rtol, 1e-6, err_msg=example, strict=True)


@pytest.mark.parametrize("title", TABLES)
def test_text_and_python_give_one_ir(title: str, inputs: dict[str, Any], tmp_path: Path) -> None:
    python, text = table_kernels(title, tmp_path)
    assert python.ir(**inputs) == text.ir(**inputs)


def test_every_function_is_public_and_has_an_example() -> None:
    examples = blocks("python") + " ".join(row[0] for rows in TABLES.values() for row in rows)
    examples += "".join((GUIDE / f"{name}.md").read_text("utf-8") for name in ("speed", "porting"))
    assert [name for name in FUNCTIONS if f"npu.{name}(" not in examples] == []
    assert all(getattr(npu, name) is function for name, function in FUNCTIONS.items())


def test_the_python_blocks_hold_on_the_device_too(tmp_path: Path) -> None:
    path = tmp_path / "page.py"
    path.write_text(blocks("python").replace(".reference(", "("))
    assert runpy.run_path(str(path))["out"].tolist() == [2, 3]


def test_the_text_block_runs(tmp_path: Path) -> None:
    (tmp_path / "page.npu").write_text(blocks("npu"))
    x = np.full((2, 64), 3, npu.bf16)
    result = npu.load(tmp_path / "page.npu").project.reference(x, np.ones((5, 64), npu.bf16), 2)
    np.testing.assert_array_equal(result, np.full((2, 3), 32, npu.bf16), strict=True)
