"""Writes the pages of docs/reference/ that follow from the code: `make reference`."""

import argparse
import dataclasses
import functools
import inspect
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import npuc as npu
import npuc.torch
from npuc import cli
from npuc.compiler import opt
from npuc.compiler.language.namespace import FUNCTIONS
from npuc.dialect import isa, target
from npuc.dialect.blocks import TILE
from npuc.dialect.formats import FORMATS
from npuc.dialect.machines import DEFAULT_MACHINES, MACHINES
from npuc.dialect.ops.base import NpuOp

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = ROOT / "tests" / "language" / "function_examples.toml"
NOTICE = "<!-- Written by `make reference`. Change the code, and not this page. -->"


def table(head: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [head := list(head), ["---"] * len(head), *rows]
    cells = ([" ".join(str(cell).split()).replace("|", r"\|") for cell in each] for each in lines)
    return "\n".join(f"| {' | '.join(each)} |" for each in cells)


def call(name: str, function: Any) -> str:
    """Without annotations, which each version of Python and NumPy prints in its own way."""
    is_kernel = isinstance(function, npu.Kernel)
    signature = function.parameters if is_kernel else inspect.signature(function)
    given = signature.parameters.values()
    kept = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return f"`{name}{inspect.Signature(kept)}`"


def entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    is_class = inspect.isclass(value)
    if not is_class or ("__init__" in vars(value) and name not in _NOT_MADE_BY_USERS):
        yield call(name, value)
    yield inspect.getdoc(value) or ""
    for member, held in vars(value).items() if is_class else ():
        is_property = isinstance(held, property | functools.cached_property)
        is_method = inspect.isfunction(held) or isinstance(held, classmethod)
        if (member[0] != "_" or member == "__call__") and (is_property or is_method):
            head = f"`.{member}`" if is_property else call(f".{member}", getattr(value, member))
            if held.__doc__:
                yield f"**{head}** {inspect.cleandoc(held.__doc__)}"


_NOT_MADE_BY_USERS = {
    *("npu.DType", "npu.DeviceTensor", "npu.Executable", "npu.Kernel", "npu.Profile"),
    *("npu.Sharded", "npu.Tensor", "npu.models.Config", "npu.models.Model"),
    *("npu.models.Sequence", "npuc.torch.Report"),
}


def api() -> Iterator[str]:
    yield "# API"
    yield "With `import npuc as npu`. The [guide](../guide/index.md) shows these names at work."
    parts = {
        "Kernels, options and devices": ("npu", npu),
        "The library": ("npu.kernels", npu.kernels),
        "Language models": ("npu.models", npu.models),
        "torch": ("npuc.torch", npuc.torch),
    }
    for title, (prefix, module) in parts.items():
        yield f"## {title}"
        for name in sorted(module.__all__, key=str.lower):
            if callable(value := getattr(module, name)) and value is not FUNCTIONS.get(name):
                yield from entry(f"{prefix}.{name}", value)


def functions() -> Iterator[str]:
    yield "# Functions of the language"
    yield "These work inside a [kernel](../guide/kernels.md). A `.npu` file leaves out `npu.`."
    named = sorted(FUNCTIONS.items())
    yield table(("Function", "Gives"), ((call(n, f), _summary(f)) for n, f in named))
    for name, function in named:
        if details := inspect.getdoc(function).partition("\n\n")[2]:
            yield from (f"## {name}", details)
    yield "## Examples"
    yield (
        "`x` and `y` are f32 tensors of shape [4, 6], and `ids` is an i32 tensor of shape [3]. The "
        "tests run each example, in Python and as text, and compare it with its NumPy expression."
    )
    for title, rows in tomllib.loads(EXAMPLES.read_text(encoding="utf-8")).items():
        yield f"### {title}"
        yield table(("Example", "In NumPy"), ((f"`{a}`", f"`{b}`") for a, b in rows.items()))


def _summary(value: Any) -> str:
    return inspect.getdoc(value).partition("\n\n")[0]


def _options(parser: argparse.ArgumentParser, actions: Iterable[argparse.Action]) -> str:
    def spelling(action: argparse.Action) -> str:
        choices = action.choices and "{" + ",".join(action.choices) + "}"
        value = "" if action.nargs == 0 else action.metavar or choices or action.dest.upper()
        return f"`{' '.join(filter(None, [', '.join(action.option_strings), value]))}`"

    listed = (each for each in actions if each.dest != "help")
    return table(("Argument", "Meaning"), ((spelling(a), (a.help or "") % vars(a)) for a in listed))


def _is_pass(action: argparse.Action) -> bool:
    return action.dest == "passes" and action.nargs == 0


def commands() -> Iterator[str]:
    yield "# Commands"
    yield (
        "Results go to standard output, and notes and errors to standard error. An error is a few "
        "lines and exit status 1, and comes before any output is written. `python -m npuc` is the "
        "same as `npuc`."
    )
    for name in cli.COMMANDS:
        choices = next(a.choices for a in cli.argument_parser([name])._actions if a.choices)
        parser = choices[name]
        yield from (f"## npuc {name}", parser.description.strip())
        yield _options(parser, parser._actions)
    parser = opt.argument_parser()
    yield from ("## npu-opt", parser.description)
    yield _options(parser, (each for each in parser._actions if not _is_pass(each)))
    yield "Each [pass](dialect.md#passes) has a flag of its name."


def _ops(base: type) -> Iterator[type]:
    for each in base.__subclasses__():
        yield from [each] * ("OPERATION_NAME" in vars(each))
        yield from _ops(each)


def dialect() -> Iterator[str]:
    yield "# The dialect"
    yield "[Lowering](../internals/lowering.md) follows one kernel through these passes and ops."
    yield "## Passes"
    parser = opt.argument_parser()
    yield _options(parser, filter(_is_pass, parser._actions))
    by_module: dict[Any, list[type]] = {}
    for op in sorted(_ops(NpuOp), key=lambda op: (op.__module__, op.OPERATION_NAME)):
        by_module.setdefault(inspect.getmodule(op), []).append(op)
    for module, ops in by_module.items():
        yield from (f"## Ops: {module.__name__.rpartition('.')[2]}", _summary(module))
        rows = ((f"`{op.OPERATION_NAME}`", _fields(op), inspect.getdoc(op)) for op in ops)
        yield table(("Op", "Operands, attributes and results", "Meaning"), rows)
    yield from ("## Tile functions", "`dialect/isa.py` says what each family does.")
    rows = ((f"`{n}`", ", ".join(f.pointers), ", ".join(f.fields)) for n, f in isa.FAMILIES.items())
    yield table(("Family", "Pointers", "Fields"), rows)


def _fields(op: Any) -> str:
    return ", ".join(dict.fromkeys(re.sub(r"\d+$", "", each.name) for each in op._fields))


def hardware() -> Iterator[str]:
    yield "# Formats, targets and machines"
    yield "## Block formats"
    yield (
        f"Blocks run along the last axis. A matrix is padded to whole tiles of {TILE} by {TILE}, "
        "each of which holds all its scales, so the K formats take more room than in a GGUF file."
    )
    rows = (
        (f"`{name}`", f.block, f.bits, "yes" * f.has_minimum, f"{8 * f.tile_bytes / TILE**2:g}")
        for name, f in FORMATS.items()
    )
    yield table(("Format", "Block", "Bits of a code", "Minimum", "Bits a weight"), rows)
    yield "## Targets"
    yield _columns(target.TARGETS.values())
    yield "## Tiles of the array"
    yield (
        f"Row {target.SHIM_ROW} holds shims, row {target.MEMTILE_ROW} memtiles, and the "
        f"{target.CORE_ROWS} rows above them cores, each with {target.PROGRAM_BYTES:,} bytes of "
        f"program memory. Wraps, strides and lengths are in words of {target.WORD} bytes. A "
        f"descriptor has at most {target.MAX_ITERATIONS} iterations, a task {target.MAX_RUNS} "
        f"runs, a channel's queue {target.QUEUE_DEPTH} tasks, and a lock the value "
        f"{target.MAX_LOCK_VALUE}."
    )
    yield _columns((target.CORE, target.MEMTILE, target.SHIM))
    yield "## Machines"
    yield "These are the timing model's. `dialect/machines.py` gives the source of each number."
    rows = (
        (
            f"`{name}`" + " (default)" * (name in DEFAULT_MACHINES.values()),
            m.target.name,
            f"{m.clock_hertz / 1e9:g}",
            f"{m.ddr_bandwidth / 1e9:g}; {m.ddr_combined_bandwidth / 1e9:g}",
            f"{m.dispatch_seconds * 1e6:g}",
            f"{m.generation.configuration_seconds * 1e3:g}",
        )
        for name, m in MACHINES.items()
    )
    yield table(
        ("Name", "Target", "GHz", "DDR GB/s, each way; both", "Dispatch, µs", "Load, ms"), rows
    )


def _columns(records: Iterable[Any]) -> str:
    """A column for each record, and a row for each field."""
    (_, *names), *rows = (
        (field, *(_cell(getattr(each, field)) for each in records))
        for field in (each.name for each in dataclasses.fields(next(iter(records))))
    )
    return table(("", *names), ((name.replace("_", " "), *cells) for name, *cells in rows))


def _cell(value: object) -> str:
    return ", ".join(value) if isinstance(value, tuple) else f"{value:{',' * (type(value) is int)}}"


def pages() -> dict[Path, str]:
    return {
        ROOT / "docs" / "reference" / f"{page.__name__}.md": "\n\n".join([NOTICE, *page()]) + "\n"
        for page in (api, functions, commands, dialect, hardware)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
