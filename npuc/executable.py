"""A compiled kernel: its configurations and its stream program, ready for calls of any size."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from npuc.dialect.context import parse_module
from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError, SourceLocation
from npuc.dialect.evaluation.program import Program, read_program
from npuc.dialect.plans import Plan, Request
from npuc.dialect.target import Target
from npuc.explain import explanation
from npuc.runtime.arguments.signature import Signature
from npuc.runtime.device import Configuration, Device
from npuc.runtime.devices import resolve
from npuc.runtime.execution.call import Argument
from npuc.runtime.execution.runner import Runner
from npuc.runtime.execution.saved import Saved, files_of, steps_of
from npuc.runtime.linking.cost import modelled_seconds
from npuc.runtime.linking.dispatch import Dispatch
from npuc.runtime.linking.plans import Planner
from npuc.runtime.options import Options, active_settings, with_target
from npuc.runtime.profiling.profile import host_time, profile
from npuc.runtime.stream.check import check_stream
from npuc.runtime.stream.sequence import with_sequence

_LATER_DISPATCH = re.compile(r"aie\.\d+\.mlir|insts\.\d+\.bin")


@cache
def _planner() -> Planner:
    from npuc.passes.schedule import planner  # Plans from the disk cache need none of the passes.

    return planner.Planner(modelled_seconds)


def _planned(program: Program, request: Request, at: SourceLocation | None) -> Plan:
    return _planner()(program, request, at)


@lru_cache(maxsize=64)
def _runner(text: str) -> Runner:
    return Runner(read_program(parse_module(text)), text, _planned)


class Executable:
    """Call it like its kernel. `text` is the lowered module, and `program` what it was made
    from.
    """

    def __init__(
        self, text: str, signature: Signature, options: Options, program: str | None = None
    ) -> None:
        self.text, self.signature, self.options, self.program = text, signature, options, program
        self._runner = _runner(text)

    @property
    def target(self) -> Target:
        return self._runner.program.target

    @property
    def configurations(self) -> tuple[Configuration, ...]:
        """They do not depend on the sizes of a call."""
        return tuple(self._runner.program.configurations.values())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """An `npu.options` block can still choose the device, check, or stop prefetching."""
        bound, options = self.signature.bind(args, kwargs), self._options_now()
        with host_time():
            return bound.finish(self.run(bound.arguments, options))

    def run(self, arguments: Sequence[Argument], options: Options) -> list[Array]:
        """Runs on the flat arguments that the signature gives."""
        return self._runner.run(arguments, self._device(options), options)

    def dispatches(self, /, *args: Any, **kwargs: Any) -> list[Dispatch]:
        """What a call would give the device. Only those whose results the host reads are run."""
        return self.plan(self.signature.bind(args, kwargs).arguments, self._options_now())

    def plan(self, arguments: Sequence[Argument], options: Options) -> list[Dispatch]:
        """The same for flat arguments."""
        return self._runner.dispatches(arguments, self._device(options), options)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """For each step of such a call: its source, why it ends, its schedule, memory and time.

        Nothing runs, so an index that the device would compute counts as 0.
        """
        return self.explained(self.signature.bind(args, kwargs).arguments)

    def explained(self, arguments: Sequence[Argument], machine: str | None = None) -> str:
        """The same for flat arguments."""
        with profile(run=False):
            dispatches = self.plan(arguments, self._options_now())
        return explanation(self._runner.program, dispatches, machine)

    def prepare(self, /, *args: Any, **kwargs: Any) -> None:
        """Plans such a call now, and runs nothing, so that the first real one is quick."""
        arguments, options = self.signature.bind(args, kwargs).arguments, self._options_now()
        with profile(run=False):
            self._runner.prepare(arguments, self._device(options), options)

    def save(self, folder: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Writes `aie.mlir`, with the runtime sequence for these arguments, and `insts.bin`.

        A call of several dispatches gives `aie.1.mlir` and `insts.1.bin` for the second, and so on.
        Beside them go the files from which `npu.load_executable` runs the kernel at any size.

        Those are `program.mlir` and `executable.json`, the tensor-level program and its signature,
        and `executable.mlir`, the lowered module, as a cache.
        """
        files: dict[str, bytes] = {}
        for number, dispatch in enumerate(self.dispatches(*args, **kwargs)):
            suffix = f".{number}" if number else ""
            files[f"aie{suffix}.mlir"] = design_text(dispatch).encode()
            files[f"insts{suffix}.bin"] = dispatch.stream.tobytes()
        if not files:
            raise NpuError("these arguments give the device nothing to do, so there is no stream")
        files |= files_of(
            Saved(self.program or steps_of(self.text), self.text, self.signature, self.options)
        )
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
            for path in Path(folder).iterdir():  # Those of an earlier call of more dispatches.
                if _LATER_DISPATCH.fullmatch(path.name) and path.name not in files:
                    path.unlink()
        except OSError as error:
            raise NpuError(f"cannot write {error.filename}: {error.strerror}") from None

    def _options_now(self) -> Options:
        settings = active_settings()
        return replace(
            self.options,
            device=self.options.device or settings.get("device"),
            check=self.options.check or settings.get("check", False),
            prefetch=self.options.prefetch and settings.get("prefetch", True),
        )

    def _device(self, options: Options) -> Device:
        return resolve(with_target(options, self.target.name))[0]


def design_text(dispatch: Dispatch) -> str:
    """A dispatch as `aie.mlir`: its configuration, and its stream as a runtime sequence."""
    commands, configuration = dispatch.commands, dispatch.configuration
    check_stream(commands, dispatch.buffer_sizes, configuration.target)
    return with_sequence(configuration.text, commands, dispatch.buffer_sizes, configuration.target)
