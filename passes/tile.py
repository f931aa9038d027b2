"""Writes each step as a routine: loops, and a graph of operations on two-dimensional tiles."""

from npuc.dialect import ops, records
from npuc.dialect.context import error_at, reported_at, source_location
from npuc.dialect.dtypes import DType, bf16, f32, i8, i32
from npuc.dialect.mlir import func, ir
from npuc.dialect.routine import NO_LOOP, Loop, Node, Routine, along, ancestry, locate
from npuc.dialect.routine_ir import build_routine, routine_name, routine_ops
from npuc.dialect.schedule import Schedule
from npuc.dialect.tensors import dtype, producer, shape
from npuc.passes.base import Pass
from npuc.passes.outline import HINT_ATTRIBUTE, SCHEDULE_ATTRIBUTE, step_functions
from npuc.passes.step_space import COMPUTED, Request, StepSpace, is_layout, is_one

FOLDS = {"sum": "add", "max": "maximum", "min": "minimum"}
MOST_ROWS = 64  # Of a work tile that spans a whole loop. Each row takes two vectors at least.


class TileSteps(Pass):
    """Give each step a routine of operations on tiles, whose sizes the call chooses."""

    name = "npu-tile"

    def run(self, module: ir.Module) -> None:
        existing = {op.sym_name.value for op in routine_ops(module)}
        for step in step_functions(module):
            if routine_name(step.name.value) not in existing:
                routine = _Tiler(step).routine()
                with ir.InsertionPoint.after(step), step.location:
                    build_routine(routine)


