"""Kernels from source text that a test puts together."""

import itertools
import linecache
import math
import textwrap
from typing import Any

import numpy as np

import npuc as npu
from npuc.compiler.source_file import SourceFile

_cells = itertools.count()


def run_cell(source: str, names: dict[str, Any] | None = None) -> dict[str, Any]:
    """Run Python as a notebook does: under a name that is no file, with its lines in linecache."""
    file, source = f"<cell {next(_cells)}>", textwrap.dedent(source).lstrip("\n")
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    names = {} if names is None else names
    for name, value in {"npu": npu, "np": np, "math": math, "B": npu.Dim("B")}.items():
        names.setdefault(name, value)
    exec(compile(source, file, "exec", dont_inherit=True), names)
    return names


def python_kernel(parameters: str, body: str) -> npu.Kernel:
    """The body's first line is line 2."""
    indented = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return npu.jit(run_cell(f"def kernel({parameters}):\n{indented}\n")["kernel"])


def text_kernel(text: str) -> npu.Kernel:
    return npu.Kernel(SourceFile.parse(textwrap.dedent(text), "test.npu").kernel(), {})


def ramp(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape).astype(dtype)
