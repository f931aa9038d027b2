"""The `npuc` command."""

import argparse
import importlib
import importlib.metadata
from collections.abc import Sequence

from npuc.compiler.command_line import Parser, exit_status

# Each is a module of `npuc.commands`. Its docstring is its help, `configure(parser)` declares its
# options, and `main(options)` runs it.
COMMANDS = ("run", "compile", "explain", "sim", "generate", "doctor")


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="npuc", description="Compile and run kernels for the AMD XDNA NPU.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("npuc"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"npuc.commands.{name}")
        text = module.__doc__ or ""
        command = commands.add_parser(name, help=text.partition("\n")[0], description=text)
        module.configure(command)
        command.set_defaults(main=module.main)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    def run() -> None:
        options = _parser().parse_args(arguments)
        options.main(options)

    return exit_status(run)
