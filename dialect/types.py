# mypy: disable-error-code="call-arg, misc, name-defined"
"""The `npu` dialect and its types, and how dtypes and shapes are written in MLIR."""

from collections.abc import Sequence

from npuc.dialect.dtypes import DType
from npuc.dialect.formats import ELEMENT_TYPES
from npuc.dialect.mlir import PassManager, ext, ir

DYNAMIC_SIZE: int = ir.ShapedType.get_dynamic_size()

StaticShape = tuple[int | None, ...]
"""A shape as a type states it, with None for each dynamic size."""


class Npu(ext.Dialect, name="npu"):
    """Programs at every level, from the front end's output down to transfers."""

    _definition = ""

    @classmethod
    def _emit_module(cls) -> ir.Module:
        """Each context needs the dialect's IRDL, which is far quicker to parse than to build."""
        if not cls._definition:
            module = super()._emit_module()
            PassManager.parse("builtin.module(canonicalize,cse)").run(module.operation)
            cls._definition = str(module)
        return ir.Module.parse(cls._definition)


class BufferType(Npu.Type, name="buffer"):
    """`!npu.buffer<tensor<...>>`: mutable memory that holds a tensor."""

    contents: ir.RankedTensorType

    @property
    def tensor(self) -> ir.RankedTensorType:
        return ir.TypeAttr(self.contents).value


class BlockType(Npu.Type, name="block"):
    """`!npu.block<"q4_0">`: an element in one of the block formats of `formats`."""

    format: ir.StringAttr


def element_type(dtype: DType) -> ir.Type:
    return ir.Type.parse(dtype.mlir)


def tensor_type(shape: Sequence[object], dtype: DType) -> ir.RankedTensorType:
    """The type of a tensor. Every size that is not an int is dynamic."""
    sizes = [size if isinstance(size, int) else DYNAMIC_SIZE for size in shape]
    return ir.RankedTensorType.get(sizes, element_type(dtype))


def buffer_type(shape: Sequence[object], dtype: DType) -> BufferType:
    return BufferType.get(tensor_type(shape, dtype))  # type: ignore[no-any-return]


def contents_of(type_: ir.Type) -> ir.RankedTensorType:
    """A tensor type itself, or the tensor type that a buffer holds."""
    return type_.tensor if isinstance(type_, BufferType) else type_


def static_shape(type_: ir.Type) -> StaticShape:
    """The shape that a tensor or buffer type states."""
    return tuple(None if size == DYNAMIC_SIZE else size for size in contents_of(type_).shape)


def dtype_of(type_: ir.Type) -> DType:
    """The dtype of a tensor or buffer type. Raises KeyError if the language has no such dtype."""
    name = str(contents_of(type_).element_type)
    for dtype in ELEMENT_TYPES.values():
        if dtype.mlir == name:
            return dtype
    raise KeyError(name)
