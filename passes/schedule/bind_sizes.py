"""Evaluates the stream program for given sizes, and opens a plan for each step at each shape."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from npuc.dialect.arguments import DIMS_ATTRIBUTE, NAME_ATTRIBUTE
from npuc.dialect.context import error_at, location_of
from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.dialect.evaluation.functions import entry_function
from npuc.dialect.evaluation.launches import Job
from npuc.dialect.evaluation.program import Requests, read_program, with_integers
from npuc.dialect.evaluation.tracer import Tracer
from npuc.dialect.evaluation.views import Storage, View, allocate
from npuc.dialect.mlir import func, ir
from npuc.dialect.plan_ir import build_plan, plan_ops
from npuc.dialect.plans import Request
from npuc.dialect.types import BufferType, dtype_of, static_shape
from npuc.passes.base import Pass


class BindSizes(Pass):
    """Open a plan for each step and shape that a call with the sizes of --dim launches."""

    name = "npu-bind-sizes"

    def __init__(self, sizes: Mapping[str, int]) -> None:
        """`sizes` has a value for each `Dim` and each `Index` of the kernel, by name."""
        self._sizes = sizes

    def run(self, module: ir.Module) -> None:
        if plan_ops(module):
            return
        program = read_program(module)
        tracer = Tracer(program, _NoData())
        tracer.trace(self._arguments(entry_function(module)))
        requests, counts = Requests(program, set()), Counter[Request]()
        first: dict[Request, Job] = {}
        for job in tracer.take_jobs():
            request = with_integers(requests.of(job), job)
            first.setdefault(request, job)
            counts[request] += 1
        with ir.InsertionPoint(module.body):
            for request, job in first.items():
                with location_of(job.location):
                    build_plan(request, len(job.launch.writes), counts[request])

    def _arguments(self, kernel: func.FuncOp) -> list[View | int]:
        names = [_names(kernel, number) for number in range(len(kernel.arguments))]
        known = list(dict.fromkeys(name for each in names for name in each))
        if unknown := self._sizes.keys() - known:
            listed = f"its sizes are {', '.join(known)}" if known else "all its sizes are static"
            raise NpuError(f"--dim names {min(unknown)}, which the kernel lacks; {listed}")
        if missing := [name for name in known if name not in self._sizes]:
            raise error_at(kernel, "give " + " ".join(f"--dim {name}=N" for name in missing))
        arguments: list[View | int] = []
        for value, own in zip(kernel.arguments, names, strict=True):
            given = [self._sizes[name] for name in own]
            if not isinstance(value.type, BufferType):
                arguments.append(given[0])
                continue
            if min(given, default=0) < 0:
                raise NpuError(f"{own[given.index(min(given))]} is a size, and cannot be negative")
            shape = [given.pop(0) if size is None else size for size in static_shape(value.type)]
            arguments.append(allocate(shape, dtype_of(value.type)))
        return arguments


class _NoData:
    """Every element that the program reads counts as 0."""

    def given(self, storage: Storage) -> Any:
        return None

    def elements(self, view: View) -> Array:
        return np.zeros(view.shape, view.dtype.numpy)


def _names(kernel: func.FuncOp, number: int) -> list[str]:
    """Of an integer argument, or of the dynamic sizes of a tensor."""
    attributes = kernel.arg_attrs[number] if "arg_attrs" in kernel.attributes else {}
    type_ = kernel.arguments[number].type
    name = attributes[NAME_ATTRIBUTE] if NAME_ATTRIBUTE in attributes else None  # noqa: SIM401
    name = name.value if isinstance(name, ir.StringAttr) else f"arg{number}"
    if not isinstance(type_, BufferType):
        return [name]
    axes = [axis for axis, size in enumerate(static_shape(type_)) if size is None]
    dims = attributes[DIMS_ATTRIBUTE] if DIMS_ATTRIBUTE in attributes else None  # noqa: SIM401
    given = list(dims) if isinstance(dims, ir.ArrayAttr) else []
    named = [each.value if isinstance(each, ir.StringAttr) else "" for each in given]
    named += [""] * len(axes)
    return [dim or f"{name}.{axis}" for axis, dim in zip(axes, named, strict=False)]
