"""The routines of the ops that are steps by themselves: gathers, scatters, selections and scans."""

from dataclasses import replace

from npuc.dialect import ops
from npuc.dialect.context import error_at, source_location
from npuc.dialect.dtypes import DType, bool_, f32, i32, widest
from npuc.dialect.mlir import func, ir
from npuc.dialect.ops.base import is_tensor
from npuc.dialect.ops.indexed import WRAPS
from npuc.dialect.routine import NO_LOOP, Loop, LoopKind, Node, along, locate
from npuc.dialect.tensors import Size, dtype, is_one, producer, shape, with_size
from npuc.passes.scan_space import ScanSpace
from npuc.passes.trips import Unsuitable

FOLDS = {"sum": "add", "max": "maximum", "min": "minimum", "prod": "mul"}
Tiled = tuple[tuple[Loop, ...], tuple[Node, ...]]  # A routine's loops and stores.


def loop_of(step: func.FuncOp, kind: LoopKind, size: Size, roles: str = "") -> Loop:
    if isinstance(size, int):
        return Loop(kind, size, None, roles)
    return Loop(kind, 0, list(step.arguments).index(size), roles)


def tile_alone(op: ir.OpView, step: func.FuncOp) -> Tiled:
    tiler = _Tiler(step)
    loops, stores = getattr(tiler, op.name.removeprefix("npu."))(op)
    for store in stores:
        locate(store, source_location(op.location))
    return loops, stores


