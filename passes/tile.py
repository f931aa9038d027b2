"""Writes each step as a routine: loops, and a graph of operations on two-dimensional tiles."""

from dataclasses import replace

from npuc.dialect import ops, records
from npuc.dialect.context import blamed, error_at, reported_at, source_location
from npuc.dialect.dtypes import DType, bf16, f32, i32
from npuc.dialect.mlir import func, ir
from npuc.dialect.ops.compute import PLAIN
from npuc.dialect.routine import NO_LOOP, Node, Routine, Term, along, ancestry, locate
from npuc.dialect.routine_ir import build_routine, routine_name, routine_ops
from npuc.dialect.schedule import Schedule
from npuc.dialect.tensors import dtype, is_one, producer, shape
from npuc.passes.base import Pass
from npuc.passes.outline import HINT_ATTRIBUTE, SCHEDULE_ATTRIBUTE, step_functions
from npuc.passes.step_space import ALONE, COMPUTED, Request, StepSpace, is_layout
from npuc.passes.tile_alone import FOLDS, Tiled, loop_of, tile_alone

FEW_TAPS = 49
MOST_ROWS = 64  # Of a work tile that spans a whole loop. Each row takes two vectors at least.


class TileSteps(Pass):
    """Give each step a routine of operations on tiles, whose sizes the call chooses."""

    name = "npu-tile"

    def run(self, module: ir.Module) -> None:
        existing = {op.sym_name.value for op in routine_ops(module)}
        for step in step_functions(module):
            if routine_name(step.name.value) not in existing:
                routine = _routine(step)
                with ir.InsertionPoint.after(step), step.location:
                    build_routine(routine)


def _routine(step: func.FuncOp) -> Routine:
    alone = [op for op in step.entry_block.operations if isinstance(op, ALONE)]
    with blamed(step):
        loops, stores = tile_alone(alone[0], step) if alone else _Tiler(step).tiled()
    hint = tuple(step.attributes[HINT_ATTRIBUTE]) if HINT_ATTRIBUTE in step.attributes else ()
    schedule = None
    if SCHEDULE_ATTRIBUTE in step.attributes:
        with reported_at(step, SCHEDULE_ATTRIBUTE):
            schedule = records.record_of(Schedule, step.attributes[SCHEDULE_ATTRIBUTE])
    return Routine(routine_name(step.name.value), loops, stores, (), hint, schedule)


