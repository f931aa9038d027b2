"""Kernels as operators of `torch.library`, which torch can trace, export and compile."""

import inspect
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from npuc.dialect import ops, tensors
from npuc.dialect.arguments import Index, Tensor, TensorPlaceholder, TensorSpec
from npuc.dialect.context import parse_module
from npuc.dialect.errors import NpuError
from npuc.dialect.structures import leaves
from npuc.kernel import Kernel
from npuc.runtime.arguments.annotations import alternatives
from npuc.torch.values import example_of, kernel_dtype, torch_dtype

_SCALAR_TYPES = {Index: "SymInt", int: "int", float: "float", bool: "bool", str: "str"}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.floordivsi": operator.floordiv,
    "arith.minsi": torch.sym_min,
    "arith.maxsi": torch.sym_max,
}

_kernels: dict[str, Kernel] = {}  # By the name of the overload. It mirrors torch's own registry.


def custom_op(
    name: str, kernel: Kernel, *, returns: int = 1, mutates_args: Sequence[str] = ()
) -> Any:
    """Registers a kernel as `torch.ops.library.op`, for the name "library::op", and gives the op.

    `returns` is how many tensors it returns, and `mutates_args` names those that it writes into.

    A wrong declaration is an error. The schema follows from the annotations: `npu.Index` is a
    `SymInt`, and a parameter with neither an annotation nor a default is a tensor. The shapes for
    tracing come from the kernel's own IR, so its dynamic sizes stay dynamic in torch.
    """
    if not isinstance(kernel, Kernel):
        raise NpuError(f"custom_op takes a function under @npu.jit, not {kernel!r}")
    parameters = kernel.parameters.parameters
    for unknown in sorted({*mutates_args} - {*parameters}):
        raise NpuError(f"{kernel.__name__} has no parameter {unknown!r} to write into")
    declared = ", ".join(_declaration(each, mutates_args) for each in parameters.values())
    results = "Tensor" if returns == 1 else f"({', '.join(['Tensor'] * returns)})"

    overload = f"{name.replace('::', '.')}.default"

    def check(*args: Any) -> None:
        """torch takes the declaration on trust, and a wrong one gives wrong results."""
        signature = kernel.signature_for(*args)
        written = {signature.placeholders[position].name for position in signature.written}
        if written - {*mutates_args}:
            raise NpuError(f"{name} writes into {sorted(written)}; list them in mutates_args")
        count = sum(leaf is not None for leaf in leaves(signature.results))
        if count != returns:
            raise NpuError(f"{name} returns {count} tensors; register it with returns={count}")
        flat = _packed([leaf for leaf in leaves(signature.results) if leaf is not None])
        if flat != (tuple(r) if isinstance(r := signature.results, list) else r):
            _kernels.pop(overload, None)  # Inlined, its results would not be the operator's.

    def run(*args: Any) -> Any:
        check(*args)
        return _packed([leaf for leaf in leaves(kernel(*args)) if leaf is not None])

    def trace(*args: Any) -> Any:
        examples = [_example(value) for value in args]
        check(*examples)
        return _packed(_fake_results(kernel, args, examples))

    schema = f"({declared}) -> {results}"
    op = torch.library.custom_op(name, run, mutates_args=mutates_args, schema=schema)
    op.register_fake(trace)
    _kernels.pop(overload, None)
    if not mutates_args:
        _kernels[overload] = kernel
    return op


def inlined_kernel(overload: str) -> Kernel | None:
    """The kernel behind an operator, which the backend fuses with the operators around it."""
    return _kernels.get(overload)


def _declaration(parameter: inspect.Parameter, written: Sequence[str]) -> str:
    name, default = parameter.name, parameter.default
    if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
        raise NpuError(f"a custom op takes only plain parameters, and {name} is not one")
    kinds = [each for each in alternatives(parameter.annotation) if each is not types.NoneType]
    if not kinds:
        kinds = [type(default) if type(default) in _SCALAR_TYPES else Tensor]
    if all(each is Tensor or isinstance(each, TensorSpec) for each in kinds):
        kind = f"Tensor(a{written.index(name)}!)" if name in written else "Tensor"
    elif len(kinds) == 1 and kinds[0] in _SCALAR_TYPES:
        kind = _SCALAR_TYPES[kinds[0]]
    else:
        raise NpuError(f"a custom op takes tensors, numbers and strings, and {name} is none")
    optional = default is None or types.NoneType in alternatives(parameter.annotation)
    return f"{kind}{'?' * optional} {name}" + f"={default!r}" * (default is not parameter.empty)


def _packed(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


def _example(value: Any) -> Any:
    if isinstance(value, torch.Tensor):  # Its pages are never touched.
        return np.empty(tuple(map(example_of, value.shape)), kernel_dtype(value.dtype).numpy)
    return example_of(value) if isinstance(value, torch.SymInt) else value


def _fake_results(kernel: Kernel, args: Sequence[Any], examples: Sequence[Any]) -> list[Any]:
    """Tensors whose sizes are the kernel's own formulas, applied to torch's symbolic sizes."""
    bound = kernel.parameters.bind(*args)
    bound.apply_defaults()
    placeholders = kernel.signature_for(*examples).placeholders
    values = [bound.arguments[placeholder.name] for placeholder in placeholders]
    for placeholder, value in zip(placeholders, values, strict=True):
        if isinstance(placeholder, TensorPlaceholder):
            for wanted, size in zip(placeholder.shape, value.shape, strict=True):
                if isinstance(wanted, int):
                    int(size)  # Makes torch trace again for another size, as npuc compiles again.
    module = parse_module(kernel.ir(*examples))
    body = module.body.operations[0].entry_block
    known = dict(zip(body.arguments, values, strict=True))

    def evaluate(size: tensors.Size) -> Any:
        if (constant := tensors.constant_of(size)) is not None:
            return constant
        if size not in known:
            op = tensors.producer(size)
            assert op is not None
            if isinstance(op, ops.DimOp):
                known[size] = known[op.buffer].shape[op.axis.value]
            elif op.operation.name in _ARITHMETIC:
                known[size] = _ARITHMETIC[op.operation.name](*map(evaluate, op.operands))
            else:
                known[size] = torch.library.get_ctx().new_dynamic_size()
        return known[size]

    return [
        torch.empty([*map(evaluate, tensors.shape(each))], dtype=torch_dtype(tensors.dtype(each)))
        for each in list(body.operations)[-1].operands
    ]
