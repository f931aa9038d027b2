"""Builders for the tensor-level ops, which work out result types and dynamic sizes.

They build at the current insertion point and location, and trust their caller: bad input shows
when the module is verified. A size or an offset is an int or an `index` value.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

from npuc.dialect import ops
from npuc.dialect.dtypes import DType, i32
from npuc.dialect.elementwise import FUNCTIONS
from npuc.dialect.mlir import arith, ir
from npuc.dialect.ops.base import ShapedOp
from npuc.dialect.ops.indexed import WRAPS
from npuc.dialect.types import (
    buffer_type,
    dtype_of,
    element_type,
    static_shape,
    tensor_type,
)

Size: TypeAlias = int | ir.Value
Shape: TypeAlias = tuple[Size, ...]
_Item = TypeVar("_Item")


def shape(value: ir.Value) -> Shape:
    """The sizes of a tensor, or of a buffer from `alloc`. Builds nothing."""
    static = static_shape(value.type)
    dynamic = static.count(None)
    if dynamic == 0:
        return static
    op = producer(value)
    if not isinstance(op, ShapedOp):
        raise ValueError(f"the sizes of this {value.type} are unknown: it needs npu.sized")
    sizes = iter(list(op.operands)[-dynamic:])
    return tuple(next(sizes) if size is None else size for size in static)


def dtype(value: ir.Value) -> DType:
    """The element type of a tensor or a buffer."""
    return dtype_of(value.type)


def producer(value: ir.Value) -> ir.OpView | None:
    """The op that gives a value, or None for a block argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.opview


def index(size: Size) -> ir.Value:
    """A size as an `index` value."""
    if not isinstance(size, int):
        return size
    type_ = ir.IndexType.get()
    attributes = {"value": ir.IntegerAttr.get(type_, size)}
    return ir.Operation.create("arith.constant", [type_], [], attributes).result


def constant_of(size: Size) -> int | None:
    """The number that a size is known to be, if any."""
    if isinstance(size, int):
        return size
    op = producer(size)
    return int(op.value.value) if isinstance(op, arith.ConstantOp) else None


def dim(buffer: ir.Value, axis: int) -> ir.Value:
    return _create(ops.DimOp, [ir.IndexType.get()], [buffer], axis=axis).result


def element(source: ir.Value, indices: Sequence[Size]) -> ir.Value:
    return _create(ops.ElementOp, [ir.IndexType.get()], [source, *map(index, indices)]).result


def require(condition: ir.Value, message: str, values: Sequence[Size] = ()) -> None:
    _create(ops.RequireOp, [], [condition, *map(index, values)], message=message)


def alloc(sizes: Sequence[Size], of: DType) -> ir.Value:
    return _create(ops.AllocOp, [buffer_type(sizes, of)], _dynamic(sizes)).result


def read(buffer: ir.Value, sizes: Sequence[Size] | None = None) -> ir.Value:
    """Without `sizes`, those of an argument's buffer are asked for with `npu.dim`."""
    if sizes is None and producer(buffer) is not None:
        sizes = shape(buffer)
    elif sizes is None:
        static = enumerate(static_shape(buffer.type))
        sizes = [dim(buffer, axis) if size is None else size for axis, size in static]
    return _tensor(ops.ReadOp, [buffer], sizes, dtype(buffer))


def assemble(
    source: ir.Value, buffer: ir.Value, offsets: Sequence[Size], steps: Sequence[int] | None = None
) -> None:
    operands = [source, buffer, *map(index, offsets)]
    _create(ops.AssembleOp, [], operands, steps=steps or [1] * len(offsets))


def view(
    source: ir.Value,
    offsets: Sequence[Size],
    sizes: Sequence[Size],
    steps: Sequence[int] | None = None,
) -> ir.Value:
    operands = [source, *map(index, offsets)]
    return _tensor(ops.ViewOp, operands, sizes, dtype(source), steps=steps or [1] * len(offsets))


def sized(source: ir.Value, sizes: Sequence[Size]) -> ir.Value:
    """Attach sizes to a carried tensor or a loop's result. A static tensor needs none."""
    return _tensor(ops.SizedOp, [source], sizes, dtype(source)) if _dynamic(sizes) else source


def reshape(source: ir.Value, sizes: Sequence[Size]) -> ir.Value:
    return _tensor(ops.ReshapeOp, [source], sizes, dtype(source))


def transpose(source: ir.Value, permutation: Sequence[int]) -> ir.Value:
    before = shape(source)
    sizes = [before[axis] for axis in permutation]
    return _tensor(ops.TransposeOp, [source], sizes, dtype(source), permutation=permutation)


def broadcast(source: ir.Value, sizes: Sequence[Size]) -> ir.Value:
    return _tensor(ops.BroadcastOp, [source], sizes, dtype(source))


