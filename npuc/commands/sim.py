"""Simulate an mlir-aie design, which npuc need not have written.

Arguments are numbered from 0, as in the runtime sequence. One that is not given has the sequence's
shape and type, and holds zeros if it is saved, and otherwise seeded random numbers.

For modelled time, a step ends with each run of waits.
"""

import argparse
import runpy
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from npuc.commands import timing_options
from npuc.commands.tensor_files import check_writable, read_bytes, read_tensor, write_tensor
from npuc.dialect.dtypes import Array, bf16
from npuc.dialect.errors import NpuError
from npuc.runtime.execution.simulation import Simulation
from npuc.runtime.profiling.profile import profile
from npuc.simulator.stand_ins import StandIn, numpy_type


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    many: dict[str, Any] = {"action": "append", "default": []}
    add("design", type=Path, metavar="aie.mlir", help="in generic form, or for aie-opt to read")
    add("--insts", type=Path, metavar="insts.bin", help="default: from the runtime sequence")
    add("--arg", **many, metavar="N=FILE", help="a .npy, .safetensors or .bin file, or an integer")
    add("--save", **many, metavar="N=FILE", help="save an argument after the run")
    add("--kernels", type=Path, metavar="FILE.py", help="functions named as the C++ kernels are")
    add("--device-name", metavar="NAME", help="which aie.device (default: main)")
    add("--sequence", metavar="NAME", help="which runtime sequence")
    add("--shuffle", type=int, metavar="SEED", help="let cores and DMAs act in a random order")
    add("--seed", type=int, default=0, help="of the arguments that are drawn")
    add("--lenient", action="store_true", help="ignore races, and only warn of leftovers")
    add("--kernel-cycles", **many, metavar="NAME=N", help="of a C++ kernel, for the timing model")
    timing_options.configure(parser)


def main(options: argparse.Namespace) -> None:
    given, saved = _numbered("--arg", options.arg), _numbered("--save", options.save)
    for file in saved.values():
        check_writable(Path(file))
    simulation = Simulation(
        options.design,
        kernels=_stand_ins(options.kernels) if options.kernels else None,
        seed=options.shuffle,
        strict=not options.lenient,
        device=options.device_name,
        sequence=options.sequence,
        kernel_cycles=_kernel_cycles(options.kernel_cycles),
    )
    count = len(simulation.parameters) or len(given)
    for position in (*given, *saved):
        if position >= count:
            raise NpuError(f"there is no argument {position}: the call has {count}")
    random = np.random.default_rng(options.seed % 2**64)
    arguments = [
        _read(simulation, position, given[position])
        if position in given
        else _fill(simulation.zeros(position), None if position in saved else random)
        for position in range(count)
    ]
    if not all(isinstance(arguments[position], np.ndarray) for position in saved):
        raise NpuError("--save names an argument that is a scalar")
    instructions = options.insts.read_bytes() if options.insts else None
    with profile(options.machine) as counts, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        simulation(*arguments, instructions=instructions)
    for warning in caught:
        print(f"warning: {warning.message}", file=sys.stderr)
    for position, file in saved.items():
        write_tensor(Path(file), f"arg{position}", np.asarray(arguments[position]))
    print(counts)
    timing_options.report(options, counts)


def _numbered(option: str, requests: list[str]) -> dict[int, str]:
    values: dict[int, str] = {}
    for request in requests:
        number, _, value = request.partition("=")
        if not (number.isdecimal() and value) or int(number) in values:
            raise NpuError(f"{option} {request}: expected N=FILE, with each number once")
        values[int(number)] = value
    return values


def _kernel_cycles(requests: list[str]) -> dict[str, int]:
    pairs = [request.partition("=")[::2] for request in requests]
    for request, (name, cycles) in zip(requests, pairs, strict=True):
        if not (name and cycles.isdecimal()):
            raise NpuError(f"--kernel-cycles {request}: expected NAME=N")
    return {name: int(cycles) for name, cycles in pairs}


def _stand_ins(path: Path) -> dict[str, StandIn]:
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        raise NpuError(f"cannot load the kernels in {path}: {error!r}") from None
    return {name: value for name, value in names.items() if callable(value)}


def _read(simulation: Simulation, position: int, source: str) -> Array | int:
    type_ = simulation.parameters[position] if simulation.parameters else None
    if type_ and type_.kind == "scalar":
        try:
            return int(source, 0)
        except ValueError:
            raise NpuError(
                f"argument {position} is {type_}, and {source!r} is no integer"
            ) from None
    element = numpy_type(type_) if type_ else np.dtype(np.uint8)
    if source.lower().endswith(".bin"):
        raw = read_bytes(Path(source))
        values = raw.view(element) if raw.size % element.itemsize == 0 else raw
    else:
        values = read_tensor(
            source, f"argument {position}", bf16 if element == bf16.numpy else None
        )
    if type_ is None:
        return values
    if element == bf16.numpy and values.dtype == np.float32:  # As --save writes bf16 to .npy.
        values = values.astype(element)
    # Designs often declare i32 for whatever they move, so any type will do if the bytes agree.
    if values.nbytes != type_.bytes and (values.dtype != element or values.nbytes < type_.bytes):
        raise NpuError(
            f"argument {position} is {type_}, but {source} holds {values.dtype}{list(values.shape)}"
        )
    return values


def _fill(values: Array, random: np.random.Generator | None) -> Array:
    if random is not None:
        whole = values.dtype.kind in "iu"
        values[...] = (
            random.integers(0, 100, values.shape) if whole else random.normal(size=values.shape)
        )
    return values
