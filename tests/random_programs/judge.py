"""Runs a random kernel on the interpreter and on the simulator, and holds both to NumPy."""

import copy
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import npuc as npu
from random_programs.estimates import FORMATS, NUMPY, distance
from random_programs.programs import Call, Program

TARGETS = ("npu1", "npu2")


def load(program: Program, folder: Path) -> Any:
    """The kernel, through the front end that the seed picks."""
    as_text = program.seed // len(TARGETS) % 2 == 0
    path = folder / f"program_{program.seed}.{'npu' if as_text else 'py'}"
    path.write_text(program.text() if as_text else program.python(), encoding="utf-8")
    return npu.load(path).program if as_text else runpy.run_path(str(path))["program"]


def target_of(program: Program) -> str:
    return "npu2" if program.kind == "fast" else TARGETS[program.seed % len(TARGETS)]


def judge(program: Program, folder: Path) -> None:
    """Raise if anything is wrong. The first call is checked step by step as well."""
    kernel = load(program, folder)
    if program.is_refused:
        with pytest.raises(npu.NpuError, match="does not fit in i"):
            compare("interpreter", _packing(kernel.reference, program), program.calls[0])
        return
    for call in program.calls:
        compare("interpreter", _packing(kernel.reference, program), call)
    run = _OnDevice(kernel) if program.seed % 3 == 0 else kernel
    precision = "fast" if program.kind == "fast" else "exact"
    with npu.options(precision=precision), npu.profile() as profile:
        for number, call in enumerate(program.calls):
            with npu.options(target=target_of(program), device="sim", check=number == 0):
                compare("simulator", _packing(run, program), call)
    assert profile.compilations <= 1, "a dynamic size caused a compilation"


def _packing(run: Callable[..., Any], program: Program) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        pairs = zip(program.parameters, arguments, strict=True)
        return run(*(npu.quantize(x, p.dtype) if p.dtype in FORMATS else x for p, x in pairs))

    return call


class _OnDevice:
    """Calls a kernel on device tensors, which are used again while their shapes stay."""

    def __init__(self, kernel: npu.Kernel) -> None:
        self.kernel = kernel
        self.tensors: dict[int, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        arrays = {i: x for i, x in enumerate(arguments) if isinstance(x, np.ndarray)}
        for i, array in arrays.items():
            if i in self.tensors and self.tensors[i].shape == array.shape:
                self.tensors[i].assign(array)
            else:
                self.tensors[i] = npu.to_device(array)
        results = self.kernel(*(self.tensors.get(i, x) for i, x in enumerate(arguments)))
        for i, array in arrays.items():
            array[...] = self.tensors[i].numpy()
        return results


def compare(executor: str, run: Callable[..., Any], call: Call) -> None:
    arguments = copy.deepcopy(call.arguments)
    returned = run(*arguments)
    results = iter(returned if isinstance(returned, tuple | list) else [returned])
    for expected in call.expected:
        got = next(results) if expected.argument is None else arguments[expected.argument]
        value, error = expected.estimate
        assert got.dtype == NUMPY[expected.dtype], f"the {executor} gave {got.dtype}"
        assert got.shape == value.shape, f"the {executor} gave {got.shape}, not {value.shape}"
        with np.errstate(invalid="ignore"):  # The adder's NaNs are signalling ones.
            wrong = np.argwhere(~(distance(got.astype(np.float64), value) <= error * (1 + 1e-9)))
        if len(wrong):
            at = tuple(wrong[0].tolist())
            raise AssertionError(
                f"the {executor} has {len(wrong)} of {value.shape} wrong: "
                f"at {at}, {got[at]} is not {value[at]} within {error[at]:.3g}"
            )
    written = {expected.argument for expected in call.expected}
    for number, (after, given) in enumerate(zip(arguments, call.arguments, strict=True)):
        unchanged = number in written or not distance(np.float64(after), np.float64(given)).any()
        assert unchanged, f"the {executor} changed argument {number}"
