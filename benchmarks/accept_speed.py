"""Gives the designs of bench_speed.py's modelled table to the real aiecc, with their streams.

Arguments select rows by a part of their names. aiecc needs up to a minute for a megabyte of stream,
so a very long one loses the waves that repeat an earlier one at other addresses, unless `--whole`.
"""

import argparse
import sys
from itertools import groupby

from accept import Design, judge
from speed_modelled import KERNELS, MODELS

import npuc as npu
from npuc.executable import design_text
from npuc.runtime.installed.tools import find_aiecc
from npuc.runtime.stream import encoder
from npuc.runtime.stream.commands import PatchAddress, Sync
from npuc.runtime.stream.sequence import with_sequence
from npuc.runtime.toolchain import acceptance

LONGEST_BYTES = 8 * 2**20


def abridged(name, dispatch):
    target, runs = dispatch.configuration.target, {}
    for _, run in groupby(dispatch.commands, lambda command: isinstance(command, Sync)):
        run = list(run)
        shape = [c._replace(offset=0) if isinstance(c, PatchAddress) else c for c in run]
        runs.setdefault(tuple(shape), run)
    commands = [command for run in runs.values() for command in run]
    encoded = encoder.encode(commands, target)
    stream = encoder.header(target, encoded.count, len(encoded.words)).tobytes()
    text = with_sequence(dispatch.configuration.text, commands, dispatch.buffer_sizes, target)
    return Design(f"{name}, abridged", target, text, stream + encoded.words.tobytes())


def designs_of(row, whole):
    kernel, *arguments = next(row.calls())
    with npu.options(device="sim", **row.options):
        executable = kernel.compile(*arguments)
        for each in executable.dispatches(*arguments):
            stream = each.stream.tobytes()
            if whole or len(stream) <= LONGEST_BYTES:
                yield Design(row.name, executable.target, design_text(each), stream)
            else:
                yield abridged(row.name, each)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--whole", action="store_true", help="abridge no stream")
    options, aiecc, opt = parser.parse_args(), find_aiecc(), acceptance.find_opt()
    if aiecc.path is None or opt is None:
        sys.exit(f"PATH must hold LLVM's opt-21 or later, and aiecc: {aiecc.remedy}")
    rows = [row for row in KERNELS + MODELS if any(part in row.name for part in options.names)]
    designs = (design for row in rows for design in designs_of(row, options.whole))
    verdicts = [judge(design, aiecc, opt) for design in designs]
    return int(not verdicts or not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