class _Tiler:
    def __init__(self, step: func.FuncOp) -> None:
        self._step = step
        body = list(step.entry_block.operations)
        order = {result: number for number, op in enumerate(body) for result in op.results}
        self._space = StepSpace(body[-1].operands[0], order, whole=True)
        self._arguments = {value: number for number, value in enumerate(step.arguments)}
        self._nodes: dict[tuple[ir.Value, tuple[int, ...], str], Node] = {}
        self._lanes = NO_LOOP  # In a reduction down a tile's rows, the loop along them.
        self._window = next(
            (m for m in self._space.members if isinstance(m, ops.CorrelateOp)), None
        )
        self._window_loops: tuple[int | None, int] = None, NO_LOOP  # Its rows, if fixed, and lanes.

    def tiled(self) -> Tiled:
        space, step = self._space, self._step
        plain = space.matrix or space.sequential == NO_LOOP or self._window is not None
        frame = "mn" if plain else self._reduction_frame()
        value = self._node(space.root, space.root_request, frame)
        result, axes = len(self._arguments), space.root_request.axes
        store = Node(
            "store", dtype(space.root), frame, (value,), argument=result, indexing=along(axes)
        )
        locate(store, value.location or source_location(step.location))
        loops = zip(space.loops, self._roles(store), strict=True)
        return tuple(loop_of(step, loop.kind, loop.size, roles) for loop, roles in loops), (store,)

    def _reduction_frame(self) -> str:
        """Lanes follow the memory of the largest operand. A few taps are folded tile into tile."""
        space, summed = self._space, self._space.sequential
        loops = self._largest(space.root, space.root_request, summed)
        if any(isinstance(op, ops.CumulateOp) for op in space.members):
            long = [n for n, loop in enumerate(space.loops) if not is_one(loop.size)]
            self._lanes = [NO_LOOP, *(n for n in (*long, *loops) if n != summed)][-1]
            return "kn"
        self._lanes = (NO_LOOP, *loops)[-1]
        if self._lanes in (NO_LOOP, summed):
            return "mk"
        size, once = space.loops[summed].size, summed not in space.root_request.axes
        sums = sum(isinstance(op, ops.ReduceOp) for op in space.members)
        few = once and sums == 1 and isinstance(size, int) and size <= FEW_TAPS
        return "mn" if few and len(loops) > 3 else "kn"

    def _innermost(self, value: ir.Value, request: Request, summed: int) -> int:
        return (NO_LOOP, *self._largest(value, request, summed))[-1]

    def _largest(self, value: ir.Value, request: Request, summed: int) -> tuple[int, ...]:
        """The loops of the largest stored tensor that varies with `summed`, in their order."""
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
                    return request.axes[-2:-1]
                sizes = zip(request.axes, shape(value), strict=True)
                found.append(tuple(loop for loop, size in sizes if not is_one(size)))
        return max(found, key=len, default=())

    def _roles(self, store: Node) -> list[str]:
        space = self._space
        roles = [{"sequential": "k", "whole": "d"}.get(loop.kind, "") for loop in space.loops]
        parallel = {number for number, loop in enumerate(space.loops) if loop.kind == "parallel"}
        if space.matrix is None and store.frame == "mn":
            roles = ["" if role == "k" else role for role in roles]
        if self._window is not None:
            rows, lanes = self._window_loops
            rest = "m" if rows is None else ""
            given = dict.fromkeys(parallel, rest) | {rows: "m", lanes: "n"}
            return [given.get(n, role) for n, role in enumerate(roles)]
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
        if isinstance(op, ops.CorrelateOp):
            return self._correlation(op, request)
        operands = tuple(
            self._node(operand, asked, frame)
            for operand, asked in self._space.operand_requests(op, request)
        )
        if is_layout(op):
            return operands[0]
        if isinstance(op, ops.ReduceOp):
            if op.kind.value not in FOLDS:
                raise error_at(op, f"{op.kind.value} cannot be in a step; run npu-decompose first")
            return _as(
                Node("reduce", _wide(type_), frame, operands, fn=FOLDS[op.kind.value]), type_
            )
        if isinstance(op, ops.CumulateOp):
            return _as(
                Node("cumulate", _wide(type_), frame, operands, fn=FOLDS[op.kind.value]), type_
            )
        if isinstance(op, ops.SoftmaxOp):
            return Node("softmax", type_, frame, operands, fn=PLAIN * (PLAIN in op.attributes))
        if isinstance(op, ops.ElementwiseOp):
            return Node("map", type_, frame, operands, fn=op.fn.value)
        return Node("cast", type_, frame, operands)

    def _correlation(self, op: ops.CorrelateOp, request: Request) -> Node:
        """The halo lies along the lanes if its axis is the last, and else below the rows."""
        space, position = self._space, request.axes[op.axis.value]
        (x, asked), *weights = space.operand_requests(op, request)
        sized = zip(request.axes, shape(op.output), strict=True)
        lanes = [loop for loop, n in sized if not is_one(n) and loop != space.sequential][-1]
        self._window_loops = None if lanes == position else position, lanes
        load, tap = self._node(x, asked, "mn"), Term(space.summed(op), op.dilation.value)
        indexing = (
            t + (tap,) * (a == position) for t, a in zip(load.indexing, load.axes, strict=True)
        )
        factors = (self._node(*each, "md" if lanes == position else "dn") for each in weights)
        operands, type_ = (replace(load, indexing=tuple(indexing)), *factors), dtype(op.output)
        return _as(Node("window", _wide(type_), "mn", operands, fn=FOLDS[op.kind.value]), type_)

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


def _wide(type_: DType) -> DType:
    return i32 if type_.kind == "int" else type_


def _as(node: Node, type_: DType) -> Node:
    return node if node.dtype == type_ else Node("cast", type_, node.frame, (node,))


def _loops_of(node: Node) -> set[int]:
    return {loop for source in ancestry([node]) for loop in source.loops}
