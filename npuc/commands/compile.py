"""Compile a kernel of a .npu file to aie.mlir and insts.bin.

The configuration in aie.mlir serves all sizes. The instruction stream is for the sizes given.
"""

import argparse
from pathlib import Path

from npuc.commands import kernel_call
from npuc.dialect.errors import NpuError
from npuc.runtime.options import options as using


def configure(parser: argparse.ArgumentParser) -> None:
    kernel_call.configure(parser)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FOLDER")


def main(options: argparse.Namespace) -> None:
    folder: Path = options.output
    if folder.exists() and not folder.is_dir():
        raise NpuError(f"cannot write to {folder}: it is not a folder")
    kernel, arguments = kernel_call.load(options)
    with using(target=options.target, precision=options.precision):
        kernel.compile(*arguments.values()).save(folder, *arguments.values())
    for name in ("aie.mlir", "insts.bin"):
        print(f"{folder / name}: {(folder / name).stat().st_size} bytes")
