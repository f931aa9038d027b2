"""What `npuc` and `npu-opt` share: an error is a few lines and exit status 1."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from npuc.dialect.errors import NpuError

INTERRUPTED = 130


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise NpuError(f"{message}\nSee `{self.prog} --help`.")


def exit_status(command: Callable[[], None]) -> int:
    """Runs the command, and reports its failure without a traceback."""
    try:
        command()
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has gone, so the flush at exit must not try again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (NpuError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0
