"""The `npuc` command."""

import argparse
import importlib
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from npuc.dialect.errors import NpuError

# Each is a module of `npuc.commands`. Its docstring is its help, `configure(parser)` declares its
# options, and `main(options)` runs it.
COMMANDS = ("run", "compile", "sim", "generate", "doctor")

INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise NpuError(f"{message}\nSee `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="npuc", description="Compile and run kernels for the AMD XDNA NPU.")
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
    try:
        options = _parser().parse_args(arguments)
        options.main(options)
        sys.stdout.flush()
    except NpuError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader has gone, so the flush at exit must not try again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0
