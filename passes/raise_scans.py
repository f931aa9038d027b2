"""Turns a loop that carries tensors into one op, whose state then stays in the cores.

What each trip reads of a tensor becomes a sequence, and what each writes is stacked:

    for t in loop(n):                      ys, h = scan(h, x) { (h, x_t):
        h = a * h + x[t]             ->        h = a * h + x_t; yield h, h }
        y[t] = h                           y[0:n] = ys

A loop that does more than that, or whose tiles would not fit a core, is left as it is.
"""

from contextlib import suppress

from npuc.dialect import ops, tensors
from npuc.dialect.dtypes import f32, i32
from npuc.dialect.evaluation.control import MAX_LOOP_ITERATIONS
from npuc.dialect.mlir import arith, ir
from npuc.dialect.ops.base import is_tensor
from npuc.dialect.tensors import Size, constant_of, dtype, index, is_one, producer, shape, with_size
from npuc.dialect.types import tensor_type
from npuc.passes.axes import expand
from npuc.passes.base import Pass
from npuc.passes.rewriting import before, erase_dead_code, users, walk
from npuc.passes.scan_space import ScanSpace
from npuc.passes.sizes import fold
from npuc.passes.step_space import is_layout
from npuc.passes.trips import Trips, Unsuitable


class RaiseScans(Pass):
    """Make a loop that carries tensors one step, where its trips only compute on tiles."""

    name = "npu-raise-scans"

    def run(self, module: ir.Module) -> None:
        for loop in reversed([op for op in walk(module.body) if isinstance(op, ops.LoopOp)]):
            with suppress(Unsuitable), before(loop):
                _Scan(Trips(loop)).replace_loop()
        erase_dead_code(module.body)


