"""A `.npu` file's kernels, and their IR as the annotations alone give it."""

import ast
import inspect
import os
from dataclasses import dataclass, replace

from npuc.compiler import limits
from npuc.compiler.elaborate.elaborator import Elaborator
from npuc.compiler.elaborate.environment import Environment, Function
from npuc.compiler.elaborate.program import elaborate
from npuc.compiler.frontend import text as frontend
from npuc.compiler.language.namespace import text_namespace
from npuc.compiler.symbolic.operators import RUN_TIME
from npuc.compiler.symbolic.scalars import describe
from npuc.dialect.arguments import (
    STATIC,
    Dim,
    Index,
    IndexPlaceholder,
    Tensor,
    TensorPlaceholder,
    TensorSpec,
)
from npuc.dialect.context import new_context, verify
from npuc.dialect.dtypes import DType, bool_
from npuc.dialect.errors import NpuError, SourceLocation
from npuc.dialect.mlir import ir
from npuc.dialect.structures import leaves
from npuc.dialect.text_files import read_text


@dataclass(frozen=True)
class SourceFile:
    """Each kernel's signature holds its annotations, as a Python function's does."""

    file: str
    kernels: dict[str, Function]

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "SourceFile":
        return SourceFile.parse(read_text(path, limits.MAX_SOURCE_BYTES), os.fspath(path))

    @staticmethod
    def parse(text: str, file: str) -> "SourceFile":
        declarations = frontend.parse(text, file)
        top = Environment(file, {}, Environment(file, text_namespace()))
        elaborator = Elaborator(top)
        kernels: dict[str, Function] = {}
        with new_context(), ir.Location.unknown(), elaborator.locating_errors():
            scratch = ir.Module.create()  # Takes the ops of a constant that turns out a tensor.
            with ir.InsertionPoint(scratch.body):
                for declaration in declarations:
                    with elaborator.at(declaration.node):
                        defined = _declare(elaborator, declaration.kind, declaration.node)
                    if declaration.kind == "kernel":
                        kernels |= defined
        return SourceFile(file, kernels)

    def kernel(self, name: str | None = None) -> Function:
        """The kernel of this name, or the only one."""
        names = ", ".join(self.kernels)
        if not self.kernels:
            raise NpuError(f"{self.file} has no kernel")
        if name is None and len(self.kernels) > 1:
            raise NpuError(f"{self.file} has several kernels; name one of {names}")
        if name is not None and name not in self.kernels:
            raise NpuError(f"{self.file} has no kernel {name!r}; it has {names}")
        return self.kernels[name or next(iter(self.kernels))]

    def module(self, name: str | None = None) -> ir.Module:
        """A kernel's IR. Each parameter needs a whole annotation or a default."""
        kernel = self.kernel(name)
        parameters = kernel.signature.parameters.values()
        arguments = {each.name: _stand_in(kernel, each) for each in parameters}
        module = elaborate(kernel, kernel.signature, arguments).module
        verify(module)
        return module


def _declare(elaborator: Elaborator, kind: str, node: ast.AST) -> dict[str, Function]:
    defined: dict[str, object]
    if isinstance(node, ast.Tuple):
        defined = {ast.unparse(name): Dim(ast.unparse(name)) for name in node.elts}
    elif isinstance(node, ast.Assign):
        value = elaborator.evaluate(node.value)
        if any(isinstance(leaf, RUN_TIME) for leaf in leaves(value)):
            raise NpuError("a constant cannot hold a tensor; make the tensor inside a kernel")
        defined = {ast.unparse(node.targets[0]): value}
    else:
        assert isinstance(node, ast.FunctionDef)
        function = elaborator.define(node.name, node)
        defined = {node.name: _annotated(elaborator, function) if kind == "kernel" else function}
    for name in defined.keys() & elaborator.environment.variables.keys():
        raise NpuError(f"{name} is defined twice")
    elaborator.environment.variables.update(defined)
    return {name: value for name, value in defined.items() if isinstance(value, Function)}


def _annotated(elaborator: Elaborator, function: Function) -> Function:
    parameters = []
    for node in function.node.args.args:
        parameter = function.signature.parameters[node.arg]
        if node.annotation is not None:
            with elaborator.at(node.annotation):
                parameter = parameter.replace(annotation=_annotation(elaborator, node.annotation))
        parameters.append(parameter)
    return replace(function, signature=inspect.Signature(parameters))


def _annotation(elaborator: Elaborator, node: ast.expr) -> object:
    if isinstance(node, ast.Subscript):
        element = elaborator.evaluate(node.value)
        if isinstance(element, DType) or element is Tensor:
            sizes = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            for size in sizes:
                if isinstance(size, ast.Name) and size.id not in elaborator.environment.names():
                    with elaborator.at(size):
                        raise NpuError(f"unknown size {size.id}; declare it with `dim {size.id}`")
            dims = [elaborator.evaluate(size) for size in sizes]
            return TensorSpec.checked(dims, None if element is Tensor else element)
    value = elaborator.evaluate(node)
    if value is bool_:
        return bool
    if isinstance(value, TensorSpec) or any(value is kind for kind in (int, float, Index, Tensor)):
        return value
    raise NpuError(
        f"a parameter's type is int, float, bool, Index or a tensor's, such as bf16[B, 64], "
        f"not {describe(value)}"
    )


def _stand_in(kernel: Function, parameter: inspect.Parameter) -> object:
    spec = parameter.annotation
    if spec is Index:
        return IndexPlaceholder(parameter.name)
    if isinstance(spec, TensorSpec) and spec.dtype and not {..., STATIC} & set(spec.dims):
        return TensorPlaceholder(parameter.name, spec.dtype, spec.fit(spec.dims) or ())
    if parameter.default is not parameter.empty:
        return parameter.default
    node = next(each for each in kernel.node.args.args if each.arg == parameter.name)
    raise NpuError(
        f"without arguments, {parameter.name} needs a whole type, like bf16[B, 64], or a default",
        SourceLocation(kernel.environment.file, node.lineno, node.col_offset + 1),
    )