def repeat(source: ir.Value, axis: int, count: int, size: Size | None = None) -> ir.Value:
    """`size` is the result's size along the axis, for a caller that already has it."""
    before = shape(source)
    if size is None:
        old = before[axis]
        size = old * count if isinstance(old, int) else arith.muli(old, index(count))
    sizes = with_size(before, axis, size)
    return _tensor(ops.RepeatOp, [source], sizes, dtype(source), axis=axis, count=count)


def concatenate(parts: Sequence[ir.Value], axis: int, size: Size | None = None) -> ir.Value:
    """`size` is the result's size along the axis, for a caller that already has it."""
    if size is None:
        size, *lengths = (shape(part)[axis] for part in parts)
        for length in lengths:
            static = isinstance(size, int) and isinstance(length, int)
            size = size + length if static else arith.addi(index(size), index(length))
    sizes = with_size(shape(parts[0]), axis, size)
    return _tensor(ops.ConcatenateOp, parts, sizes, dtype(parts[0]), axis=axis)


def take(source: ir.Value, indices: ir.Value, axis: int) -> ir.Value:
    sizes = with_size(shape(source), axis, shape(indices)[0])
    return _tensor(ops.TakeOp, [source, indices], sizes, dtype(source), axis=axis)


def windows(
    source: ir.Value, axis: int, count: Size, taps: Size, step: int = 1, dilation: int = 1
) -> ir.Value:
    sizes = (*with_size(shape(source), axis, count), taps)
    attributes = {"axis": axis, "step": step, "dilation": dilation}
    return _tensor(ops.WindowsOp, [source], sizes, dtype(source), **attributes)


def fold(source: ir.Value, axis: int, count: int) -> ir.Value:
    """Joins `count` static axes from `axis` on."""
    before = shape(source)
    sizes = (*before[:axis], math.prod(before[axis : axis + count]), *before[axis + count :])
    return _tensor(ops.FoldOp, [source], sizes, dtype(source), axis=axis)


def pages(source: ir.Value, indices: ir.Value, axis: int, sizes: Sequence[Size]) -> ir.Value:
    return _tensor(ops.PagesOp, [source, indices], sizes, dtype(source), axis=axis)


def pad(
    source: ir.Value,
    offsets: Sequence[Size],
    sizes: Sequence[Size],
    value: float = 0,
    steps: Sequence[int] | None = None,
) -> ir.Value:
    attributes = {"value": _number(value, dtype(source)), "steps": steps or [1] * len(sizes)}
    return _tensor(ops.PadOp, [source, *map(index, offsets)], sizes, dtype(source), **attributes)


def flip(source: ir.Value, axis: int) -> ir.Value:
    return _tensor(ops.FlipOp, [source], shape(source), dtype(source), axis=axis)


def convolution(
    source: ir.Value, weights: ir.Value, sizes: Sequence[Size], of: DType, **attributes: object
) -> ir.Value:
    return _tensor(ops.ConvolutionOp, [source, weights], sizes, of, **attributes)


def pool(source: ir.Value, sizes: Sequence[Size], of: DType, **attributes: object) -> ir.Value:
    return _tensor(ops.PoolOp, [source], sizes, of, **attributes)


def correlate(
    inputs: Sequence[ir.Value], axis: int, count: Size, of: DType, **attributes: object
) -> ir.Value:
    sizes = with_size(shape(inputs[0]), axis, count)
    return _tensor(ops.CorrelateOp, inputs, sizes, of, axis=axis, **attributes)


def cumulate(kind: str, source: ir.Value, axis: int, of: DType) -> ir.Value:
    return _tensor(ops.CumulateOp, [source], shape(source), of, kind=kind, axis=axis)


def require_indices(indices: ir.Value, length: Size, user: str) -> None:
    _create(ops.RequireIndicesOp, [], [indices, index(length)], user=user)


def gather(source: ir.Value, indices: ir.Value, axis: int, wraps: bool = True) -> ir.Value:
    sizes = with_size(_broadcast_sizes(source, indices), axis, shape(indices)[axis])
    flag = {WRAPS: ir.UnitAttr.get()} if wraps else {}
    return _tensor(ops.GatherOp, [source, indices], sizes, dtype(source), axis=axis, **flag)


def scatter(
    kind: str, source: ir.Value, indices: ir.Value, axis: int, length: Size, of: DType
) -> ir.Value:
    sizes = with_size(_broadcast_sizes(source, indices), axis, length)
    attributes = {"kind": kind, "axis": axis, WRAPS: ir.UnitAttr.get()}
    return _tensor(ops.ScatterOp, [source, indices], sizes, of, **attributes)


def _broadcast_sizes(first: ir.Value, second: ir.Value) -> Shape:
    return tuple(b if is_one(a) else a for a, b in zip(shape(first), shape(second), strict=True))


def full(sizes: Sequence[Size], value: float, of: DType) -> ir.Value:
    return _tensor(ops.FullOp, [], sizes, of, value=_number(value, of))


