"""Evaluates a stream program for one call. Tensors are views, and launches become jobs."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.evaluation.control import MAX_LOOP_ITERATIONS, Evaluation, Shape
from npuc.dialect.evaluation.elements import Elements, Host
from npuc.dialect.evaluation.functions import Op
from npuc.dialect.evaluation.integers import Integers, Irregular, Moving, Trip
from npuc.dialect.evaluation.launches import (
    Access,
    Box,
    Job,
    Launch,
    Paged,
    Scalar,
    StepRun,
    copy_routine,
    strides_along,
)
from npuc.dialect.evaluation.pages import are_adjacent, as_pages, first_of, sums_along_fold
from npuc.dialect.evaluation.program import Program
from npuc.dialect.evaluation.spreading import Iteration, spread
from npuc.dialect.evaluation.tape import Mismatch, Tracked
from npuc.dialect.evaluation.views import FOLDED, Storage, View, allocate
from npuc.dialect.ops.steps import APART_ATTRIBUTE, SCATTERS_ATTRIBUTE
from npuc.dialect.plans import INDEXED
from npuc.dialect.routine import NO_LOOP, Routine
from npuc.dialect.routine_ir import routine_name
from npuc.dialect.target import WORD
from npuc.dialect.tensors import with_size


class Tracer(Evaluation):
    """With `keeps_runs`, each job lists the runs of steps that it stands for."""

    def __init__(self, program: Program, host: Host, keeps_runs: bool = False) -> None:
        super().__init__()
        self._program, self._keeps_runs = program, keeps_runs
        self._integers = Integers()
        self.tape = self._integers.tape
        self._jobs: list[Job] = []
        self._iterations: list[Iteration] = []  # Of the traced loops that are in progress.
        self._foralls: list[Trip] = []  # Likewise.
        self._scattering: set[int] = set()  # The depths of those whose writes follow a table.
        self._written: set[Storage] = set()
        self._elements = Elements(host, self._integers, self._written, self.will_write)
        self._table_depths = self._elements.table_depths
        self._rules: dict[str, Callable[..., Any]] = {
            "npu.alloc": lambda op, shape: self._allocated(allocate(shape, op.type)),
            "npu.dim": lambda op, shape, view: view.shape[op.attributes["axis"]],
            "npu.element": self._element,
            "npu.fold": lambda op, shape, v: self._plain(op, v).folded(
                op.attributes["axis"], shape
            ),
            "npu.forall": self._forall,
            "npu.launch": self._launch,
            "npu.loop": self._loop,
            "npu.moving": self._moving,
            "npu.pages": self._pages,
            "npu.read": lambda op, shape, view: view,
            "npu.require": self._require,
            "npu.require_indices": self._require_indices,
            "npu.reshape": self._reshaped,
            "npu.sized": lambda op, shape, view: view,
            "npu.transpose": lambda op, shape, view: view.transposed(op.attributes["permutation"]),
            "npu.view": lambda op, shape, view, *offsets: self._window(op, view, offsets, shape),
            "npu.windows": self._windows,
        }

    def trace(self, arguments: Sequence[View | int]) -> list[View]:
        values = [
            value if isinstance(value, View) else self.tape.argument(number, value)
            for number, value in enumerate(arguments)
        ]
        results: list[View] = self.run(self._program.kernel, values)
        results = [self._plain(self._program.kernel.ops[-1], v) if v.fold else v for v in results]
        self.tape.pinned.update(variable for view in results for variable, _ in view.terms)
        return results

    def live(self) -> set[Storage]:
        """The storages that the rest of the program may need."""
        return {value.storage.root for value in self.values.values() if isinstance(value, View)}

    def will_write(self, storage: Storage) -> bool:
        """Whether a job that has not been taken yet writes the storage."""
        if storage not in self._written:
            return False
        waiting = chain(self._jobs, *(iteration.jobs for iteration in self._iterations))
        return any(a.storage.root is storage.root for job in waiting for a in job.launch.writes)

    def take_jobs(self) -> list[Job]:
        """All jobs so far, in order.

        Loops in progress give theirs up too, and their storages, which are about to get addresses
        and so can no longer be laid side by side.
        """
        jobs, self._jobs = self._jobs, []
        for iteration in self._iterations:
            jobs += iteration.jobs
            iteration.jobs.clear()
            iteration.storages.clear()
        return jobs

    def size(self, value: Any) -> int:
        return self._integers.plain(value)

    def apply(self, op: Op, shape: Shape, inputs: list[Any]) -> Any:
        if self._iterations:  # Their jobs are compared by their addresses.
            inputs = [
                self.size(each) if type(each) is Tracked and each.depth is None else each
                for each in inputs
            ]
        rule = self._rules.get(op.name)
        if rule is not None:
            return rule(op, shape, *inputs)
        if not op.name.startswith(("arith.", "npu.steady")):
            raise op.error(f"{op.name} has no place in a stream program")
        return self._integers.compute(op, inputs)

    def _require(self, op: Op, shape: Shape, condition: Any, *values: Any) -> list[Any]:
        self._integers.require(op, condition, values)
        return []

    # Views.

    def _allocated(self, view: View) -> View:
        """Each trip of the loops in progress gets memory of its own."""
        for depth, count in reversed(self._foralls):
            view = view._replace(moves=(*view.moves, (depth, view.storage.size)))
            view.storage.size *= count
        if self._iterations:
            self._iterations[-1].storages.append(view.storage)
        return view

    def _window(self, op: Op, view: View, offsets: Sequence[Any], shape: Shape) -> View:
        """The elaborator guards every window with a message of its own. This is the last line."""
        if view.fold and 0 not in shape:
            axis = view.strides.index(FOLDED)
            if offsets[axis] != 0 or op.attributes["steps"][axis] != 1:
                view = self._plain(op, view)
        at, steps, terms, moves = [], op.attributes["steps"], view.terms, view.moves
        for axis, offset in enumerate(offsets):
            if isinstance(offset, tuple):
                stride = view.strides[axis]
                low, high = self._reach(offset)
                if 0 not in shape and not _inside(low, high, shape[axis], steps[axis], view, axis):
                    self._leave_trips(offset)
                while type(offset) is Moving:
                    moves += ((offset.trip.depth, offset.stride * stride),)
                    offset = offset.base
                if type(offset) is Tracked:
                    terms += ((offset.variable, stride),)
                    offset = self._start(offset, stride)
            if 0 not in shape and not _inside(offset, offset, shape[axis], steps[axis], view, axis):
                place = [self.size(each) for each in offsets]
                raise op.error(
                    f"{list(shape)} at {place} lies outside the shape {list(view.shape)}"
                )
            at.append(offset)
        if terms is not view.terms or moves is not view.moves:
            view = View(*view[:5], terms, moves, view.fold)
        return view.sliced(at, shape, steps)

    def _reach(self, offset: Any) -> tuple[int, int]:
        """The least and the greatest value over all trips."""
        if type(offset) is Moving:
            (low, high), last = self._reach(offset.base), offset.stride * (offset.trip.count - 1)
            return low, high + last
        if type(offset) is not Tracked:
            return offset, offset
        value = offset.value
        return (value, value) if offset.depth is None else (int(value.min()), int(value.max()))

    def _leave_trips(self, offset: Any) -> None:
        depth = offset.trip.depth if type(offset) is Moving else offset.depth
        if depth is not None:
            raise Irregular(depth)

    def _start(self, offset: Tracked, stride: int) -> int:
        """What a variable adds to a view's offset. The linker adds a table's values."""
        if offset.depth is None:
            return int(offset.value)
        if stride % WORD:  # Each place within a word would need a plan of its own.
            raise Irregular(offset.depth)
        self._table_depths[offset.variable] = offset.depth
        return 0

    def _reshaped(self, op: Op, shape: Shape, view: View) -> View:
        reshaped = view.reshaped(shape)
        if reshaped is None or not reshaped.keeps_fold_of(view):
            view = self._plain(op, view)
            reshaped = view.reshaped(shape) or self._dense(op, view).reshaped(shape)
        assert reshaped is not None
        return reshaped

    def _dense(self, op: Op, view: View) -> View:
        dense = self._allocated(allocate(view.shape, view.dtype, padded=False))
        routine = copy_routine(view.dtype, len(view.shape))
        if 0 not in view.shape:
            self._add(Job(self._bound(routine, view.shape, [view, dense], {}), op.location))
        return dense

    def _plain(self, op: Op, view: View) -> View:
        """A view with no fold, which is a copy if this one has one."""
        if not view.fold or 0 in view.shape:
            return (
                view._replace(strides=tuple(s % FOLDED for s in view.strides), fold=())
                if view.fold
                else view
            )
        axis = view.strides.index(FOLDED)
        dense = self._dense(op, view.unfolded())
        strides = (*dense.strides[:axis], *dense.strides[axis + len(view.fold) - 1 :])
        return dense._replace(shape=view.shape, strides=strides)

    def _windows(self, op: Op, shape: Shape, view: View) -> View:
        axis, step, dilation = (op.attributes[name] for name in ("axis", "step", "dilation"))
        if (
            0 not in shape
            and (shape[axis] - 1) * step + (shape[-1] - 1) * dilation >= view.shape[axis]
        ):
            raise op.error(f"the windows {list(shape)} lie outside the shape {list(view.shape)}")
        return self._plain(op, view).windows(axis, shape[axis], shape[-1], step, dilation)

    def _pages(self, op: Op, shape: Shape, view: View, indices: View) -> View:
        """Each page's place is a value of a table, as if a loop went over them.

        Pages that follow each other need no table, and so far fewer descriptors.
        """
        view, axis = self._plain(op, view), op.attributes["axis"]
        if self._foralls:
            raise Irregular(0)
        table = self._elements.table(op, self._plain(op, indices), view.shape[axis])
        stride, whole = view.strides[axis], with_size(view.shape, axis, indices.shape[0])
        in_order = self.tape.shared(are_adjacent, table)
        if adjacent := self.size(in_order) and indices.shape[0]:
            table = self.tape.shared(first_of, table)
            view = view._replace(offset=view.offset + table.value * stride)
        paged = view._replace(
            shape=whole,
            strides=view.strides if adjacent else with_size(view.strides, axis, INDEXED),
            terms=(*view.terms, (table.variable, stride)),
        )
        return paged.folded(axis, shape)

    def _element(self, op: Op, shape: Shape, view: View, *position: Any) -> Any:
        return self._elements.element(op, self._plain(op, view), position, bool(self._foralls))

    def _require_indices(self, op: Op, shape: Shape, view: View, length: Any) -> list[Any]:
        self._elements.check(op, self._plain(op, view), self.size(length), bool(self._foralls))
        return []

    # Launches.

    def _launch(self, op: Op, shape: Shape, buffer: View, *operands: Any) -> list[Any]:
        step, rank = op.attributes["step"], len(buffer.shape)
        routine, count = (
            self._program.routines[routine_name(step)],
            len(self._program.steps[step].arguments),
        )
        inputs, others = list(operands[rank : rank + count]), operands[rank + count :]
        extents = tuple(
            [
                loop.size if loop.argument is None else self.size(inputs[loop.argument])
                for loop in routine.loops
            ]
        )
        shape = tuple([1 if a == NO_LOOP else extents[a] for a in routine.stores[0].axes])
        output = self._window(op, buffer, operands[:rank], shape)
        if 0 in shape and all(0 in other.shape for other in others):
            return []
        for depth in self._scattering:
            self._check_apart(depth, buffer, operands[:rank], shape, op.attributes["steps"])
        for load in routine.of_kind("load"):
            if (view := inputs[load.argument]).fold and not sums_along_fold(routine, load, view):
                inputs[load.argument] = self._plain(op, view)
        scalars = {number: self._scalar(inputs[number]) for number in routine.integers}
        for load in routine.windows if 0 not in extents else ():
            last = [sum((extents[loop] - 1) * n for loop, n in terms) for terms in load.indexing]
            if any(map(operator.ge, last, inputs[load.argument].shape)):
                raise op.error(f"{last} lies outside the shape {list(inputs[load.argument].shape)}")
        launch = self._bound(routine, extents, (*inputs, output, *others), scalars)
        runs: tuple[StepRun, ...] = ()
        if self._keeps_runs:
            runs = self._runs(step, inputs, (output, *others))
        boxes: tuple[Box, ...] = ()
        if self._iterations:
            reach = zip(
                map(self._reach, operands[:rank]), shape, op.attributes["steps"], strict=True
            )
            ranges = tuple((low, high + (n - 1) * step + 1) for (low, high), n, step in reach)
            boxes = (Box(buffer.storage, ranges),)
        self._add(Job(launch, op.location, runs, boxes, op.attributes.get(APART_ATTRIBUTE, "")))
        return []

    def _check_apart(
        self, depth: int, buffer: View, offsets: Sequence[Any], shape: Shape, steps: Shape
    ) -> None:
        """That the trips of a forall write different parts of a buffer."""
        if any(own == depth for own, _ in buffer.moves):
            return
        tables, reaches = [], []
        for offset, size, step in zip(offsets, shape, steps, strict=True):
            while type(offset) is Moving and offset.trip.depth != depth:
                offset, size = offset.base, size + offset.stride * (offset.trip.count - 1)
            if type(offset) is Moving or getattr(offset, "depth", None) == depth:
                tables += self._integers.tables([offset])[0]
                reaches.append((size - 1) * step + 1)
        self._integers.on_trips(partial(_apart, reaches), tables, depth)

    def _scalar(self, value: Any) -> Scalar:
        if type(value) is Tracked and value.depth is None:
            return Scalar(value.value, value.variable)
        return Scalar(self.size(value))

    def _bound(
        self, routine: Routine, extents: Shape, arguments: Sequence[Any], scalars: dict[int, Scalar]
    ) -> Launch:
        """Each `npu.forall` in progress is one more loop, the innermost first."""
        trips = self._foralls[::-1]
        accesses = []
        for node in routine.transfers:
            view = arguments[node.argument]
            own = view.strides
            if view.fold:
                own = tuple(view.fold[0].stride if stride == FOLDED else stride for stride in own)
            strides = strides_along(own, node.indexing, extents)
            if trips:
                strides += self._trip_strides(view, trips)
            accesses.append(
                Access(view.storage, view.offset, strides, view.dtype, view.terms, view.fold[1:])
            )
        extents += tuple([trip.count for trip in trips])
        return Launch(routine, extents, tuple(accesses), scalars)

    def _trip_strides(self, view: View, trips: list[Trip]) -> tuple[int, ...]:
        indexed = {self._table_depths[v] for v, _ in view.terms if v in self._table_depths}
        strides = [sum(n for d, n in view.moves if d == depth) for depth, _ in trips]
        if len(indexed) > 1 or (indexed and any(stride % WORD for stride in strides)):
            raise Irregular(min(indexed))
        return tuple(
            n + INDEXED * (t.depth in indexed) for n, t in zip(strides, trips, strict=True)
        )

    def _runs(
        self, step: str, inputs: Sequence[Any], outputs: Sequence[View]
    ) -> tuple[StepRun, ...]:
        def on(trip: tuple[int, ...], view: View) -> View:
            offset = sum(trip[depth] * stride for depth, stride in view.moves) + sum(
                int(self.tape.values[variable][trip[self._table_depths[variable]]]) * stride
                for variable, stride in view.terms
                if variable in self._table_depths
            )
            return view._replace(offset=view.offset + offset, moves=())

        def given(trip: tuple[int, ...], value: Any) -> View | Paged | int:
            if not isinstance(value, View):
                return self.size(value)
            return as_pages(on(trip, value), self.tape.values) if value.fold else on(trip, value)

        return tuple(
            StepRun(
                step, tuple(given(trip, v) for v in inputs), tuple(on(trip, v) for v in outputs)
            )
            for trip in np.ndindex(*(count for _, count in self._foralls))
        )

    def _add(self, job: Job) -> None:
        self._written.update(access.storage for access in job.launch.writes)
        self._pending.append(job)

    @property
    def _pending(self) -> list[Job]:
        return self._iterations[-1].jobs if self._iterations else self._jobs

    # Loops.

    def _moving(self, op: Op, shape: Shape, base: Any, trip: Trip | int, stride: Any) -> Any:
        if isinstance(trip, Trip):
            moving = Moving(base, trip, self.size(stride))  # No descriptor strides backwards.
            return moving if moving.stride >= 0 else self._integers.tables([moving])[0][0]
        return _shifted(self._integers, base, trip * self.size(stride))

    def _forall(self, op: Op, shape: Shape, count: Any) -> list[Any]:
        """The body is evaluated once, unless tables make its sizes differ from trip to trip."""
        assert op.body is not None
        count, depth = self.size(count), len(self._foralls)
        pending, traced = self._pending, len(self._iterations)
        kept, within = len(pending), count
        for trip in self._foralls:
            within *= trip.count
        if count > 1 and within <= MAX_LOOP_ITERATIONS:
            self._foralls.append(Trip(depth, count))
            self._scattering.update([depth] * (SCATTERS_ATTRIBUTE in op.attributes))
            try:
                self.run(op.body, [self._foralls[-1]])
                return []
            except Irregular as irregular:
                if irregular.depth < depth:
                    raise
                del pending[kept:], self._iterations[traced:]
            finally:
                self._foralls.pop()
                self._scattering.discard(depth)
        elif count > 1 and self._foralls:
            raise Irregular(0)
        if count == 1:
            return self.run(op.body, [0])
        return self._traced(op, 0, count, 1, [])

    def _loop(self, op: Op, shape: Shape, *inputs: Any) -> list[Any]:
        start, stop, step = map(self.size, inputs[:3])
        run = self._traced if "independent" in op.attributes else self.loop
        return run(op, start, stop, step, list(inputs[3:]))

    def _traced(self, op: Op, start: int, stop: int, step: int, carried: list[Any]) -> list[Any]:
        """Evaluates each trip of an independent loop, and joins the jobs that are alike."""
        assert op.body is not None
        depth = len(self._iterations)
        for induction in self.iterations(op, start, stop, step):
            self._iterations.append(Iteration([], []))
            carried = self.run(op.body, [induction, *carried])
        iterations = self._iterations[depth:]
        del self._iterations[depth:]
        local = {storage for iteration in iterations for storage in iteration.storages}
        for job in spread(iterations):
            self._add(job._replace(boxes=tuple(b for b in job.boxes if b.storage not in local)))
        if self._iterations:
            self._iterations[-1].storages.extend(
                dict.fromkeys(s.root for i in iterations for s in i.storages)
            )
        return carried


def _inside(low: int, high: int, size: int, step: int, view: View, axis: int) -> bool:
    return low >= 0 and high + (size - 1) * step < view.shape[axis]


def _shifted(integers: Integers, base: Any, amount: int) -> Any:
    if type(base) is Moving:
        return base._replace(base=_shifted(integers, base.base, amount))
    if type(base) is Tracked and amount:
        return integers.tape.record(lambda value: value + amount, [base], base.depth)
    return base + amount if amount else base


def _apart(reaches: Sequence[int], *tables: Array) -> bool:
    """Whether boxes of these sizes, which start where the tables say, have no element in common."""
    for reach, table in zip(reaches, tables, strict=True):
        if np.diff(np.sort(table)).min() >= reach:
            return True
    if not tables or max(reaches) > 1 or len(np.unique(tables, axis=1).T) < len(tables[0]):
        raise Mismatch
    return True