class _Tiler:
    def __init__(self, step: func.FuncOp) -> None:
        self._step, self._arguments = step, list(step.arguments)

    def gather(self, op: ops.GatherOp) -> Tiled:
        """Lanes follow the indices, and each row has its own row of the table."""
        axis, result = op.axis.value, shape(op.output)
        own, length = range(len(result)), shape(op.source)[axis]
        table = self._load(op.source, with_size(own, axis, len(own)), "mk")
        picked = Node("gather", table.dtype, "mn", (self._indices(op, own, "mn", length), table))
        loops = self._loops(result, ["n" if n == axis else "m" for n in own], length)
        return loops, (self._store(0, picked, table.dtype, own),)

    def scatter(self, op: ops.ScatterOp) -> Tiled:
        """Rows follow the places, and lanes the axes along which the indices stay the same."""
        axis, result = op.axis.value, shape(op.output)
        own = range(len(result))
        terms = with_size(own, axis, len(own))
        operands = self._indices(op, terms, "mk", result[axis]), self._load(op.source, terms, "kn")
        of = dtype(op.output)
        wide = widest(of)
        total = Node("scatter", wide, "mn", operands, loop=axis, fn=FOLDS[op.kind.value])
        roles = [
            "m" if n == axis else "n" * is_one(size) for n, size in enumerate(shape(op.indices))
        ]
        total = total if of == wide else Node("cast", of, "mn", (total,))
        return self._loops(result, roles, shape(op.source)[axis]), (self._store(0, total, of, own),)

    def topk(self, op: ops.TopkOp) -> Tiled:
        axis, result, of = op.axis.value, shape(op.values), dtype(op.source)
        own = range(len(result))
        keys = self._load(op.source, with_size(own, axis, len(own)), "mk")
        if of.kind == "float":
            keys = Node("map", i32, "mk", (keys,), fn="rank")
        labels = Node("iota", i32, "mk", loop=len(own))
        chosen = Node("select", i32, "md", (keys, labels), argument=op.k.value)
        values, indices = (Node("final", i32, "md", (chosen,), argument=n) for n in range(2))
        if of.kind == "float":
            values = Node("map", of, "md", (values,), fn="rank")
        loops = self._loops(result, ["m"] * len(own), shape(op.source)[axis])
        loops = with_size(loops, axis, replace(loops[axis], kind="whole", roles="d"))
        return loops, (self._store(0, values, of, own), self._store(1, indices, i32, own))

    def scan(self, op: ops.ScanOp) -> Tiled:
        try:
            space = ScanSpace(op)
        except Unsuitable:
            raise error_at(op, "no step can run this scan") from None
        outside = dict(zip(op.body.arguments, op.inputs, strict=True))
        frame, trip, carries = space.frame, len(space.sizes), op.carries.value
        nodes: dict[ir.Value, Node] = {}
        for number, (argument, given) in enumerate(outside.items()):
            if is_tensor(given):
                stepped = [trip] * (carries <= number < carries + op.sequences.value)
                load = self._load(given, (*stepped, *space.loops(argument)), frame)
                nodes[argument] = (
                    Node("carry", load.dtype, frame, (load,)) if number < carries else load
                )
        for inner in list(op.body.operations)[:-1]:
            nodes[inner.output] = self._in_scan(inner, nodes, outside, frame)
            locate(nodes[inner.output], source_location(inner.location))
        stores: list[Node] = []
        for value, axis in zip(op.yielded, op.axes, strict=False):
            loops = space.loops(value)
            stacked = (*loops[:axis], trip, *loops[axis:])
            stores.append(self._store(len(stores), nodes[value], dtype(value), stacked))
        state = list(op.body.arguments)[:carries]
        pairs = zip(state, op.yielded[len(stores) :], strict=True)
        update = Node(
            "update", f32, frame, tuple(n for a, b in pairs for n in (nodes[a], _apart(nodes[b])))
        )
        for number in op.kept:
            of = dtype(state[number])
            last = Node("final", of, frame, (update,), argument=number)
            stores.append(self._store(len(stores), last, of, space.loops(state[number])))
        every = [
            loop_of(self._step, "whole", size, "d")
            if number == space.whole
            else loop_of(self._step, "parallel", outside.get(size, size), frame.replace("d", ""))
            for number, size in enumerate(space.sizes)
        ]
        return (*every, loop_of(self._step, "ordered", op.count)), tuple(stores)

    def _in_scan(
        self,
        op: ir.OpView,
        nodes: dict[ir.Value, Node],
        outside: dict[ir.Value, ir.Value],
        frame: str,
    ) -> Node:
        of = dtype(op.output)
        if isinstance(op, ops.FullOp):
            return Node("constant", of, frame, value=float(op.scalar))
        if isinstance(op, ops.SplatOp):
            return Node("scalar", of, frame, argument=self._arguments.index(outside[op.value]))
        operands = tuple(nodes[value] for value in op.inputs)
        if isinstance(op, ops.ElementwiseOp):
            return Node("map", of, frame, operands, fn=op.fn.value)
        if isinstance(op, ops.ReduceOp) and not is_one(shape(op.source)[op.axis.value]):
            wide = of if of.kind == "float" else i32
            total = Node("reduce", wide, frame, operands, fn=FOLDS[op.kind.value], local=True)
            return total if wide == of else Node("cast", of, frame, (total,))
        converts = isinstance(op, ops.CastOp | ops.ReduceOp)
        return Node("cast", of, frame, operands) if converts else operands[0]

    def _loops(self, result: tuple[Size, ...], roles: list[str], summed: Size) -> tuple[Loop, ...]:
        parallel = (
            loop_of(self._step, "parallel", *pair) for pair in zip(result, roles, strict=True)
        )
        return (*parallel, loop_of(self._step, "sequential", summed, "k"))

    def _load(self, value: ir.Value, loops: tuple[int, ...] | range, frame: str) -> Node:
        op = producer(value)
        argument = self._arguments.index(op.source if isinstance(op, ops.SizedOp) else value)
        axes = (NO_LOOP if is_one(n) else loop for loop, n in zip(loops, shape(value), strict=True))
        return Node("load", dtype(value), frame, argument=argument, indexing=along(axes))

    def _store(self, number: int, value: Node, of: DType, loops: tuple[int, ...] | range) -> Node:
        return Node("store", of, value.frame, (value,), len(self._arguments) + number, along(loops))

    def _indices(
        self, op: ir.OpView, loops: tuple[int, ...] | range, frame: str, length: Size
    ) -> Node:
        indices = self._load(op.indices, loops, frame)
        if WRAPS not in op.attributes:
            return indices
        if isinstance(length, int):
            size = Node("constant", i32, frame, value=float(length))
        else:
            size = Node("scalar", i32, frame, argument=self._arguments.index(length))
        negative = Node("map", bool_, frame, (indices, Node("constant", i32, frame)), fn="lt")
        wrapped = Node("map", i32, frame, (indices, size), fn="add")
        return Node("map", i32, frame, (negative, wrapped, indices), fn="where")


def _apart(following: Node) -> Node:
    """A carry that goes to another is copied first, since the update writes them in turn."""
    source = following
    while source.op == "cast":
        (source,) = source.operands
    if source.op != "carry":
        return following
    return Node("map", following.dtype, following.frame, (following,), fn="copy")