class _Tiler:
    def __init__(self, step: func.FuncOp) -> None:
        self._step = step
        body = list(step.entry_block.operations)
        order = {result: number for number, op in enumerate(body) for result in op.results}
        self._space = StepSpace(body[-1].operands[0], order, whole=True)
        self._arguments = {value: number for number, value in enumerate(step.arguments)}
        self._nodes: dict[tuple[ir.Value, tuple[int, ...], str], Node] = {}
        self._lanes = NO_LOOP  # In a reduction down a tile's rows, the loop along them.

    def routine(self) -> Routine:
        space, step = self._space, self._step
        frame = "mn" if space.matrix or space.sequential == NO_LOOP else self._reduction_frame()
        value = self._node(space.root, space.root_request, frame)
        result, axes = len(self._arguments), space.root_request.axes
        store = Node(
            "store", dtype(space.root), frame, (value,), argument=result, indexing=along(axes)
        )
        locate(store, value.location or source_location(step.location))
        loops = tuple(
            Loop(loop.kind, loop.size, None, roles)
            if isinstance(loop.size, int)
            else Loop(loop.kind, 0, self._arguments[loop.size], roles)
            for loop, roles in zip(space.loops, self._roles(store), strict=True)
        )
        hint = tuple(step.attributes[HINT_ATTRIBUTE]) if HINT_ATTRIBUTE in step.attributes else ()
        schedule = None
        if SCHEDULE_ATTRIBUTE in step.attributes:
            with reported_at(step, SCHEDULE_ATTRIBUTE):
                schedule = records.record_of(Schedule, step.attributes[SCHEDULE_ATTRIBUTE])
        return Routine(routine_name(step.name.value), loops, (store,), (), hint, schedule)

    def _reduction_frame(self) -> str:
        """Lanes follow the memory of the largest operand."""
        space = self._space
        self._lanes = self._innermost(space.root, space.root_request, space.sequential)
        return "mk" if self._lanes in (NO_LOOP, space.sequential) else "kn"

    def _innermost(self, value: ir.Value, request: Request, summed: int) -> int:
        """The loop along the last axis of the largest stored tensor that varies with `summed`."""
        found: list[tuple[int, ...]] = []
        seen = set()
        stack = [(value, request)]
        while stack:
            value, request = stack.pop()
            if (value, request) in seen:
                continue
            seen.add((value, request))
            if value not in self._space.leaves:
                stack += self._space.operand_requests(producer(value), request)
            elif summed in request.axes:
                if dtype(value).kind == "block":  # It is unpacked with its rows in the lanes.
                    return (NO_LOOP, *request.axes)[-2]
                sizes = zip(request.axes, shape(value), strict=True)
                found.append(tuple(loop for loop, size in sizes if not is_one(size)))
        largest = max(found, key=len, default=())
        return largest[-1] if largest else NO_LOOP

    def _roles(self, store: Node) -> list[str]:
        space = self._space
        roles = [{"sequential": "k", "whole": "d"}.get(loop.kind, "") for loop in space.loops]
        parallel = {number for number, loop in enumerate(space.loops) if loop.kind == "parallel"}
        if space.matrix is None:
            chosen = {"mn": parallel, "mk": parallel, "kn": {self._lanes}}[store.frame]
            return [store.frame.replace("k", "") if i in chosen else r for i, r in enumerate(roles)]
        # Any loop that only the left operands follow can be a product's rows: a group of heads.
        for node in ancestry([store]):
            if node.op == "contract":
                left, right = map(_loops_of, node.operands)
                parallel &= left - right
        for loop in parallel | {space.matrix[0]}:
            roles[loop] = "m"
        roles[space.matrix[1]] = "n"
        return roles

    def _node(self, value: ir.Value, request: Request, frame: str) -> Node:
        key = (value, request.axes, frame)
        if key not in self._nodes:
            node, op = self._build(value, request, frame), producer(value)
            if op is not None and value not in self._space.leaves:  # A load is where its user is.
                locate(node, source_location(op.location))
            self._nodes[key] = node
        return self._nodes[key]

    def _build(self, value: ir.Value, request: Request, frame: str) -> Node:
        op, type_ = producer(value), dtype(value)
        if value in self._space.leaves:
            source = op.source if isinstance(op, ops.SizedOp) else value
            if op is not None and source not in self._arguments:
                kind = (
                    "does not fit its step" if isinstance(op, COMPUTED) else "cannot be in a step"
                )
                raise error_at(
                    op, f"{op.operation.name} {kind}; run npu-decompose and npu-fuse first"
                )
            return Node(
                "load", type_, frame, argument=self._arguments[source], indexing=along(request.axes)
            )
        if isinstance(op, ops.FullOp):
            return Node("constant", type_, frame, value=float(op.scalar))
        if isinstance(op, ops.SplatOp):
            return Node("scalar", type_, frame, argument=self._arguments[op.value])
        if isinstance(op, ops.IotaOp):
            loop = request.axes[op.axis.value]
            return Node("constant" if loop == NO_LOOP else "iota", type_, frame, loop=loop)
        if isinstance(op, ops.MatmulOp):
            return self._product(op, request, frame)
        operands = tuple(
            self._node(operand, asked, frame)
            for operand, asked in self._space.operand_requests(op, request)
        )
        if is_layout(op):
            return operands[0]
        if isinstance(op, ops.ReduceOp):
            if op.kind.value not in FOLDS:
                raise error_at(op, f"{op.kind.value} cannot be in a step; run npu-decompose first")
            wide = i32 if type_ == i8 else type_
            return _as(Node("reduce", wide, frame, operands, fn=FOLDS[op.kind.value]), type_)
        if isinstance(op, ops.ElementwiseOp):
            return Node("map", type_, frame, operands, fn=op.fn.value)
        return Node("softmax" if isinstance(op, ops.SoftmaxOp) else "cast", type_, frame, operands)

    def _product(self, op: ops.MatmulOp, request: Request, frame: str) -> Node:
        """Each operand's tile lies as it does in memory, unless it would then be too tall."""
        summed = self._space.summed(op)
        depth = "k" if summed == self._space.sequential else "d"
        operands = []
        for role, (value, asked) in zip(
            frame, self._space.operand_requests(op, request), strict=True
        ):
            along_depth = self._innermost(value, asked, summed) in (summed, NO_LOOP)
            if asked.zone == "weights" and any(
                isinstance(m, ops.SoftmaxOp) for m in self._space.members
            ):
                along_depth = True
            operand = self._node(value, asked, role + depth if along_depth else depth + role)
            in_panels = (
                operand.op == "load"
                and role == "k"
                and dtype(op.operands[0]) == bf16 == operand.dtype
            )
            size = self._space.loops[summed].size if depth == "d" else 0
            if isinstance(size, int) and size > MOST_ROWS and not in_panels:
                operand = self._node(value, asked, role + depth)
            operands.append(operand)
        type_ = dtype(op.output)
        exact = all(operand.dtype.kind in ("int", "bool") for operand in operands)
        natural = i32 if exact else type_ if type_.kind == "float" else f32
        return _as(Node("contract", natural, frame, tuple(operands), local=depth == "d"), type_)


def _as(node: Node, type_: DType) -> Node:
    return node if node.dtype == type_ else Node("cast", type_, node.frame, (node,))


def _loops_of(node: Node) -> set[int]:
    return {loop for source in ancestry([node]) for loop in source.loops}
