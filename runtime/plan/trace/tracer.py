"""Evaluates a stream program for one call. Tensors are views, and steps become jobs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from npuc.dialect.routine import NO_LOOP
from npuc.dialect.routine_ir import routine_name
from npuc.runtime.interpreter.evaluator import Evaluator
from npuc.runtime.interpreter.layout import Shape
from npuc.runtime.interpreter.program import Node, Slot, uses_of
from npuc.runtime.plan.trace.jobs import Box, Job, StepRun
from npuc.runtime.plan.trace.launch import Scalar, bind, copy
from npuc.runtime.plan.trace.program import Program
from npuc.runtime.plan.trace.spreading import Iteration, spread
from npuc.runtime.plan.trace.views import Storage, View, allocate

# Gives the one element of a view, having run as much of the jobs so far as that needs. None
# stands for one that nothing has written.
ElementReader = Callable[[View], int | None]


class Tracer(Evaluator):
    """Integer ops mean what they mean in the interpreter.

    A variable that only moves a view or feeds a tile can be patched in a finished stream. One that
    has any other effect joins `pinned`.
    """

    def __init__(self, program: Program, read_element: ElementReader) -> None:
        super().__init__()
        self._program, self._read_element = program, read_element
        self._jobs: list[Job] = []
        self.pinned: set[Slot] = set()
        self.integers: dict[Slot, int] = {}  # The variables, and what they are computed from.
        self._iterations: list[Iteration] = []  # Those of independent loops that are in progress.

    def trace(self, arguments: Sequence[View | int]) -> list[View]:
        for slot, value in zip(self._program.kernel.arguments, arguments, strict=True):
            if isinstance(value, int):
                self.integers[slot] = value
        return self.run(self._program.kernel, arguments)

    def live(self) -> set[Storage]:
        """The storages that the rest of the program may need."""
        return {value.storage.root for value in self.values.values() if isinstance(value, View)}

    def will_write(self, storage: Storage) -> bool:
        """Whether a job that has not been taken yet writes the storage."""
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

    def apply(self, node: Node, shape: Shape, inputs: list[Any]) -> Any:
        self._pin(node.sizes)
        match node.name, inputs:
            case "npu.launch", [buffer, *operands]:
                return self._launch(node, buffer, operands)
            case (("npu.read" | "npu.sized"), [view]):
                return view
            case "npu.view", [view, *_]:
                return self._window(node, view, node.inputs[1:], shape)
            case "npu.transpose", [view]:
                return view.transposed(node.attributes["permutation"])
            case "npu.reshape", [view]:
                return self._reshaped(node, view, shape)
            case "npu.alloc", _:
                return self._allocated(allocate(shape, node.type))
            case "npu.dim", [view]:
                return view.shape[node.attributes["axis"]]
            case "npu.element", [view, *position]:
                return self._element(node, view, position)
            case "npu.loop", _:
                self._pin(uses_of(node))
                if "independent" in node.attributes:
                    return self._spread_loop(node, *inputs)
            case name, _ if not name.startswith(("arith.", "npu.require")):
                raise node.error(f"{name} has no place in a stream program")
        result = super().apply(node, shape, inputs)
        if node.name != "npu.loop" and not self._program.variables.isdisjoint(node.inputs):
            self.integers.update(zip(node.inputs, inputs, strict=True))
            self.integers.update(dict.fromkeys(node.results, result))
        return result

    def _pin(self, slots: Iterable[Slot]) -> None:
        self.pinned.update(self._program.variables.intersection(slots))

    def _add(self, job: Job) -> None:
        (self._iterations[-1].jobs if self._iterations else self._jobs).append(job)

    def _allocated(self, view: View) -> View:
        if self._iterations:
            self._iterations[-1].storages.append(view.storage)
        return view

    def _window(self, node: Node, view: View, offsets: Sequence[Slot], shape: Shape) -> View:
        """The elaborator guards every window with a message of its own. This is the last line."""
        at, steps = [self.values[slot] for slot in offsets], node.attributes["steps"]
        ends = [
            start + (size - 1) * step for start, size, step in zip(at, shape, steps, strict=True)
        ]
        inside = all(a >= 0 and b < size for a, b, size in zip(at, ends, view.shape, strict=True))
        if 0 not in shape and not inside:
            raise node.error(f"{list(shape)} at {at} lies outside the shape {list(view.shape)}")
        moving = zip(offsets, view.strides, strict=True)
        terms = tuple((slot, stride) for slot, stride in moving if slot in self._program.variables)
        return view.sliced(at, shape, steps, terms)

    def _reshaped(self, node: Node, view: View, shape: Shape) -> View:
        reshaped = view.reshaped(shape)
        if reshaped is None:
            dense = self._allocated(allocate(view.shape, view.dtype, padded=False))
            self._add(Job(copy(view, dense), node.location))
            reshaped = dense.reshaped(shape)
        assert reshaped is not None
        return reshaped

    def _element(self, node: Node, view: View, position: list[int]) -> int:
        if not all(0 <= at < size for at, size in zip(position, view.shape, strict=True)):
            raise node.error(f"index {position} is out of range for the shape {list(view.shape)}")
        ones = [1] * len(position)
        element = self._read_element(view.sliced(position, ones, ones))
        if element is None:
            raise node.error(f"element {position} of this tensor is used before it is written")
        return element

    def _launch(self, node: Node, buffer: View, operands: list[Any]) -> tuple[()]:
        step, rank = node.attributes["step"], len(buffer.shape)
        routine = self._program.routines[routine_name(step)]
        slots, inputs = node.inputs[1 + rank :], operands[rank:]
        self._pin(slots[loop.argument] for loop in routine.loops if loop.argument is not None)
        sizes = [
            loop.size if loop.argument is None else inputs[loop.argument] for loop in routine.loops
        ]
        shape = tuple(1 if loop == NO_LOOP else sizes[loop] for loop in routine.stores[0].axes)
        output = self._window(node, buffer, node.inputs[1 : 1 + rank], shape)
        if 0 in shape:
            return ()
        arguments = [
            value if isinstance(value, View) else Scalar(value, self._variable(slot))
            for slot, value in zip(slots, inputs, strict=True)
        ]
        extents = zip(operands[:rank], shape, node.attributes["steps"], strict=True)
        box = Box(buffer.storage, tuple((at, at + (n - 1) * s + 1) for at, n, s in extents))
        run = StepRun(step, tuple(inputs), output)
        self._add(Job(bind(routine, [*arguments, output]), node.location, (run,), (box,)))
        return ()

    def _variable(self, slot: Slot) -> Slot | None:
        return slot if slot in self._program.variables else None

    def _spread_loop(self, node: Node, start: int, stop: int, step: int, *carried: Any) -> Any:
        assert node.body is not None
        depth, values = len(self._iterations), list(carried)
        for induction in self.iterations(node, start, stop, step):
            self._iterations.append(Iteration([], []))
            values = self.run(node.body, [induction, *values])
        iterations = self._iterations[depth:]
        del self._iterations[depth:]
        local = {storage for iteration in iterations for storage in iteration.storages}
        for job in spread(iterations):
            self._add(replace(job, boxes=tuple(b for b in job.boxes if b.storage not in local)))
        if self._iterations:
            self._iterations[-1].storages.extend(
                dict.fromkeys(s.root for i in iterations for s in i.storages)
            )
        return tuple(values)
