"""Gives every example and library kernel, on both targets, to the real aiecc.

Each program is run on the simulator, from `aie.mlir` and from the LLVM IR that aiecc makes of it,
and the bits must agree. The first call of each kernel is also judged as a whole design. The
programs are `examples/*.py`, each kernel of `examples/*.npu`, a call of each name in `npuc.kernels`
(from accept_cases.py), some random programs, and all tile functions. Arguments select them by name.
"""

import argparse
import contextlib
import io
import runpy
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import fuzz
from accept_cases import CASES, LANGUAGE
from core_code import one_core

import npuc as npu
from npuc import cli
from npuc.dialect.target import TARGETS, Target
from npuc.executable import Executable, design_text
from npuc.passes.core.library import every_version
from npuc.runtime.devices import use_device
from npuc.runtime.devices.twin import TwinDevice
from npuc.runtime.installed.tools import find_aiecc
from npuc.runtime.options import Options, current_options
from npuc.runtime.toolchain import Tool, acceptance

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
    yield from ((f"language.{name}", case) for name, case in LANGUAGE.items())
    for seed in range(RANDOM_PROGRAMS):
        yield f"random.{seed}", partial(fuzz.run_once, seed)
    for path in sorted({*EXAMPLES.rglob("*.py")} - {*EXAMPLES.glob("torch_models/*")}):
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


def call_library(target: Target, device: TwinDevice) -> list[Design]:
    """On one core. They are far too large for it, but only Peano would mind."""
    loaded = one_core.configuration(target.name, tuple(every_version(target)))
    one_core.call_each(one_core.Bench(loaded, device))
    return [Design(f"{len(loaded.functions)} tile functions", target, loaded.text)]


def judge(design: Design, aiecc: Tool, opt: Path) -> bool:
    try:
        llvm_ir, stream = acceptance.real_outputs(design.text, aiecc)
        problems = list(acceptance.core_problems(acceptance.optimised(llvm_ir, opt), design.target))
        if not design.stream:
            problems = [problem for problem in problems if not problem.endswith(" is missing")]
        problems += filter(None, [acceptance.stream_difference(design.stream, stream)])
    except npu.NpuError as error:
        problems = [str(error)]
    size = f", {len(design.stream):,} bytes" * bool(design.stream)
    report(design.name, design.target, problems, size)
    return not problems


def report(name: str, target: Target, problems: Sequence[str], detail: str = "") -> None:
    line = f"{'FAILED' if problems else 'accepted':<9} {target.name} {name}{detail}"
    print("\n    ".join([line, *problems]), file=sys.__stdout__, flush=True)


def accept(target: Target, wanted: Sequence[str], aiecc: Tool, opt: Path) -> Counter[str]:
    device, counts = TwinDevice(aiecc, opt), Counter[str]()
    jobs = {"tile functions": partial(call_library, target, device)}
    jobs |= {name: partial(designs_of, name, program, target) for name, program in programs()}
    for name, job in jobs.items():
        try:
            with use_device(device):
                designs = job() if any(part in name for part in wanted) else []
            counts.update("accepted" if judge(each, aiecc, opt) else "failed" for each in designs)
        except (npu.NpuError, ImportError, OSError) as error:
            report(name, target, [str(error)])
            counts["failed"] += 1
    return counts + Counter(compared=device.compared)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of programs (default: all)")
    wanted = parser.parse_args().names or [""]
    aiecc, opt = find_aiecc(), acceptance.find_opt()
    if aiecc.path is None or opt is None:
        needed = f"aiecc ({aiecc.remedy})" if opt else "LLVM's opt-21 or later"
        print(f"Nothing was checked, since PATH lacks {needed}.")
        return 1
    print(aiecc.describe())
    with ProcessPoolExecutor(len(TARGETS)) as pool:
        job = partial(accept, wanted=wanted, aiecc=aiecc, opt=opt)
        counts = sum(pool.map(job, TARGETS.values()), Counter[str]())
    print(
        f"{counts['accepted']} designs accepted, {counts['failed']} failed. {counts['compared']} "
        "dispatches gave the same bits from mlir-aie's code. None has been through Peano."
    )
    return int(counts["failed"] > 0 or not counts["accepted"])


if __name__ == "__main__":
    sys.exit(main())
