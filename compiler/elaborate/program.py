"""Elaborates a kernel, for one set of compile-time values, into a module with one function."""

import ast
import inspect
import types
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from npuc.compiler import spelt_out
from npuc.compiler.elaborate.elaborator import Elaborator
from npuc.compiler.elaborate.environment import Environment, Function
from npuc.compiler.symbolic import arithmetic
from npuc.compiler.symbolic.builder import Builder
from npuc.compiler.symbolic.captures import Captures
from npuc.compiler.symbolic.in_place import in_place_pairs
from npuc.compiler.symbolic.integers import Integer, Polynomial
from npuc.compiler.symbolic.operators import RUN_TIME
from npuc.compiler.symbolic.scalars import describe
from npuc.compiler.symbolic.tensor import Storage, Tensor, Window, load
from npuc.dialect import ops, tensors
from npuc.dialect.arguments import (
    DIMS_ATTRIBUTE,
    NAME_ATTRIBUTE,
    UNNAMED,
    IndexPlaceholder,
    ResultPlaceholder,
    TensorPlaceholder,
)
from npuc.dialect.context import recent_context
from npuc.dialect.dtypes import DType
from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import func, ir
from npuc.dialect.ops.schedule import ScheduleHintOp
from npuc.dialect.structures import leaves, map_leaves
from npuc.dialect.types import buffer_type

_PLACEHOLDERS = (TensorPlaceholder, IndexPlaceholder)
_EFFECTS = (
    ops.AssembleOp,
    ops.LoopOp,
    ops.RequireOp,
    ops.RequireIndicesOp,
    ops.TileHintOp,
    ScheduleHintOp,
    ops.YieldOp,
    func.ReturnOp,
)


@dataclass(frozen=True)
class Program:
    """An elaborated kernel. Arguments are numbered as the function takes them."""

    module: ir.Module
    results: object  # What the kernel returns, with a ResultPlaceholder for each tensor.
    written: frozenset[int]
    in_place: frozenset[tuple[int, int]]  # The (read, written) that may be one array.
    captures: Captures


def elaborate(
    definition: Function | types.FunctionType,
    parameters: inspect.Signature,
    arguments: Mapping[str, Any],
) -> Program:
    """`arguments` holds each parameter's value, with a placeholder for each tensor and each
    `Index`.
    """
    placeholders = [leaf for leaf in leaves(arguments) if isinstance(leaf, _PLACEHOLDERS)]
    elaborator = Elaborator(Environment(""))
    function, b = elaborator.function_of(definition), elaborator.b
    elaborator.environment = function.environment
    if isinstance(function.node, ast.FunctionDef):
        names = [name for name, value in arguments.items() if isinstance(value, TensorPlaceholder)]
        spelt_out.check_body(function.node.body, names, function.environment.file)
    with recent_context(), elaborator.locating_errors(), elaborator.at(function.node):
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            op = _declare(function.name, placeholders)
        block = op.add_entry_block()
        with ir.InsertionPoint(block):
            inputs = _inputs(b, placeholders, list(block.arguments))
            storages = [each.storage for each in inputs if isinstance(each, Tensor)]
            entry_reads = [tensors.read(each.buffer, b.sizes(each.shape)) for each in storages]
            pending = iter(inputs)
            values = map_leaves(
                lambda leaf: (
                    next(pending)
                    if isinstance(leaf, _PLACEHOLDERS)
                    else elaborator.captures.watch(leaf)
                ),
                arguments,
            )
            bound = inspect.BoundArguments(parameters, values)
            outputs: list[ir.Value] = []
            returned = elaborator.run(function, bound.args, bound.kwargs)
            with elaborator.at(function.node):
                results = map_leaves(lambda leaf: _result(b, leaf, outputs), returned)
                func.ReturnOp(outputs)
        type_ = ir.FunctionType.get(op.type.inputs, [output.type for output in outputs])
        op.attributes["function_type"] = ir.TypeAttr.get(type_)
        for storage, read in zip(storages, entry_reads, strict=True):
            if not storage.written:
                _share_reads(storage.buffer, read)
        _erase_unused(block)
    written = frozenset(s.argument for s in storages if s.written and s.argument is not None)
    if returned is None and not written and b.tensor_count and _is_straight(function.node):
        _warn_of_no_effect(function)
    return Program(module, results, written, in_place_pairs(b, b.accesses), elaborator.captures)


