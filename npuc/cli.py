"""The `npuc` command."""

import argparse
import importlib
import importlib.metadata
import sys
from collections.abc import Sequence

from npuc.compiler.command_line import Parser, exit_status

# Each is a module of `npuc.commands`, in which `configure(parser)` declares its options and
# `main(options)` runs it. Only the one that is asked for is imported, since most load MLIR.
COMMANDS = {
    "run": "run a kernel of a .npu file",
    "compile": "compile one to aie.mlir, insts.bin and aie.xclbin",
    "explain": "print how one is fused and scheduled",
    "sim": "simulate an mlir-aie design",
    "generate": "continue a prompt with a language model",
    "chat": "talk with one in the terminal",
    "serve": "serve one through OpenAI's API",
    "doctor": "say what was found, and what is missing",
}


def argument_parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = Parser(prog="npuc", description="Compile and run kernels for the AMD XDNA NPU.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("npuc"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name in arguments[:1]:
            module = importlib.import_module(f"npuc.commands.{name}")
            command.description = module.__doc__
            module.configure(command)
            command.set_defaults(main=module.main)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    def run() -> None:
        given = sys.argv[1:] if arguments is None else arguments
        options = argument_parser(given).parse_args(given)
        options.main(options)

    return exit_status(run)