class _Scan:
    """The body is built in a block of its own, which the op takes once its inputs are known."""

    def __init__(self, trips: Trips) -> None:
        self._trips, self._loop, self._count = trips, trips.loop, trips.count()
        self._step = constant_of(trips.loop.step) or 0
        self._writes = [op for op in trips.body if isinstance(op, ops.AssembleOp)]
        once = len({op.buffer for op in self._writes}) == len(self._writes)
        if self._step <= 0 or not once or constant_of(self._count) in (0, 1):
            raise Unsuitable
        self._outside = ir.InsertionPoint(trips.loop)
        self._inputs: dict[
            ir.Value, tuple[int, ir.Value]
        ] = {}  # By argument: its kind, and itself.
        self._inside: dict[ir.Value, ir.Value] = {}

    def replace_loop(self) -> None:
        holder = ir.Operation.create("builtin.module", regions=1)
        self._block = holder.regions[0].blocks.append()
        try:
            scan = self._built()
        finally:
            holder.erase()
        try:
            ScanSpace(scan)
        except Unsuitable:
            scan.erase()
            raise
        with before(self._loop):
            count, most = index(self._count), index(MAX_LOOP_ITERATIONS)
            within = arith.cmpi(arith.CmpIPredicate.sle, count, most)
            message = f"this loop has {{}} iterations, and the limit is {MAX_LOOP_ITERATIONS:,}"
            tensors.require(within, message, [count])
        trips, stacks = self._trips, list(scan.results)[: len(self._writes)]
        for write, stack, axis in zip(self._writes, stacks, scan.axes, strict=True):
            stack = tensors.sized(stack, self._stacked_shape(write, axis))
            steps = with_size(
                list(write.steps), axis, trips.slope(write.offsets[axis]) * self._step
            )
            tensors.assemble(stack, write.buffer, [trips.first(n) for n in write.offsets], steps)
        for number, last in zip(scan.kept, list(scan.results)[len(stacks) :], strict=True):
            self._loop.results[number].replace_all_uses_with(last)
        trips.keep_only_checks()
        self._loop.erase()

    def _built(self) -> ops.ScanOp:
        loop, axes = self._loop, [self._trips.moving_axis(op.offsets)[0] for op in self._writes]
        with ir.InsertionPoint(self._block):
            for carry, init in zip(loop.carried, loop.inits, strict=True):
                self._inside[carry] = self._argument(0, init, shape(init))
            outputs = [self._output(op, axis) for op, axis in zip(self._writes, axes, strict=True)]
            tensors.yield_([*outputs, *map(self._value, loop.yielded)])
        kept = [n for n, last in enumerate(loop.results) if users(last)] or [0]
        types = [
            tensor_type(self._stacked_shape(op, axis), dtype(op.source))
            for op, axis in zip(self._writes, axes, strict=True)
        ]
        arguments = sorted(self._inputs, key=lambda argument: self._inputs[argument][0])
        kinds, inputs = zip(*(self._inputs[argument] for argument in arguments), strict=True)
        scan = tensors.scan(
            self._count,
            inputs,
            [*types, *(loop.results[n].type for n in kept)],
            [argument.type for argument in arguments],
            carries=kinds.count(0),
            sequences=kinds.count(1),
            axes=axes,
            kept=kept,
        )
        for old, new in zip(arguments, scan.body.arguments, strict=True):
            old.replace_all_uses_with(new)
        for op in list(self._block.operations):
            scan.body.append(op)
        return scan

    def _stacked_shape(self, write: ops.AssembleOp, axis: int) -> tuple[Size, ...]:
        with self._outside:
            return with_size(
                [self._trips.steady(n) for n in shape(write.source)], axis, self._count
            )

    def _output(self, write: ops.AssembleOp, axis: int) -> ir.Value:
        value = self._value(write.source)
        if not is_one(shape(value)[axis]):
            raise Unsuitable
        return tensors.reshape(value, shape(value)[:axis] + shape(value)[axis + 1 :])

    def _argument(self, kind: int, given: ir.Value, sizes: tuple[Size, ...] = ()) -> ir.Value:
        """Kinds 0, 1 and 2 are carries, sequences and the rest."""
        type_ = tensor_type(sizes, dtype(given)) if is_tensor(given) else given.type
        if is_tensor(given) and dtype(given).kind == "block":
            raise Unsuitable
        argument = self._block.add_argument(type_, ir.Location.current)
        self._inputs[argument] = kind, given
        return tensors.sized(argument, [self._size(n) for n in sizes]) if sizes else argument

    def _size(self, size: Size) -> Size:
        return size if isinstance(size, int) else self._value(size)

    def _value(self, value: ir.Value) -> ir.Value:
        if value not in self._inside:
            self._inside[value] = self._made(value)
        return self._inside[value]

    def _made(self, value: ir.Value) -> ir.Value:
        trips, op = self._trips, producer(value)
        spread = isinstance(op, ops.FullOp | ops.BroadcastOp | ops.SplatOp)
        if not is_tensor(value) or not (trips.varies(value) or spread):
            with self._outside:
                given = trips.steady(value)
            return self._argument(2, given, shape(value) if is_tensor(value) else ())
        assert op is not None
        if isinstance(op, ops.ViewOp) and not trips.varies(op.source):
            with self._outside:
                sequence = self._sequence(op)
            return self._argument(1, sequence, shape(value))
        if isinstance(op, ops.SplatOp) and trips.varies(op.value):
            return self._counted(op)
        operands = [self._value(operand) for operand in op.operands]
        with op.location:
            if isinstance(op, ops.MatmulOp):
                return _by_lanes(operands[0], operands[1], op)
            if isinstance(op, ops.ReshapeOp) and not is_layout(op):
                raise Unsuitable
            copy = op.operation.clone()
        for position, operand in enumerate(operands):
            copy.operands[position] = operand
        return copy.results[list(op.results).index(value)]

    def _sequence(self, view: ops.ViewOp) -> ir.Value:
        trips = self._trips
        axis, slope = trips.moving_axis(view.offsets)
        sizes, step = [trips.steady(n) for n in shape(view.output)], slope * self._step
        dilation, last = view.steps[axis], fold("subi", self._count, 1)
        reach = fold("addi", fold("muli", fold("subi", sizes[axis], 1), dilation), 1)
        span = fold(
            "muli", fold("addi", fold("muli", last, step), reach), fold("minsi", self._count, 1)
        )
        offsets, steps = (
            [trips.first(n) for n in view.offsets],
            with_size(list(view.steps), axis, 1),
        )
        whole = tensors.view(
            trips.steady(view.source), offsets, with_size(sizes, axis, span), steps
        )
        windows = tensors.windows(whole, axis, self._count, sizes[axis], step, dilation)
        return tensors.transpose(windows, [axis, *with_size(range(len(sizes)), axis, len(sizes))])

    def _counted(self, splat: ops.SplatOp) -> ir.Value:
        """An integer that follows the trips, as a sequence."""
        trips, line, of = self._trips, [self._count], dtype(splat.output)
        with self._outside:
            stride = tensors.splat(trips.slope(splat.value) * self._step, line)
            moved = tensors.elementwise("mul", [tensors.iota(line, 0), stride])
            values = tensors.elementwise(
                "add", [moved, tensors.splat(trips.first(splat.value), line)]
            )
        result = [self._size(n) for n in shape(splat.output)]
        number = tensors.reshape(self._argument(1, values), [1] * len(result))
        return expand(number if of == i32 else tensors.cast(number, of), result)


def _by_lanes(lhs: ir.Value, rhs: ir.Value, op: ops.MatmulOp) -> ir.Value:
    """A product with a vector, or of two, as products of elements and their sum."""
    (*left, rows, depth), (*right, _, columns) = shape(lhs), shape(rhs)
    if not any(map(is_one, (rows, depth, columns))) or dtype(op.output).kind != "float":
        raise Unsuitable
    batch = [b if is_one(a) else a for a, b in zip(left, right, strict=True)]
    factors = [
        expand(tensors.reshape(x, sizes), (*batch, rows, depth, columns))
        for x, sizes in ((lhs, (*left, rows, depth, 1)), (rhs, (*right, 1, depth, columns)))
    ]
    factors = [x if dtype(x).kind == "float" else tensors.cast(x, f32) for x in factors]
    total = tensors.elementwise("mul", factors, dtype(op.output) if is_one(depth) else f32)
    if not is_one(depth):
        total = tensors.reduce("sum", total, len(batch) + 1, dtype(op.output))
    return tensors.reshape(total, (*batch, rows, columns))
