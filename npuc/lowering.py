"""From an elaborated kernel to an executable: through the disk cache, and to the real sizes."""

import os
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from npuc.dialect.aie import device_of, estimate, parse_design
from npuc.dialect.aie.size import PROGRAM_ROOM
from npuc.dialect.context import parse_module, print_module, recent_context
from npuc.dialect.errors import NpuError
from npuc.dialect.skeleton import LARGEST_STACK, LEAST_STACK, stack_for
from npuc.dialect.target import PROGRAM_BYTES
from npuc.executable import Executable
from npuc.runtime.arguments.signature import Signature
from npuc.runtime.cache import build_identity, default_cache
from npuc.runtime.device import Configuration
from npuc.runtime.devices import resolve
from npuc.runtime.devices.xrt import XrtDevice
from npuc.runtime.execution.saved import read_saved
from npuc.runtime.options import Options, active_settings, validate
from npuc.runtime.profiling.profile import record
from npuc.runtime.toolchain import ProgramTooLarge, StackTooSmall

Build = Callable[[Configuration], object]


def lowered(text: str, target: str, precision: str) -> str:
    """The lowered module. `text` has every helper inlined and every captured constant in it."""

    def compile_it() -> str:
        from npuc.compiler.driver import compile_module  # A hit needs none of the passes.

        return print_module(compile_module(parse_module(text, recent_context()), target, precision))

    return _cached((text, target, precision), compile_it)


def executable(program: str, text: str, signature: Signature, options: Options) -> Executable:
    """For an NPU this builds the xclbins too, since only they show whether the programs fit."""
    made = Executable(text, signature, options, program)
    device, _ = resolve(replace(options, device=options.device or active_settings().get("device")))
    return fitted(made, device.prepare) if isinstance(device, XrtDevice) else made


def fitted(made: Executable, build: Build) -> Executable:
    """The executable, split further or given more stack until `build` finds that each core fits."""
    room, stack, refused = PROGRAM_ROOM, LEAST_STACK, set()
    while True:
        try:
            for configuration in made.configurations:
                build(configuration)
            return made
        except ProgramTooLarge as error:
            if error.configuration.functions in refused:  # They are the functions of one step.
                raise
            refused.add(error.configuration.functions)
            module = parse_design(error.configuration.text)
            estimated = estimate(device_of(module.operation), made.target).program_bytes
            room = min(room, estimated * PROGRAM_BYTES // error.size.program_bytes)
        except StackTooSmall as error:
            if (stack := stack_for(error.size.stack_bytes)) > LARGEST_STACK:
                raise
        text = _split_again(made.text, room, stack)
        made = Executable(text, made.signature, made.options, made.program)


def load_executable(folder: str | os.PathLike[str], /, **options: Any) -> Executable:
    """What `Executable.save` or `npuc compile` wrote. The options `device` and `check` apply.

    The format is version 2. Version 1 has no `program.mlir`, so the steps of its lowered module are
    taken as the program.
    """
    program, text, signature, saved = read_saved(Path(folder))
    chosen = replace(saved, **validate(options))
    for name in ("target", "precision"):
        if getattr(chosen, name) != getattr(saved, name):
            raise NpuError(f"{folder} was compiled with the {name} {getattr(saved, name)}")
    assert saved.target is not None
    text = text or lowered(program, saved.target, saved.precision)
    return executable(program, text, signature, chosen)


def _split_again(text: str, room: int, stack: int) -> str:
    def compile_it() -> str:
        from npuc.compiler.driver import reconfigure

        return print_module(reconfigure(parse_module(text), room, stack))

    return _cached((text, f"in {room} bytes, over {stack}"), compile_it)


def _cached(key: tuple[str, ...], compile_it: Callable[[], str]) -> str:
    def build() -> bytes:
        text = compile_it()
        record(compilations=1)
        return zlib.compress(text.encode(), level=1)

    return zlib.decompress(default_cache().fetch("mlir", (build_identity(), *key), build)).decode()
