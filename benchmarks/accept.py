"""Gives every example and library kernel, on both targets, to the real aiecc.

Each program is run on the simulator, and the first call of each kernel that it compiles is handed
to aiecc. The programs are `examples/*.py`, each kernel of `examples/*.npu`, a call of each name in
`npuc.kernels` (from accept_cases.py), some random programs, and all tile functions. Arguments
select them by name.
"""

import argparse
import contextlib
import io
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import fuzz
from accept_cases import CASES

import npuc as npu
from npuc import cli
from npuc.dialect.aie import configuration_text
from npuc.dialect.context import new_context
from npuc.dialect.mlir import ir
from npuc.dialect.target import TARGETS, Target
from npuc.passes.core.library import emit_functions, tile_functions
from npuc.passes.lower_to_aie import lower_configuration
from npuc.runtime.execution.executable import Executable, design_text
from npuc.runtime.options import Options, current_options
from npuc.runtime.toolchain import Tool, acceptance
from npuc.runtime.toolchain.tools import find_aiecc

EXAMPLES = Path(__file__).parents[1] / "examples"
RANDOM_PROGRAMS = 25
DISPATCHES = 3  # Of one call. Later ones, such as the rest of a long loop, add nothing new.


class Design(NamedTuple):
    name: str
    target: Target
    text: str
    stream: bytes = b""


def programs() -> Iterator[tuple[str, Callable[[], object]]]:
    for name in npu.kernels.__all__:
        yield f"kernels.{name}", CASES.get(name, _no_case)
    for seed in range(RANDOM_PROGRAMS):
        yield f"random.{seed}", partial(fuzz.run_once, seed)
    for path in sorted(EXAMPLES.rglob("*.py")):
        yield path.name, partial(_run_script, path)
    for path in sorted(EXAMPLES.rglob("*.npu")):
        for kernel in vars(npu.load(path)):
            yield f"{path.name}:{kernel}", partial(_run_file, path, kernel)


def _no_case() -> None:
    raise npu.NpuError("benchmarks/accept_cases.py has no call of it")


def _run_script(path: Path) -> None:
    with mock.patch("sys.argv", [str(path)]), mock.patch("sys.path", [str(path.parent), *sys.path]):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as ended:
            if ended.code:
                raise npu.NpuError(f"it ended with {ended.code}") from None


def _run_file(path: Path, kernel: str) -> None:
    if cli.main(["run", str(path), "--kernel", kernel]):
        raise npu.NpuError("`npuc run` fails on it")


def designs_of(name: str, program: Callable[[], object], target: Target) -> list[Design]:
    designs: dict[str, list[Design]] = {}
    run = Executable.run

    def recording(self: Executable, arguments: Sequence[Any], options: Options) -> Any:
        if self.text not in designs:
            dispatches = self.plan(arguments, options)
            label = f"{name} {self.signature.kernel}"
            designs[self.text] = [
                Design(label, self.target, design_text(d), d.stream.tobytes())
                for number, d in enumerate(dispatches)
                if number < DISPATCHES
                or d.configuration is not dispatches[number - 1].configuration
            ]
        return run(self, arguments, options)

    def on_target(**chosen: Any) -> Options:
        return current_options(**chosen | {"target": target.name, "device": "sim"})

    with (
        mock.patch.object(Executable, "run", recording),
        mock.patch("npuc.kernel.current_options", on_target),  # Whatever the program asks for.
        npu.options(target=target.name, device="sim"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        program()
    return [design for found in designs.values() for design in found]


def whole_library(target: Target) -> Design:
    """Too large for a core, but only Peano would mind."""
    names = list(tile_functions(target))
    with new_context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            emit_functions(names, target)
        lower_configuration(module.operation, names, target)
        return Design("tile functions", target, configuration_text(module.operation))


def judge(design: Design, aiecc: Tool, opt: Path | None) -> bool:
    try:
        llvm_ir, stream = acceptance.real_outputs(design.text, aiecc)
        problems = list(acceptance.core_problems(llvm_ir, design.target))
        if opt:
            after = acceptance.core_problems(acceptance.optimised(llvm_ir, opt), design.target)
            problems += (f"after opt -O1, {problem}" for problem in after)
        problems += filter(None, [acceptance.stream_difference(design.stream, stream)])
    except npu.NpuError as error:
        problems = [str(error)]
    report(
        design.name,
        design.target,
        problems,
        f", {len(design.stream):,} bytes" * bool(design.stream),
    )
    return not problems


def report(name: str, target: Target, problems: Sequence[str], detail: str = "") -> None:
    line = f"{'FAILED' if problems else 'accepted':<9} {target.name} {name}{detail}"
    print("\n    ".join([line, *problems]), file=sys.__stdout__, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of programs (default: all)")
    wanted = parser.parse_args().names or [""]
    aiecc, opt = find_aiecc(), acceptance.find_opt()
    if aiecc.path is None:
        print(f"aiecc is not on PATH, so nothing was checked. To get it: {aiecc.remedy}")
        return 1
    print(aiecc.describe())
    if opt is None:
        print(
            "There is no opt-21 or later on PATH, so the IR is checked only before LLVM's passes."
        )

    failures, verdicts = 0, []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for target in TARGETS.values():
            designs = [whole_library(target)] if any(p in "tile functions" for p in wanted) else []
            for name, program in programs():
                try:
                    if any(part in name for part in wanted):
                        designs += designs_of(name, program, target)
                except (npu.NpuError, ImportError, OSError) as error:
                    report(name, target, [str(error)])
                    failures += 1
                verdicts += [pool.submit(judge, design, aiecc, opt) for design in designs]
                designs = []
    accepted = sum(verdict.result() for verdict in verdicts)
    failures += len(verdicts) - accepted
    print(f"{accepted} designs accepted, {failures} failed. None has been through Peano.")
    return int(failures > 0 or not accepted)


if __name__ == "__main__":
    sys.exit(main())
