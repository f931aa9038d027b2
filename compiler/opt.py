"""`npu-opt`: runs passes on a kernel or on IR, and prints the result."""

import argparse
import dataclasses
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from npuc.compiler import limits
from npuc.compiler.command_line import Parser, exit_status
from npuc.compiler.expectations import check_expectations
from npuc.compiler.ir_text import parse_ir
from npuc.compiler.source_file import SourceFile
from npuc.dialect.context import blame_of, diagnostics_as_errors, print_module, source_location
from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import ir
from npuc.dialect.target import DEFAULT_TARGET, PRECISIONS, TARGETS
from npuc.dialect.text_files import decode_text, read_text
from npuc.passes.base import Pass, Upstream, set_options
from npuc.passes.pipeline import PIPELINE, run_passes, schedule_passes
from npuc.passes.schedule.base import Cost

_SHOWN = {"kernel": "func.func", "routines": "npu.routine", "plans": "npu.plan"}
_SPLIT = re.compile(r"^(?://|#) -----[ \t]*$", re.MULTILINE)
_DECLARATION = re.compile(r"^(?:kernel|dim)\s", re.MULTILINE)


def _passes(sizes: Mapping[str, int], cost: Cost | None) -> dict[str, list[Pass]]:
    """By flag."""
    second = schedule_passes(sizes, cost)
    single = (*PIPELINE, *second, Upstream("cse"), Upstream("canonicalize"))
    return {"npu-pipeline": PIPELINE, "npu-schedule": second} | {p.name: [p] for p in single}


def argument_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="npu-opt",
        description="Run passes on a kernel or on IR, and print the result. The IR is verified "
        "after each pass, and with no pass the front end's is printed. A kernel's parameters need "
        "whole types or defaults. Elements that the host would read count as 0. IR may nest 200 "
        "deep, counting what its aliases stand for.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("file", nargs="?", default="-", help="a .npu or .mlir file, or - for standard input")
    add("-o", "--output", metavar="FILE", help="write here and not to standard output")
    add("--kernel", help="which kernel of a .npu file, if it has several")
    add("--target", choices=list(TARGETS), help=f"default: the module's, or {DEFAULT_TARGET.name}")
    add("--precision", choices=PRECISIONS, help="default: the module's, or exact")
    text = "a dynamic size or an Index, for --npu-schedule. An unnamed size is ARGUMENT.AXIS"
    add("--dim", action="append", default=[], metavar="NAME=SIZE", help=text)
    add("--show", choices=list(_SHOWN), help="print only these ops, which do not read back")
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
    flags = {name: passes[0].summary for name, passes in _passes({}, None).items()}
    flags["npu-pipeline"] = "The lowering that serves all sizes."
    flags["npu-schedule"] = "After that, all that depends on the sizes of --dim."
    for name, text in flags.items():
        text = text.replace("%", "%%")
        add(f"--{name}", dest="passes", action="append_const", const=name, help=text)
    return parser


def parse_pipeline(
    text: str, sizes: Mapping[str, int] | None = None, cost: Cost | None = None
) -> list[Pass]:
    """Passes from names and commas, perhaps inside `builtin.module(...)`."""
    inner = re.fullmatch(r"\s*builtin\.module\((.*)\)\s*", text, re.DOTALL)
    passes: list[Pass] = []
    known = _passes(sizes or {}, cost)
    for name in filter(None, map(str.strip, (inner[1] if inner else text).split(","))):
        if name not in known:
            raise NpuError(f"unknown pass {name!r}; `npu-opt --help` lists the passes")
        passes += known[name]
    return passes


def _sizes(texts: Sequence[str]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for text in texts:
        if not (pair := re.fullmatch(r"(.+)=(-?[0-9]{1,10})", text)):
            raise NpuError(f"--dim takes NAME=SIZE with a whole number, not {text!r}")
        if pair[1] in sizes:
            raise NpuError(f"--dim gives {pair[1]} twice")
        sizes[pair[1]] = int(pair[2])
    return sizes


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


def _is_kernel(text: str, file: str) -> bool:
    return bool(_DECLARATION.search(text)) if file == "-" else file.lower().endswith(".npu")


def _load(text: str, options: argparse.Namespace) -> ir.Module:
    if not _is_kernel(text, options.file):
        return parse_ir(text)
    source = SourceFile.parse(text, "<stdin>" if options.file == "-" else options.file)
    if options.kernel is None and len(source.kernels) > 1:
        raise NpuError(
            f"{source.file} has several kernels; --kernel picks one of {', '.join(source.kernels)}"
        )
    return source.module(options.kernel)


@contextmanager
def _distrusting(pass_: Pass, module: ir.Module) -> Iterator[None]:
    """Ops that are each valid may still, if written by hand, contradict each other."""
    operations = list(module.body.operations)
    first = source_location(operations[0].location) if operations else None
    try:
        yield
    except NpuError as error:
        raise error.at(None if error.location else blame_of(error)) from None
    except Exception as error:
        reason = f"{pass_.name} cannot use this IR, whose ops do not agree ({error!r:.300})"
        raise NpuError(reason, blame_of(error) or first) from None


def _transform(text: str, passes: Sequence[Pass], options: argparse.Namespace) -> str:
    def dump(pass_: Pass, module: ir.Module) -> None:
        print(f"// -----// IR Dump After {pass_.name} //----- //", file=sys.stderr)
        print(print_module(module, options.mlir_print_debuginfo), file=sys.stderr)

    try:
        module = _load(text, options)
        set_options(module, options.target, options.precision)
        for pass_ in passes:
            guard = nullcontext() if _is_kernel(text, options.file) else _distrusting(pass_, module)
            with guard, diagnostics_as_errors():
                run_passes(module, [pass_], dump if options.mlir_print_ir_after_all else None)
    except NpuError as error:
        if error.location is None or error.location.file != "-":
            raise
        # MLIR gives that name to any text that it parses.
        raise NpuError(
            error.message, dataclasses.replace(error.location, file=options.file)
        ) from None
    if options.show is None:
        return print_module(module, options.mlir_print_debuginfo)
    shown = (op.operation for op in module.body.operations)
    printing = {"enable_debug_info": options.mlir_print_debuginfo, "use_local_scope": True}
    return "".join(f"{op.get_asm(**printing)}\n" for op in shown if op.name == _SHOWN[options.show])


def _run(options: argparse.Namespace, cost: Cost | None) -> None:
    sizes = _sizes(options.dim)
    passes = [p for names in options.passes or [] for p in parse_pipeline(names, sizes, cost)]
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


def main(arguments: Sequence[str] | None = None, cost: Cost | None = None) -> int:
    return exit_status(lambda: _run(argument_parser().parse_args(arguments), cost))
