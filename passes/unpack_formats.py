"""Leaves block formats only where the cores can read them as they lie in memory.

That is a window of an argument which starts at a micro-tile, on its way into a product or a cast.
For any other use, the micro-tiles around it are first cast to f32, which holds every value exactly.
"""

from npuc.dialect import ops, tensors
from npuc.dialect.blocks import TILE, BlockFormat
from npuc.dialect.dtypes import f32
from npuc.dialect.mlir import arith, ir
from npuc.dialect.ops.base import is_tensor
from npuc.dialect.tensors import Size, constant_of, index, is_one, producer, shape
from npuc.dialect.types import BufferType, buffer_type, static_shape, tensor_type
from npuc.passes import sizes
from npuc.passes.base import Pass
from npuc.passes.outline import kernel_functions
from npuc.passes.rewriting import before, erase_dead_code, replace_uses, walk
from npuc.passes.step_space import is_layout


class UnpackFormats(Pass):
    """Cast tensors in block formats to f32 wherever whole micro-tiles cannot serve."""

    name = "npu-unpack-formats"

    def run(self, module: ir.Module) -> None:
        for kernel in kernel_functions(module):
            if any(map(_is_packed, kernel.arguments)):
                for op in walk(kernel.entry_block):
                    with before(op):
                        _legalize(op)
                erase_dead_code(kernel.entry_block)


def _legalize(op: ir.OpView) -> None:
    """Ops come in order, so a value that is still packed can be read as it lies."""
    packed = [n for n, value in enumerate(op.operands) if is_tensor(value) and _is_packed(value)]
    if isinstance(op, ops.ReadOp) and _is_packed(op.buffer):
        return
    if packed and isinstance(op, ops.ViewOp) and _is_stored(op.source):
        _align(op)
        return
    if packed and (isinstance(op, ops.CastOp) or _keeps_tiles(op)):
        return
    for position in packed:
        operand = op.operands[position]
        if not (isinstance(op, ops.MatmulOp) and _tiles_last(operand)):
            op.operands[position] = tensors.cast(operand, f32)
    carried = op.carried if isinstance(op, ops.LoopOp) else []
    for value in filter(_is_packed, (*op.results, *carried)):
        retyped = buffer_type if isinstance(value.type, BufferType) else tensor_type
        value.set_type(retyped(static_shape(value.type), f32))


def _is_packed(value: ir.Value) -> bool:
    shaped = is_tensor(value) or isinstance(value.type, BufferType)
    return shaped and isinstance(tensors.dtype(value), BlockFormat)


def _keeps_tiles(op: ir.OpView) -> bool:
    if isinstance(op, ops.ReshapeOp):
        return is_layout(op) or _is_stored(op.output)
    return isinstance(op, ops.TransposeOp)


def _is_stored(value: ir.Value) -> bool:
    """Whether the last two axes of a packed value are those of its micro-tiles."""
    op = producer(value)
    if not isinstance(op, ops.ReshapeOp):
        return isinstance(op, ops.ReadOp | ops.ViewOp)
    (*_, old_rows, old_columns), (*_, rows, columns) = (
        (1, 1, *shape(each)) for each in (op.source, op.output)
    )
    # Another strip of rows follows only where no view has cut one off.
    regrouped = isinstance(producer(op.source), ops.ReadOp) and all(map(_on_edge, (old_rows, rows)))
    same_rows = is_layout(op) and sizes.equal(old_rows, rows)
    return _is_stored(op.source) and sizes.equal(old_columns, columns) and (same_rows or regrouped)


def _tiles_last(value: ir.Value) -> bool:
    """Whether no batch axis of a product's operand runs within micro-tiles."""
    axes = [axis for axis, size in enumerate(shape(value)[:-2]) if not is_one(size)]
    while not _is_stored(value) and (op := producer(value)) is not None:
        if isinstance(op, ops.TransposeOp):
            axes = [op.permutation[axis] for axis in axes]
        else:
            new, old = (
                [axis for axis, size in enumerate(shape(each)) if not is_one(size)]
                for each in (op.output, op.source)
            )
            axes = [old[new.index(axis)] for axis in axes]
        value = op.source
    return all(axis < len(shape(value)) - 2 for axis in axes)


def _on_edge(offset: Size) -> bool:
    """Whether an integer is known to be a multiple of a micro-tile's side."""
    if isinstance(offset, int):
        return offset % TILE == 0
    if (known := constant_of(offset)) is not None:
        return _on_edge(known)
    op = producer(offset)
    if op is None:
        loop = offset.owner.owner.opview
        counts = isinstance(loop, ops.LoopOp) and offset == loop.induction
        return counts and _on_edge(loop.start) and _on_edge(loop.step)
    if isinstance(op, arith.MulIOp):
        return any(map(_on_edge, op.operands))
    closed = arith.AddIOp | arith.SubIOp | arith.MinSIOp | arith.MaxSIOp
    return isinstance(op, closed) and all(map(_on_edge, op.operands))


def _align(view: ops.ViewOp) -> None:
    """Cuts a view that starts or steps within micro-tiles from a cast of the whole ones."""
    source, result = shape(view.source), shape(view.output)
    outer = [list(view.offsets), list(result), list(view.steps)]
    offsets: list[Size] = [0] * len(result)
    steps = [1] * len(result)
    ragged = [
        axis
        for axis in range(len(result))[-2:]
        if view.steps[axis] != 1 or not _on_edge(view.offsets[axis])
    ]
    for axis in ragged:
        offset, step = view.offsets[axis], view.steps[axis]
        known = constant_of(offset)
        start = sizes.multiply(sizes.divide(offset if known is None else known, TILE), TILE)
        offsets[axis], steps[axis] = _less(offset, start), step
        # For one element this length is the same wherever it lies, so one plan serves every call.
        length = sizes.add(sizes.multiply(result[axis], step), TILE - step)
        cover = start, _clamped(length, _less(source[axis], start)), 1
        for values, value in zip(outer, cover, strict=True):
            values[axis] = value
    if ragged:
        wide = tensors.cast(tensors.view(view.source, *outer), f32)
        replace_uses(view, [tensors.view(wide, offsets, result, steps)])


def _less(a: Size, b: Size) -> Size:
    known = constant_of(b)
    return arith.subi(index(a), b) if known is None else sizes.add(a, -known)


def _clamped(length: Size, room: Size) -> Size:
    """An empty view may start past the end."""
    if isinstance(length, int) and isinstance(room, int):
        return max(0, min(length, room))
    return arith.maxsi(index(0), arith.minsi(index(length), index(room)))