def _is_straight(node: ast.AST) -> bool:
    """Otherwise it may only be these compile-time values that leave the kernel nothing to do."""
    return not any(isinstance(each, ast.If | ast.For | ast.While) for each in ast.walk(node))


def _warn_of_no_effect(function: Function) -> None:
    text = (
        f"the kernel {function.name} returns nothing and writes into no argument; `out = ...` only "
        "rebinds a name, where `out[...] = ...` writes"
    )
    warnings.warn_explicit(text, RuntimeWarning, function.location.file, function.location.line)


def _declare(name: str, placeholders: list[TensorPlaceholder | IndexPlaceholder]) -> func.FuncOp:
    inputs = [
        buffer_type(placeholder.shape, placeholder.dtype)
        if isinstance(placeholder, TensorPlaceholder)
        else ir.IndexType.get()
        for placeholder in placeholders
    ]
    op = func.FuncOp(name, (inputs, []))
    if placeholders:
        op.arg_attrs = [ir.DictAttr.get(_names(placeholder)) for placeholder in placeholders]
    return op


def _names(placeholder: TensorPlaceholder | IndexPlaceholder) -> dict[str, ir.Attribute]:
    def text(name: str) -> ir.Attribute:
        return ir.StringAttr.get(name.encode(errors="backslashreplace").decode())

    dims = [size for size in getattr(placeholder, "shape", ()) if isinstance(size, str)]
    listed = ir.ArrayAttr.get([text("" if name == UNNAMED else name) for name in dims])
    return {NAME_ATTRIBUTE: text(placeholder.name), **({DIMS_ATTRIBUTE: listed} if dims else {})}


def _inputs(
    b: Builder, placeholders: list[TensorPlaceholder | IndexPlaceholder], values: list[ir.Value]
) -> list[Tensor | Polynomial]:
    """The arguments as the kernel sees them. A `Dim` is read from the first that has it."""
    dims: dict[str, Polynomial] = {}
    inputs: list[Tensor | Polynomial] = []
    for position, (placeholder, value) in enumerate(zip(placeholders, values, strict=True)):
        if isinstance(placeholder, IndexPlaceholder):
            inputs.append(b.adopt(value, placeholder.name))
            continue
        shape: list[Integer] = []
        for axis, size in enumerate(placeholder.shape):
            if isinstance(size, str) and (size == UNNAMED or size not in dims):
                name = f"{placeholder.name}.shape[{axis}]" if size == UNNAMED else size
                dims[size] = b.adopt(tensors.dim(value, axis), name)
                b.assume(b.le(0, dims[size]))
            shape.append(dims[size] if isinstance(size, str) else size)
        storage = Storage(
            placeholder.dtype, tuple(shape), b.current, buffer=value, argument=position
        )
        inputs.append(Tensor(storage, Window.whole(storage.shape), storage.shape))
    return inputs


def _result(b: Builder, leaf: object, outputs: list[ir.Value]) -> object:
    if isinstance(leaf, RUN_TIME):
        tensor = arithmetic.as_tensor(b, leaf)
        arithmetic.dtype_of(tensor)  # Refuses a block format.
        outputs.append(load(b, tensor))
        return ResultPlaceholder(len(outputs) - 1)
    if not isinstance(leaf, int | float | str | DType | None):
        raise NpuError(f"a kernel cannot return {describe(leaf)}")
    return leaf


def _share_reads(buffer: ir.Value, first: ir.Value) -> None:
    """An argument that is never written needs reading only once."""
    for user in [use.owner for use in buffer.uses]:
        if isinstance(user, ops.ReadOp) and user.output != first:
            user.output.replace_all_uses_with(first)


def _erase_unused(block: ir.Block) -> None:
    for op in reversed(list(block.operations)):
        if isinstance(op, ops.LoopOp):
            _erase_unused(op.body)
        if not isinstance(op, _EFFECTS) and not any(any(True for _ in r.uses) for r in op.results):
            op.erase()