def _number(value: float, of: DType) -> ir.Attribute:
    if of.kind == "float":
        return ir.FloatAttr.get(element_type(of), float(value))
    if of.kind == "bool":
        return ir.BoolAttr.get(bool(value))
    return ir.IntegerAttr.get(element_type(of), int(value))


def splat(value: Size, sizes: Sequence[Size], of: DType = i32) -> ir.Value:
    return _tensor(ops.SplatOp, [index(value)], sizes, of)


def iota(sizes: Sequence[Size], axis: int) -> ir.Value:
    return _tensor(ops.IotaOp, [], sizes, i32, axis=axis)


def elementwise(fn: str, inputs: Sequence[ir.Value], of: DType | None = None) -> ir.Value:
    """By default the result has the inputs' type, or f32 or i32 if those differ."""
    of = of or FUNCTIONS[fn].result_dtype([dtype(value) for value in inputs])
    return _tensor(ops.ElementwiseOp, inputs, shape(inputs[0]), of, fn=fn)


def cast(source: ir.Value, to: DType) -> ir.Value:
    return _tensor(ops.CastOp, [source], shape(source), to)


def matmul(lhs: ir.Value, rhs: ir.Value, of: DType) -> ir.Value:
    left, right = shape(lhs), shape(rhs)
    batch = [b if is_one(a) else a for a, b in zip(left[:-2], right[:-2], strict=True)]
    return _tensor(ops.MatmulOp, [lhs, rhs], [*batch, left[-2], right[-1]], of)


def reduce(kind: str, source: ir.Value, axis: int, of: DType | None = None) -> ir.Value:
    """By default `argmax` gives i32, and the other kinds the source's type."""
    of = of or (i32 if kind == "argmax" else dtype(source))
    sizes = with_size(shape(source), axis, 1)
    return _tensor(ops.ReduceOp, [source], sizes, of, kind=kind, axis=axis)


def softmax(source: ir.Value, axis: int, of: DType | None = None) -> ir.Value:
    return _tensor(ops.SoftmaxOp, [source], shape(source), of or dtype(source), axis=axis)


def topk(source: ir.Value, k: int, axis: int, skip: int = 0) -> tuple[ir.Value, ir.Value]:
    sizes = with_size(shape(source), axis, k - skip)
    types = [tensor_type(sizes, dtype(source)), tensor_type(sizes, i32)]
    values, indices = _create(ops.TopkOp, types, [source, *_dynamic(sizes)], k=k, axis=axis).results
    return values, indices


def loop(
    start: Size, stop: Size, step: Size, inits: Sequence[ir.Value] = (), name: str = ""
) -> ops.LoopOp:
    """A loop with an empty body, which the caller fills and ends with `yield_`."""
    types = [value.type for value in inits]
    operands = [index(start), index(stop), index(step), *inits]
    attributes = {"name": ir.StringAttr.get(name)} if name else {}
    op: ops.LoopOp = ir.Operation.create("npu.loop", types, operands, attributes, regions=1).opview
    op.region.blocks.append(ir.IndexType.get(), *types)
    return op


def scan(
    count: Size,
    inputs: Sequence[ir.Value],
    results: Sequence[ir.Type],
    arguments: Sequence[ir.Type],
    **attributes: object,
) -> ops.ScanOp:
    """With an empty block, which has these `arguments`."""
    converted = {name: _attribute(value) for name, value in attributes.items()}
    operands = [index(count), *inputs]
    op: ops.ScanOp = ir.Operation.create("npu.scan", results, operands, converted, regions=1).opview
    op.region.blocks.append(*arguments)
    return op


def yield_(values: Sequence[ir.Value] = ()) -> None:
    _create(ops.YieldOp, [], values)


def tile_hint(vector: Sequence[int] = (), matrix: Sequence[int] = ()) -> None:
    _create(ops.TileHintOp, [], [], vector=vector, matrix=matrix)


def with_size(sizes: Sequence[_Item], axis: int, size: _Item) -> tuple[_Item, ...]:
    """A shape with the size along one axis replaced."""
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def _dynamic(sizes: Sequence[Size]) -> list[ir.Value]:
    return [size for size in sizes if not isinstance(size, int)]


def _tensor(
    op: type[ShapedOp],
    inputs: Sequence[ir.Value],
    sizes: Sequence[Size],
    of: DType,
    **attributes: object,
) -> ir.Value:
    return _create(op, [tensor_type(sizes, of)], [*inputs, *_dynamic(sizes)], **attributes).result


def _create(
    op: type[ir.OpView],
    results: Sequence[ir.Type],
    operands: Sequence[ir.Value],
    **attributes: object,
) -> ir.OpView:
    converted = {name: _attribute(value) for name, value in attributes.items()}
    return ir.Operation.create(op.OPERATION_NAME, list(results), list(operands), converted)


def _attribute(value: object) -> ir.Attribute:
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, list | tuple | range):
        return ir.DenseI64ArrayAttr.get(list(value))
    return value
