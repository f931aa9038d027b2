"""`npu-opt`: runs passes on a kernel or on IR, and prints the result."""

import argparse
import dataclasses
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from npuc.compiler import limits
from npuc.compiler.command_line import Parser, exit_status
from npuc.compiler.expectations import check_expectations
from npuc.compiler.ir_text import parse_ir
from npuc.compiler.source_file import SourceFile
from npuc.dialect.context import diagnostics_as_errors, print_module
from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import ir
from npuc.dialect.target import DEFAULT_TARGET, PRECISIONS, TARGETS
from npuc.dialect.text_files import decode_text, read_text
from npuc.passes.base import Pass, Upstream, set_options
from npuc.passes.pipeline import PIPELINE, run_passes

_PASSES = {p.name: p for p in (*PIPELINE, Upstream("cse"), Upstream("canonicalize"))}
_SPLIT = re.compile(r"^(?://|#) -----[ \t]*$", re.MULTILINE)
_DECLARATION = re.compile(r"^(?:kernel|dim)\s", re.MULTILINE)


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="npu-opt",
        description="Run passes on a kernel or on IR, and print the result.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("file", nargs="?", default="-", help="a .npu or .mlir file, or - for standard input")
    add("-o", "--output", metavar="FILE", help="write here and not to standard output")
    add("--kernel", help="which kernel of a .npu file, if it has several")
    add("--target", choices=list(TARGETS), help=f"default: the module's, or {DEFAULT_TARGET.name}")
    add("--precision", choices=PRECISIONS, help="default: the module's, or exact")
    flags = {
        "--mlir-print-ir-after-all": "print the IR after each pass, to standard error",
        "--mlir-print-debuginfo": "print source locations",
        "--split-input-file": "treat the parts between `// -----` or `# -----` lines as files",
        "--verify-diagnostics": "expect the errors that `expected-error {{...}}` comments give",
    }
    for flag, text in flags.items():
        add(flag, action="store_true", help=text)

    add = parser.add_argument_group("passes, which run in the order given").add_argument
    add("--pass-pipeline", dest="passes", action="append", metavar="LIST", help="names and commas")
    flags = {"npu-pipeline": "The whole lowering."} | {n: p.summary for n, p in _PASSES.items()}
    for name, text in flags.items():
        text = text.replace("%", "%%")
        add(f"--{name}", dest="passes", action="append_const", const=name, help=text)
    return parser


def parse_pipeline(text: str) -> list[Pass]:
    """Passes from names and commas, perhaps inside `builtin.module(...)`."""
    inner = re.fullmatch(r"\s*builtin\.module\((.*)\)\s*", text, re.DOTALL)
    passes: list[Pass] = []
    for name in filter(None, map(str.strip, (inner[1] if inner else text).split(","))):
        if name == "npu-pipeline":
            passes += PIPELINE
        elif name in _PASSES:
            passes.append(_PASSES[name])
        else:
            raise NpuError(f"unknown pass {name!r}; `npu-opt --help` lists the passes")
    return passes


def _read(file: str) -> str:
    if file == "-":
        return decode_text(sys.stdin.buffer.read(), "<stdin>")
    return read_text(file, limits.MAX_SOURCE_BYTES if file.lower().endswith(".npu") else None)


def _split(text: str) -> list[str]:
    """The parts of a file, each after enough empty lines to keep its line numbers."""
    parts, lines = [], 0
    for part in _SPLIT.split(text):
        parts.append("\n" * lines + part)
        lines += part.count("\n")
    return parts


def _load(text: str, options: argparse.Namespace) -> ir.Module:
    is_kernel = (
        _DECLARATION.search(text) if options.file == "-" else options.file.lower().endswith(".npu")
    )
    if not is_kernel:
        return parse_ir(text)
    source = SourceFile.parse(text, "<stdin>" if options.file == "-" else options.file)
    if options.kernel is None and len(source.kernels) > 1:
        raise NpuError(
            f"{source.file} has several kernels; --kernel picks one of {', '.join(source.kernels)}"
        )
    return source.module(options.kernel)


def _transform(text: str, passes: Sequence[Pass], options: argparse.Namespace) -> str:
    def dump(pass_: Pass, module: ir.Module) -> None:
        print(f"// -----// IR Dump After {pass_.name} //----- //", file=sys.stderr)
        print(print_module(module, options.mlir_print_debuginfo), file=sys.stderr)

    try:
        module = _load(text, options)
        set_options(module, options.target, options.precision)
        with diagnostics_as_errors():
            run_passes(module, passes, dump if options.mlir_print_ir_after_all else None)
    except NpuError as error:
        if error.location is None or error.location.file != "-":
            raise
        # MLIR gives that name to any text that it parses.
        raise NpuError(
            error.message, dataclasses.replace(error.location, file=options.file)
        ) from None
    return print_module(module, options.mlir_print_debuginfo)


def _run(options: argparse.Namespace) -> None:
    passes = [pass_ for names in options.passes or [] for pass_ in parse_pipeline(names)]
    text = _read(options.file)
    outputs = []
    for part in _split(text) if options.split_input_file else [text]:
        failure = None
        try:
            outputs.append(_transform(part, passes, options))
        except NpuError as error:
            if not options.verify_diagnostics:
                raise
            failure = error
        if options.verify_diagnostics:
            check_expectations(part, options.file, failure)
    output = "// -----\n".join(outputs)
    if options.output in (None, "-"):
        sys.stdout.write(output)
        return
    try:
        Path(options.output).write_text(output, encoding="utf-8")
    except OSError as error:
        raise NpuError(f"cannot write {options.output}: {error.strerror}") from None


def main(arguments: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _run(_parser().parse_args(arguments)))
