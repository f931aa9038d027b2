"""Compile a kernel of a .npu file to aie.mlir, insts.bin and, with the toolchain, aie.xclbin.

The configuration in aie.mlir serves all sizes. The instruction stream is for the sizes given.
`npu.load_executable` runs the folder at any size.
"""

import argparse
import re
import sys
from functools import partial
from pathlib import Path

from npuc.commands import call_options, kernel_call
from npuc.dialect.errors import NpuError
from npuc.lowering import fitted
from npuc.runtime.options import options as using
from npuc.runtime.toolchain import build_xclbin, find_toolchain


def configure(parser: argparse.ArgumentParser) -> None:
    kernel_call.configure(parser)
    call_options.configure(parser, runs=False)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FOLDER")


def main(options: argparse.Namespace) -> None:
    folder: Path = options.output
    if folder.exists() and not folder.is_dir():
        raise NpuError(f"cannot write to {folder}: it is not a folder")
    kernel, arguments = kernel_call.load(options)
    toolchain, xclbins = find_toolchain(), {}
    with using(**call_options.settings(options)):
        executable = kernel.compile(*arguments.values())
        if toolchain.missing:
            print("note: no xclbin, since", *toolchain.missing, sep="\n  ", file=sys.stderr)
        else:
            executable = fitted(executable, partial(build_xclbin, toolchain=toolchain))
            for number, dispatch in enumerate(executable.dispatches(*arguments.values())):
                name = f"aie.{number}.xclbin" if number else "aie.xclbin"
                xclbins[name] = build_xclbin(dispatch.configuration, toolchain).data
        executable.save(folder, *arguments.values())
    for old in folder.iterdir():  # An earlier build's would not match the new stream.
        if re.fullmatch(r"aie(\.\d+)?\.xclbin", old.name):
            old.unlink()
    for name, data in xclbins.items():
        (folder / name).write_bytes(data)
    for name in ("aie.mlir", "insts.bin", *xclbins):
        print(f"{folder / name}: {(folder / name).stat().st_size} bytes")
