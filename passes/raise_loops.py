"""Raises independent loops into the launches inside them, from their index arithmetic.

An integer in a loop is *affine* if it is `first + trip * stride`. Sums, and products by what does
not vary, keep that form. A `min`, a `max` or a comparison keeps it for as many trips as it goes the
same way as in the first. So a loop is peeled: the trips until one of those would turn become an
`npu.forall`, and the rest stay a loop.

    for i in loop(0, n, 8):                  count = n // 8
        rows = min(8, n - i)                 forall(count): work(moving(0, trip, 8), rows=8)
        work(i, rows)                        for i in loop(8 * count, n, 8): ...

Any other integer, such as an element of a tensor, is *tabled*: the call works out its value for
every trip at once. It may say where to read, and where one launch writes: the call then checks that
the trips write apart, and otherwise traces them in order.
"""

from collections.abc import Iterator
from functools import reduce

from npuc.dialect import ops, tensors
from npuc.dialect.evaluation.control import INTEGER_OPS, steady
from npuc.dialect.mlir import arith, func, ir
from npuc.dialect.ops.base import is_index
from npuc.dialect.ops.steps import SCATTERS_ATTRIBUTE, ForallOp, LaunchOp, MovingOp, SteadyOp
from npuc.dialect.tensors import Size, constant_of, index, producer
from npuc.passes.base import Pass, Upstream
from npuc.passes.outline import kernel_functions, step_functions
from npuc.passes.rewriting import before, blocks_of, erase_dead_code, walk
from npuc.passes.scan_space import result_shapes
from npuc.passes.sizes import choose, compare, equal, fold
from npuc.passes.spread_loops import INDEPENDENT

MOST_OPS = 2000  # In a loop's body. Peeling doubles it, at each level of a nest.
_Predicate = arith.CmpIPredicate
# A comparison of a and b can turn only where a - b reaches one of these from below.
THRESHOLDS = {
    **dict.fromkeys((_Predicate.slt, _Predicate.sge), (0,)),
    **dict.fromkeys((_Predicate.sle, _Predicate.sgt), (1,)),
    **dict.fromkeys((_Predicate.eq, _Predicate.ne), (0, 1)),
}


class RaiseLoops(Pass):
    """Make the regular trips of an independent loop one more parallel loop of its launches."""

    name = "npu-raise-loops"

    def run(self, module: ir.Module) -> None:
        steps = {step.name.value: step for step in step_functions(module)}
        for kernel in kernel_functions(module):
            if any(isinstance(op, ForallOp) for op in walk(kernel.entry_block)):
                continue  # The pass has run before.
            if loops := list(_candidates(kernel.entry_block)):
                for loop in loops:
                    _raise(loop, steps)
                erase_dead_code(kernel.entry_block)
                Upstream("cse").run(module)


def _candidates(block: ir.Block) -> Iterator[ops.LoopOp]:
    """The innermost first."""
    for op in block.operations:
        for inner in blocks_of(op):
            yield from _candidates(inner)
        if isinstance(op, ops.LoopOp) and INDEPENDENT in op.attributes and not op.carried:
            yield op


class _NotAffine(Exception):
    pass


def _raise(loop: ops.LoopOp, steps: dict[str, func.FuncOp]) -> None:
    if len(list(walk(loop.body))) > MOST_OPS:
        return
    with before(loop):
        copy = loop.operation.clone().opview
    with before(copy):
        peeling = _Peeling(copy, steps)
        try:
            count = peeling.regular_trips()
        except _NotAffine:
            count = 0
        if constant_of(count) != 0:
            peeling.build(count)
    copy.erase()
    if constant_of(count) == 0:
        return
    if equal(peeling.trips, count):
        loop.erase()
        return
    with before(loop):
        loop.operands[0] = index(fold("addi", loop.start, fold("muli", count, loop.step)))


