"""Run a kernel of a .npu file, and print its results and its profile.

A dynamic size that neither --dim nor an input gives is 32. Tensors that are not given are drawn
from the seed: floats from the standard normal distribution, i8 over its whole range, and i32 from 0
to 3, since those are mostly indices. Arguments in a block format are quantised.

The outputs are what the kernel returns, named `result` or `result.0`, `result.1` and so on, and
then the arguments that it writes, under their own names.

A .npy file has either order of axes and bytes. For bf16 it holds what `np.save` writes for an
ml_dtypes array, or the bits as 16-bit integers; bf16 is written as f32, which holds it exactly. Of
a .safetensors file, the only tensor is taken, or the one with the argument's name, or that of
`FILE.safetensors:NAME`. A .bin file is raw, little-endian and row-major, and one unknown size
follows from its length. A file of another width, such as f32 for bf16 or int64 for i32, is taken if
no value changes, or with --round-inputs.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import npuc as npu
from npuc.commands import call_options, kernel_call, timing_options
from npuc.commands.tensor_files import check_writable, write_tensor
from npuc.dialect.arguments import ResultPlaceholder, describe_tensor, find_dtype
from npuc.dialect.dtypes import Array, bf16
from npuc.dialect.errors import NpuError
from npuc.dialect.structures import leaves
from npuc.runtime.arguments.signature import Signature


def configure(parser: argparse.ArgumentParser) -> None:
    kernel_call.configure(parser)
    parser.add_argument(
        "--output",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="save the next result, or the named one, as .npy, .safetensors or raw .bin",
    )
    call_options.configure(parser)
    timing_options.configure(parser)


def main(options: argparse.Namespace) -> None:
    kernel, arguments = kernel_call.load(options)
    with npu.options(**call_options.settings(options)), npu.profile(options.machine) as profile:
        executable = kernel.compile(*arguments.values())
        results, written = _names(executable.signature)
        files = _output_files(options.output, [*results, *written])
        returned = executable(*arguments.values())
    arrays = [leaf for leaf in leaves(returned) if isinstance(leaf, np.ndarray)]
    outputs = dict(zip(results, arrays, strict=True)) | {name: arguments[name] for name in written}
    for path, name in files.items():
        write_tensor(path, name, outputs[name])
    _show(outputs)
    print(profile)
    if options.check:
        print(call_options.CHECK_PASSED)
    timing_options.report(options, profile)


def _names(signature: Signature) -> tuple[list[str], list[str]]:
    """Those of the returned tensors, and of the arguments that the kernel writes."""
    count = sum(isinstance(leaf, ResultPlaceholder) for leaf in leaves(signature.results))
    results = ["result"] if count == 1 else [f"result.{number}" for number in range(count)]
    written = [signature.placeholders[position].name for position in sorted(signature.written)]
    return [f"{name}." if name in written else name for name in results], written


def _output_files(requests: list[str], names: list[str]) -> dict[Path, str]:
    files: dict[Path, str] = {}
    for request in requests:
        name, equals, file = request.partition("=")
        if not equals or not name.replace(".", "").isidentifier():
            name, file = next((n for n in names if n not in files.values()), ""), request
        if name not in names:
            problem = f"has no output {name!r}" if name else "has no more outputs"
            raise NpuError(
                f"--output {request}: the kernel {problem}; it has {', '.join(names) or 'none'}"
            )
        check_writable(Path(file))
        if Path(file).resolve() in files:
            raise NpuError(f"--output names {file} twice")
        files[Path(file).resolve()] = name
    return files


def _show(outputs: Mapping[str, Array]) -> None:
    for name, array in outputs.items():
        print(f"{name}: {describe_tensor(find_dtype(array.dtype), array.shape)}")
        values = array.astype(np.float32) if array.dtype == bf16.numpy else array
        print(np.array2string(values, precision=4, threshold=64, edgeitems=3, max_line_width=100))
