"""Which ops can be one step, and over which loops.

A step grows backwards from the value that it writes. Each axis of that value is a loop, and each
request for a value says which loop every axis of it follows. One loop may be sequential: the one
that reductions and products sum over. A product inside a softmax inside a product adds a loop that
tiles span whole, which is how attention becomes one step.
"""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from npuc.dialect import ops
from npuc.dialect.aie.size import PROGRAM_ROOM
from npuc.dialect.elementwise import FUNCTIONS
from npuc.dialect.mlir import ir
from npuc.dialect.routine import NO_LOOP, LoopKind
from npuc.dialect.target import NPU1
from npuc.dialect.tensors import Size, dtype, is_one, producer, shape, with_size
from npuc.passes.core.footprint import fits, smallest
from npuc.passes.core.library import elementwise_function
from npuc.passes.rewriting import same_block, users

# A wave has descriptors for this many operands, and a routine room for about this many calls.
MAX_LOADS = 10
MAX_WEIGHT = 44
MAX_PRODUCTS = 2
MAX_LARGE_FUNCTIONS = 3
LARGE_ROOM = PROGRAM_ROOM - 6 * 1024  # For those and the sequencer, so that any step fits a core.
ONE_TILE_OF_ROWS = 32  # With no more rows, a product meets its right operand about once.
MAX_HEAD = 256  # The longest axis that attention's tiles span whole.

SHARED = "several steps need it"
_SECOND_SUM = "its user sums along another axis, and a step has one such loop"
_REPEATED = "its user would compute it again for each of its own rows or columns"
_FOR_PRODUCT = "a product's operand is prepared again for each tile that it meets"
TURNED = "its user takes the product's rows and columns in another order"
_LONG_HEAD = f"attention fuses only for a static head size of at most {MAX_HEAD}"

LARGE_FUNCTIONS = {name for name, function in FUNCTIONS.items() if function.large}
SCALINGS = frozenset(("add", "sub", "mul", "div", "neg"))
WEIGHTS = {
    ops.MatmulOp: 6,
    ops.SoftmaxOp: 9,
    ops.ReduceOp: 2,
    ops.ElementwiseOp: 1,
    ops.CastOp: 1,
    ops.CorrelateOp: 5,
    ops.CumulateOp: 4,
}
ALONE = ops.GatherOp | ops.ScatterOp | ops.TopkOp | ops.ScanOp  # Each is a step by itself.
SOURCES = (ops.FullOp, ops.SplatOp, ops.IotaOp)
COMPUTED = (*WEIGHTS, *SOURCES, ops.BroadcastOp)

# What a requested value is for: the step's result, a softmax's scores, or a product's operand.
# `weights` is a left operand that has only been cast, and `packed` one that comes from memory.
Zone = Literal["result", "scores", "weights", "operand", "packed"]


class Request(NamedTuple):
    axes: tuple[int, ...]
    zone: Zone


class _Sum(NamedTuple):
    """How an op sums: over a loop that the step has, or with NO_LOOP over a new one."""

    size: Size
    loop: int = NO_LOOP
    kind: LoopKind = "sequential"
    matrix: tuple[int, int] | None = None  # Of the step's first product.


@dataclass
class StepLoop:
    size: Size
    kind: LoopKind


def is_layout(op: ir.OpView | None) -> bool:
    """Whether an op only changes which loop each axis follows."""
    if isinstance(op, ops.ReshapeOp):
        before, after = ([n for n in shape(v) if not is_one(n)] for v in (op.source, op.output))
        return len(before) == len(after) and all(map(same_size, before, after))
    return isinstance(op, ops.TransposeOp | ops.BroadcastOp)


def same_size(a: Size, b: Size) -> bool:
    return isinstance(a, int) == isinstance(b, int) and bool(a == b)


def tensor_inputs(op: ir.OpView) -> list[ir.Value]:
    return [value for value in op.inputs if isinstance(value.type, ir.RankedTensorType)]


