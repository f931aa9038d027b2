"""Chooses how each `take` and `flip` runs, for `npu-decompose`.

Long rows each get a descriptor, so the host has to know their indices. Short ones are picked in the
cores, as the whole table streams past. Pages that a product sums over are read where they lie.
"""

import math
from collections.abc import Callable

from npuc.dialect import ops, tensors
from npuc.dialect.dtypes import i32
from npuc.dialect.index_ranges import is_within, moves_as_rows, range_of
from npuc.dialect.mlir import arith, ir
from npuc.dialect.ops.indexed import WRAPS
from npuc.dialect.tensors import Size, dtype, index, is_one, shape, with_size
from npuc.passes import sizes
from npuc.passes.rewriting import before, erase_dead_code, replace_uses, users, walk
from npuc.passes.step_space import is_layout

SMALL_TABLE = 2**16  # Elements. Picking from so few is quicker than another dispatch.
SHORTEST_PAGE = 8


def lower_gathers(module: ir.Module) -> None:
    for op in [op for op in walk(module.body) if isinstance(op, ops.TakeOp | ops.FlipOp)]:
        with before(op):
            _take(op) if isinstance(op, ops.TakeOp) else _flip(op)
    for op in walk(module.body):
        if WRAPS in op.attributes and range_of(op.indices).low >= 0:
            del op.attributes[WRAPS]
    erase_dead_code(module.body)


def _take(op: ops.TakeOp) -> None:
    axis, table, count = op.axis.value, shape(op.source), shape(op.indices)[0]
    safe, unpacked = is_within(op.indices, table[axis]), dtype(op.source).kind != "block"
    small = all(isinstance(size, int) for size in table) and math.prod(table) <= SMALL_TABLE
    as_rows = is_one(count) or moves_as_rows(table[axis + 1 :], dtype(op.source))
    in_cores = unpacked and ((safe and small) or not as_rows)
    if not (safe and in_cores):
        tensors.require_indices(op.indices, table[axis], "take")
    if in_cores:
        places = tensors.reshape(op.indices, with_size([1] * len(table), axis, count))
        replace_uses(op, [tensors.gather(op.source, places, axis)])
    elif not (unpacked and _read_as_pages(op)):

        def place(trip: Size) -> Size:
            given = tensors.element(op.indices, [trip])
            negative = arith.cmpi(arith.CmpIPredicate.slt, given, index(0))
            return arith.select(negative, arith.addi(given, index(table[axis])), given)

        replace_uses(op, [_row_by_row(op, place, "take")])


def _flip(op: ops.FlipOp) -> None:
    axis, whole = op.axis.value, shape(op.source)
    last = sizes.add(whole[axis], -1)
    if moves_as_rows(whole[axis + 1 :], dtype(op.source)):
        replace_uses(op, [_row_by_row(op, lambda trip: sizes.fold("subi", last, trip), "flip")])
        return
    line = with_size([1] * len(whole), axis, whole[axis])
    end = tensors.full(line, last, i32) if isinstance(last, int) else tensors.splat(last, line)
    places = tensors.elementwise("sub", [end, tensors.iota(line, axis)])
    replace_uses(op, [tensors.gather(op.source, places, axis, wraps=False)])


def _row_by_row(op: ir.OpView, place: Callable[[Size], Size], name: str) -> ir.Value:
    axis, result = op.axis.value, shape(op.output)
    origin = [0] * len(result)

    def row(trip: Size) -> ir.Value:
        offsets = with_size(origin, axis, place(trip))
        return tensors.view(op.source, offsets, with_size(shape(op.source), axis, 1))

    if is_one(result[axis]):
        return row(0)
    buffer = tensors.alloc(result, dtype(op.output))
    loop = tensors.loop(0, result[axis], 1, name=name)
    with ir.InsertionPoint(loop.body):
        tensors.assemble(row(loop.induction), buffer, with_size(origin, axis, loop.induction))
        tensors.yield_()
    return tensors.read(buffer)


def _read_as_pages(take: ops.TakeOp) -> bool:
    """Where the taken axis is only joined with the one after it, on the way to a product."""
    value, order = take.output, list(range(take.output.type.rank))
    while len(found := users(value)) == 1 and isinstance(found[0], ops.TransposeOp):
        value, order = found[0].output, [order[n] for n in found[0].permutation]
    if len(found) != 1 or not isinstance(reshape := found[0], ops.ReshapeOp):
        return False
    axis, old, new = order.index(take.axis.value), shape(value), shape(reshape.output)
    page = (*old, 0)[axis + 1]
    others = [[n for n in each if not is_one(n)] for each in (old[:axis] + old[axis + 2 :], new)]
    place = sum(not is_one(n) for n in old[:axis])
    joined = others[1].pop(place) if place < len(others[1]) else None
    if joined is None or others[0] != others[1] or not _feeds_product(reshape.output):
        return False
    if not isinstance(page, int) or page < SHORTEST_PAGE:
        return False
    with before(reshape):
        source = tensors.transpose(take.source, order)
        pages = tensors.pages(source, take.indices, axis, (*old[:axis], joined, *old[axis + 2 :]))
        replace_uses(reshape, [tensors.reshape(pages, new)])
    return True


def _feeds_product(value: ir.Value) -> bool:
    user, *others = users(value) or [None]
    if others or user is None:
        return False
    passes_on = is_layout(user) or isinstance(user, ops.ViewOp | ops.CastOp | ops.RepeatOp)
    return isinstance(user, ops.MatmulOp) or (passes_on and _feeds_product(user.output))