class _Peeling:
    """Builds, in front of a loop, the strides of its affine integers and the count of its regular
    trips. The loop is a copy, whose ops `build` takes.
    """

    def __init__(self, loop: ops.LoopOp, steps: dict[str, func.FuncOp]) -> None:
        self._loop, self._steps, self._body = loop, steps, list(walk(loop.body))
        arguments = (a for op in self._body for block in blocks_of(op) for a in block.arguments)
        self._inside = {*arguments, *(result for op in self._body for result in op.results)}
        self._firsts: dict[ir.Value, Size] = {loop.induction: loop.start}
        self._strides: dict[ir.Value, Size] = {loop.induction: loop.step}
        self._still: dict[Size, None] = {}  # The strides that have to be 0.
        self._tabled: set[ir.Value] = set()
        self._scatters = False
        self._moving: list[tuple[ir.OpView, int]] = []  # The operands that need each trip's value.
        reach = fold("addi", fold("subi", loop.stop, loop.start), fold("subi", loop.step, 1))
        self.trips = fold("maxsi", fold("floordivsi", reach, fold("maxsi", loop.step, 1)), 0)
        self._count = self.trips

    def regular_trips(self) -> Size:
        writes: dict[ir.Value, list[LaunchOp]] = {}
        for op in self._body:
            if op.name.startswith("arith.") or isinstance(op, MovingOp | SteadyOp):
                self._follow(op)
                continue
            self._use(op)
            if isinstance(op, LaunchOp) and op.buffer not in self._inside:
                writes.setdefault(op.buffer, []).append(op)
        for stride in self._still:
            self._count = choose(compare(_Predicate.eq, stride, 0), self._count, 0)
        for launches in writes.values():
            if all(self._tabled.isdisjoint(op.offsets) for op in launches):
                self._count = choose(self._write_apart(launches), self._count, 0)
            elif len(launches) == 1:
                self._scatters = True
            else:
                raise _NotAffine
        return self._count

    def build(self, count: Size) -> None:
        forall = ir.Operation.create(ForallOp.OPERATION_NAME, [], [index(count)], regions=1)
        if self._loop.label:
            forall.attributes["name"] = self._loop.attributes["name"]
        if self._scatters:
            forall.attributes[SCATTERS_ATTRIBUTE] = ir.UnitAttr.get()
        block = forall.regions[0].blocks.append(ir.IndexType.get())
        for op, position in self._moving:
            value = op.operands[position]
            with before(op):
                operands = [value, block.arguments[0], index(self._strides[value])]
                moving = ir.Operation.create(MovingOp.OPERATION_NAME, [value.type], operands)
            op.operands[position] = moving.result
        self._loop.induction.replace_all_uses_with(self._loop.start)
        for op in list(self._loop.body.operations):
            block.append(op)

    def _stride(self, value: ir.Value) -> Size:
        return self._strides.get(value, 0)

    def _first(self, value: ir.Value) -> Size:
        """The value in the first trip. It is built in front of the loop, which may have no trip."""
        if value not in self._firsts and value in self._inside:
            op = producer(value)
            if op is None or not op.name.startswith("arith.") or _may_divide_by_zero(op):
                raise _NotAffine
            operands = [self._first(operand) for operand in op.operands]
            if isinstance(op, arith.ConstantOp):
                self._firsts[value] = int(op.value.value)
            elif isinstance(op, arith.CmpIOp):
                self._firsts[value] = compare(_Predicate(op.predicate.value), *operands)
            elif isinstance(op, arith.SelectOp) and is_index(value):
                self._firsts[value] = choose(*operands)
            elif op.name in INTEGER_OPS and len(operands) == 2:
                self._firsts[value] = fold(op.name.removeprefix("arith."), *operands)
            else:
                raise _NotAffine
        return self._firsts.get(value, value)

    def _follow(self, op: ir.OpView) -> None:
        """Finds the stride of an integer op's result, or that it is tabled."""
        if self._tabled.isdisjoint(op.operands):
            try:
                if any(operand in self._strides for operand in op.operands):
                    stride = self._result_stride(op)
                    self._strides.update({} if constant_of(stride) == 0 else {op.result: stride})
                return
            except _NotAffine:
                pass
        self._tabled.add(op.result)
        self._moving += [(op, n) for n, value in enumerate(op.operands) if value in self._strides]

    def _result_stride(self, op: ir.OpView) -> Size:
        strides, name = [self._stride(value) for value in op.operands], op.name.partition(".")[2]
        if name in ("addi", "subi"):
            return fold(name, *strides)
        if name == "muli" and not all(value in self._strides for value in op.operands):
            varying, factor = sorted(op.operands, key=lambda value: value not in self._strides)
            return fold(name, self._stride(varying), self._first(factor))
        if name == "select":
            return choose(self._first(op.condition), *strides[1:])
        if isinstance(op, MovingOp) and op.stride not in self._strides:
            return strides[0]
        if name not in ("minsi", "maxsi", "cmpi"):
            raise _NotAffine
        rate = fold("subi", *strides)
        if constant_of(rate) == 0:
            return 0 if name == "cmpi" else strides[0]
        gap = fold("subi", *map(self._first, op.operands))
        if name == "cmpi":
            for threshold in THRESHOLDS[_Predicate(op.predicate.value)]:
                self._until_sign_turns(fold("subi", gap, threshold), rate)
            return 0
        # At a tie, the one is taken that stays ahead.
        lead = choose(compare(_Predicate.eq, gap, 0), rate, gap)
        a_is_less = compare(_Predicate.slt, lead, 0)
        self._until_sign_turns(choose(a_is_less, fold("subi", gap, 1), gap), rate)
        return choose(a_is_less, *(strides if name == "minsi" else strides[::-1]))

    def _until_sign_turns(self, first: Size, stride: Size) -> None:
        """Keeps the trips in which `first + trip * stride` is negative only if `first` is."""
        known = [constant_of(each) for each in (self._count, first, stride)]
        if None not in known:
            self._count = steady(*known)  # type: ignore[arg-type]
        elif known[2] != 0:
            operands = [index(each) for each in (self._count, first, stride)]
            self._count = ir.Operation.create(
                SteadyOp.OPERATION_NAME, [operands[0].type], operands
            ).result

    def _use(self, op: ir.OpView) -> None:
        """An affine integer may be a place. As a size, a bound or a scalar it has to stand
        still.
        """
        places: range = range(0)
        if isinstance(op, ops.ViewOp | LaunchOp):
            places = range(1, 1 + len(op.offsets))
        elif isinstance(op, ops.ElementOp | ops.RequireOp | ops.YieldOp):
            places = range(len(op.operands))
        elif isinstance(op, ops.LoopOp):
            places = range(3, len(op.operands))
            self._tabled.update(op.carried)
        if isinstance(op, ops.ElementOp | ops.LoopOp):
            self._tabled.update(op.results)
        for position, value in enumerate(op.operands):
            if value in self._strides and position in places:
                self._moving.append((op, position))
            elif value in self._strides:
                self._still[self._strides[value]] = None

    def _write_apart(self, launches: list[LaunchOp]) -> Size:
        """Whether, along some axis, all that a trip writes lies before what the next one does."""
        apart: Size = 0
        for axis in range(len(launches[0].offsets)):
            try:
                starts = [self._first(op.offsets[axis]) for op in launches]
                ends = [self._end(op, axis, at) for op, at in zip(launches, starts, strict=True)]
            except _NotAffine:
                continue
            stride, *others = (self._stride(op.offsets[axis]) for op in launches)
            low, high = (
                reduce(lambda a, b, name=name: fold(name, a, b), values)  # type: ignore[misc]
                for name, values in (("minsi", starts), ("maxsi", ends))
            )
            holds = compare(_Predicate.sge, stride, fold("maxsi", fold("subi", high, low), 1))
            for other in others:
                holds = fold("andi", holds, compare(_Predicate.eq, other, stride))
            apart = fold("ori", apart, holds)
        return apart

    def _end(self, launch: LaunchOp, axis: int, start: Size) -> Size:
        function = self._steps[launch.step.value]
        result = list(function.entry_block.operations)[-1].operands[0]
        op = producer(result)
        size = (tensors.shape(result) if op is None else result_shapes(op)[0])[axis]
        if not isinstance(size, int):
            size = self._first(launch.arguments[list(function.arguments).index(size)])
        step = launch.steps[axis]
        return fold("addi", start, fold("subi", fold("muli", size, step), step - 1))


def _may_divide_by_zero(op: ir.OpView) -> bool:
    return isinstance(op, arith.FloorDivSIOp) and not constant_of(op.rhs)