def _is_generated(value: ir.Value, depth: int = 12) -> bool:
    """Whether a value needs no memory, like a constant or a mask, so any step may compute it."""
    op = producer(value)
    if isinstance(op, SOURCES):
        return True
    simple = is_layout(op) or isinstance(op, ops.CastOp | ops.ElementwiseOp)
    return simple and depth > 0 and all(_is_generated(v, depth - 2) for v in tensor_inputs(op))


def _is_stored(value: ir.Value) -> bool:
    """Whether a value lies in memory whatever is fused."""
    op = producer(value)
    return (
        _is_stored(op.source) if op is not None and is_layout(op) else not isinstance(op, COMPUTED)
    )


def fit_together(large: set[str]) -> bool:
    """By the longer code of the two targets."""
    names = smallest(elementwise_function(fn, "f32") for fn in large)
    return len(large) < 2 or (len(large) <= MAX_LARGE_FUNCTIONS and fits(names, NPU1, LARGE_ROOM))


def is_cheap(op: ir.OpView) -> bool:
    """Whether computing an op again in each step that needs it beats storing it."""
    cast = isinstance(op, ops.CastOp) and _is_stored(op.source)
    return cast or is_layout(op) or _is_generated(op.results[0])


class StepSpace:
    """The step that ends in `root`. Values in `cut` stay outside it, each for its reason.

    `order` numbers the ops' results as they stand in the text. With `whole`, the ops are known to
    be one step, so no limit applies.
    """

    def __init__(
        self,
        root: ir.Value,
        order: Mapping[ir.Value, int],
        cut: Mapping[ir.Value, str] | None = None,
        whole: bool = False,
    ) -> None:
        self.root, self._whole = root, whole
        self.loops = [StepLoop(size, "parallel") for size in shape(root)]
        self.root_request = Request(tuple(range(len(self.loops))), "result")
        self.members: list[ir.OpView] = []  # Users before producers.
        self.leaves: dict[ir.Value, list[Request]] = {}
        self.reasons: dict[ir.Value, str] = dict(cut or {})  # Why computed values stay outside.
        self._summed: dict[ir.Value, int] = {}  # The loop that each such member sums over.
        self._matrix: tuple[int, int] | None = None  # The loops of a product's rows and columns.
        self._consumed: set[ir.Value] = set()  # Values that nothing outside the step needs.
        self._pending = {root: [self.root_request]}
        queue = [(-order.get(root, 0), 0, root)]
        pushed = 0
        while queue:
            value = heapq.heappop(queue)[2]
            requests, op = self._pending.pop(value), producer(value)
            fusible = op is not None and (isinstance(op, COMPUTED) or is_layout(op))
            if fusible and value not in self.reasons:
                verdict = self._objection(op, requests) or self._summing(op, requests[0])
                if isinstance(verdict, str):
                    self.reasons[value] = verdict
                else:
                    self._join(op, verdict)
            if not fusible or value in self.reasons:
                self.leaves[value] = requests
                continue
            for operand, request in (p for r in requests for p in self.operand_requests(op, r)):
                if operand not in self._pending:
                    pushed += 1
                    heapq.heappush(queue, (-order.get(operand, 0), pushed, operand))
                if request not in self._pending.setdefault(operand, []):
                    self._pending[operand].append(request)

    @property
    def sequential(self) -> int:
        return next((i for i, loop in enumerate(self.loops) if loop.kind == "sequential"), NO_LOOP)

    @property
    def matrix(self) -> tuple[int, int] | None:
        return self._matrix

    def summed(self, op: ir.OpView) -> int:
        return self._summed[op.results[0]]

    def operand_requests(self, op: ir.OpView, request: Request) -> list[tuple[ir.Value, Request]]:
        axes, zone = request
        inputs = tensor_inputs(op)
        if isinstance(op, ops.TransposeOp):
            order = list(op.permutation)
            axes = tuple(axes[order.index(axis)] for axis in range(len(axes)))
        elif isinstance(op, ops.BroadcastOp):
            axes = _without_ones(axes, op.source)
        elif isinstance(op, ops.ReshapeOp):
            kept = iter(a for a, n in zip(axes, shape(op.output), strict=True) if not is_one(n))
            axes = tuple(NO_LOOP if is_one(size) else next(kept) for size in shape(op.source))
        elif isinstance(op, ops.CorrelateOp):
            taps = with_size(axes, op.axis.value, self.summed(op))
            asked = [axes, *(_without_ones(taps, weights) for weights in inputs[1:])]
            return [
                (value, Request(each, "packed")) for value, each in zip(inputs, asked, strict=True)
            ]
        elif isinstance(op, ops.ReduceOp | ops.SoftmaxOp | ops.CumulateOp):
            axis = op.axis.value
            axes = (*axes[:axis], self.summed(op), *axes[axis + 1 :])
            zone = "scores" if zone == "weights" else zone
        elif isinstance(op, ops.MatmulOp):
            return self._product_requests(op, request)
        elif zone == "weights" and not (isinstance(op, ops.CastOp) and _is_float(op.source)):
            zone = "operand"
        return [(value, Request(axes, zone)) for value in inputs]

    def _product_requests(self, op: ir.OpView, request: Request) -> list[tuple[ir.Value, Request]]:
        assert self._matrix is not None
        rows, columns = self._matrix
        columns = columns if request.zone == "result" else self.sequential
        batch, summed = request.axes[:-2], self.summed(op)
        zone: Zone = "packed" if dtype(op.lhs).kind == dtype(op.rhs).kind == "int" else "operand"
        left = "weights" if zone == "operand" and request.zone == "result" else zone
        return [
            (op.lhs, Request((*_without_ones(batch, op.lhs), rows, summed), left)),
            (op.rhs, Request((*_without_ones(batch, op.rhs), summed, columns), zone)),
        ]

    def _is_private(self, op: ir.OpView) -> bool:
        """Whether nothing outside the step needs the op."""
        return bool(op.results[0] == self.root) or (
            all(user.results and user.results[0] in self._consumed for user in users(op.results[0]))
            and same_block(op, producer(self.root))
        )

    def _objection(self, op: ir.OpView, requests: list[Request]) -> str | None:
        """Why the op cannot join the step, whatever its loops are."""
        value, zones = op.results[0], {request.zone for request in requests}
        if isinstance(op, ops.CastOp) and dtype(op.source).kind == "block" and value != self.root:
            return "micro-tiles fix both axes of a tile, which only a product can allow"
        if not self._whole and not isinstance(op, SOURCES):
            if not is_cheap(op) and not self._is_private(op):
                return SHARED if same_block(op, producer(self.root)) else "a loop uses it"
            if not is_cheap(op) and len(requests) > 1:
                return "its user needs it along several orders of axes"
            if not self._has_room(op, len(requests)):
                return "its user's step has all the operands or the code that it has room for"
            once, often = (
                all(map(self._is_met_once, requests)),
                any(map(self._is_met_often, requests)),
            )
            if not _suits(op, zones, once, often):
                return _FOR_PRODUCT
        if "packed" in zones and (not is_layout(op) or isinstance(op, ops.BroadcastOp)):
            return "an integer product or a window takes its operands from memory"
        return None

    def _summing(self, op: ir.OpView, request: Request) -> _Sum | str | None:
        """How the op would sum in this step, or why it cannot. None if it does not sum."""
        sums = ops.MatmulOp | ops.ReduceOp | ops.SoftmaxOp | ops.CorrelateOp | ops.CumulateOp
        if not isinstance(op, sums):
            return None
        if any(isinstance(member, ops.CorrelateOp | ops.CumulateOp) for member in self.members):
            return "a step with a window or a running sum has no other sum before that"
        if isinstance(op, ops.CorrelateOp | ops.CumulateOp):
            return self._sliding_sum(op, request)
        if isinstance(op, ops.MatmulOp):
            return self._product_sum(op, request)
        return self._reduction_sum(op, request)

    def _sliding_sum(self, op: ir.OpView, request: Request) -> _Sum | str:
        """The taps of a window may be summed further, over a loop that the result lacks."""
        own = request.axes[op.axis.value]
        if request.zone != "result" or self._matrix is not None:
            return _FOR_PRODUCT
        if self._missing(request.axes):
            return _REPEATED
        if isinstance(op, ops.CumulateOp):
            alone = self.sequential == NO_LOOP
            return _Sum(shape(op.source)[op.axis.value], own) if alone else _SECOND_SUM
        further = [loop for loop in self._summed.values() if loop in request.axes and loop != own]
        if (
            len(further) != len(self._summed)
            or further[1:]
            or set(further) & set(self.root_request.axes)
        ):
            return _SECOND_SUM
        return _Sum(op.taps.value, kind="whole")

    def _join(self, op: ir.OpView, sum_: _Sum | None) -> None:
        if self._is_private(op):
            self._consumed.add(op.results[0])
        self.members.append(op)
        if sum_ is None:
            return
        if sum_.matrix is not None:
            rows, columns = (self._new_loop(1) if a == NO_LOOP else a for a in sum_.matrix)
            self._matrix = rows, columns
        loop = self._new_loop(sum_.size) if sum_.loop == NO_LOOP else sum_.loop
        self.loops[loop].kind = sum_.kind
        self._summed[op.results[0]] = loop

    def _has_room(self, op: ir.OpView, copies: int) -> bool:
        if is_layout(op) or op.results[0] == self.root:
            return True
        members = [*self.members, op]
        large = {m.fn.value for m in members if isinstance(m, ops.ElementwiseOp)} & LARGE_FUNCTIONS
        waiting = {**self.leaves, **self._pending}
        loads = sum(len(r) for value, r in waiting.items() if not _is_constant(value))
        loads += copies * sum(not _is_constant(value) for value in set(tensor_inputs(op)))
        weight = sum(
            WEIGHTS.get(type(member), 0.4 * isinstance(member, SOURCES)) for member in members
        )
        return fit_together(large) and loads <= MAX_LOADS and weight <= MAX_WEIGHT

    def _is_met_once(self, request: Request) -> bool:
        """Whether it is for the right operand of a product with few rows."""
        if self._matrix is None:
            return False
        rows = self._matrix[0]
        size, others = self.loops[rows].size, set(request.axes) - {rows, NO_LOOP}
        return isinstance(size, int) and size <= ONE_TILE_OF_ROWS and len(others) >= 2

    def _is_met_often(self, request: Request) -> bool:
        """Whether it is for the left operand of a product with more columns than a head has."""
        if self._matrix is None or self._matrix[1] in request.axes:
            return False
        return not _is_short(self.loops[self._matrix[1]].size)

    def _missing(self, axes: tuple[int, ...]) -> list[int]:
        """Parallel loops along which a value would be computed again and again."""
        return [
            number
            for number, loop in enumerate(self.loops)
            if loop.kind == "parallel" and number not in axes and not is_one(loop.size)
        ]

    def _sum_over(self, size: Size, loop: int = NO_LOOP) -> _Sum | str:
        """Over `loop`, or any loop of this size, as the step's one sequential loop."""
        if self.sequential == NO_LOOP:
            return _Sum(size, loop)
        same = loop in (NO_LOOP, self.sequential)
        if same and same_size(self.loops[self.sequential].size, size):
            return _Sum(size, self.sequential)
        return _SECOND_SUM

    def _new_loop(self, size: Size) -> int:
        self.loops.append(StepLoop(size, "parallel"))
        return len(self.loops) - 1

    def _reduction_sum(self, op: ir.OpView, request: Request) -> _Sum | str:
        axis, missing = op.axis.value, self._missing(request.axes)
        size, own = shape(op.source)[axis], request.axes[axis]
        if request.zone == "weights" and isinstance(op, ops.SoftmaxOp):
            assert self._matrix is not None
            if not _is_short(self.loops[self._matrix[1]].size):
                return _LONG_HEAD
            if self._products > 1 or own != self.sequential:
                return _SECOND_SUM
            return self._sum_over(size, own)
        if request.zone != "result" or self._matrix is not None:
            return "a step with a product has no other reduction"
        is_softmax = isinstance(op, ops.SoftmaxOp)
        others = request.axes[:axis] + request.axes[axis + 1 :] if is_softmax else request.axes
        if self.sequential != NO_LOOP and self.sequential in others:
            return _SECOND_SUM
        if is_softmax:
            return _REPEATED if missing else self._sum_over(size, own)
        if not missing:
            return self._sum_over(size)
        broadcast_back = len(missing) == 1 and same_size(self.loops[missing[0]].size, size)
        if self.sequential == NO_LOOP and broadcast_back:
            return self._sum_over(size, missing[0])
        return _REPEATED

    @property
    def _products(self) -> int:
        return sum(isinstance(member, ops.MatmulOp) for member in self.members)

    def _product_sum(self, op: ir.OpView, request: Request) -> _Sum | str:
        size, (rows, columns) = shape(op.lhs)[-1], request.axes[-2:]
        if self._products >= MAX_PRODUCTS:
            return f"a step has at most {MAX_PRODUCTS} products"
        if request.zone == "scores":
            assert self._matrix is not None
            if not all(map(self._follows, (rows, columns), (self._matrix[0], self.sequential))):
                return TURNED
            return _Sum(size, kind="whole") if _is_short(size) else _LONG_HEAD
        if request.zone != "result":
            return _FOR_PRODUCT
        if self._missing(request.axes):
            return _REPEATED
        if self._matrix is not None:
            if any(isinstance(member, ops.SoftmaxOp) for member in self.members):
                return _SECOND_SUM
            aligned = all(map(self._follows, (rows, columns), self._matrix))
            return self._sum_over(size) if aligned else TURNED
        if self.sequential != NO_LOOP:
            return "a reduction of a product's result needs a step of its own"
        last = [i for i, n in enumerate(shape(self.root)) if not is_one(n)][-1:]
        if not (is_one(shape(op.output)[-1]) or [columns] == last):
            return TURNED
        return _Sum(size, matrix=(rows, columns))

    def _follows(self, axis: int, loop: int) -> bool:
        trivial = axis == NO_LOOP or is_one(self.loops[axis].size)
        return axis == loop or (trivial and is_one(self.loops[loop].size))


def _suits(op: ir.OpView, zones: set[Zone], met_once: bool, met_often: bool) -> bool:
    """A product's operand is prepared again for each tile that it meets, so that must be cheap."""
    if not isinstance(op, ops.ElementwiseOp) or not zones & {"weights", "operand"}:
        return True
    full = [v for v in op.inputs if not isinstance(producer(v), (*SOURCES, ops.BroadcastOp))]
    batched = len(shape(op.output)) > 2 and not met_often
    return (batched or met_once) and op.fn.value in SCALINGS and len(full) <= 1


def _is_constant(value: ir.Value) -> bool:
    op = producer(value)
    return _is_constant(op.source) if op is not None and is_layout(op) else isinstance(op, SOURCES)


def _is_float(value: ir.Value) -> bool:
    return dtype(value).kind == "float"


def _is_short(size: Size) -> bool:
    return isinstance(size, int) and 0 < size <= MAX_HEAD


def _without_ones(axes: tuple[int, ...], value: ir.Value) -> tuple[int, ...]:
    return tuple(
        NO_LOOP if is_one(size) else a for a, size in zip(axes, shape(value), strict=False)
    )
