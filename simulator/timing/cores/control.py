"""Finds the part of the cores' code that decides what runs: all that a run without values needs.

That is whatever feeds a branch, a loop bound or a lock. If memory does, stores matter too. Those
of integers and plain copies are kept, except in a function that never reads memory for control and
only works where its caller points it. Any other value that control depends on counts as zero, as
do the contents of all tensors.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from npuc.dialect.core.selection import LOADS, STORES, is_intrinsic
from npuc.dialect.generic.tree import Operation, Value

_INTEGER_OPS = """addi subi muli andi ori xori shli shrui shrsi divui divsi remui remsi floordivsi
    ceildivsi ceildivui maxsi minsi maxui minui cmpi select extui extsi trunci index_cast
    index_castui"""
INTEGER_OPS = frozenset(f"arith.{name}" for name in _INTEGER_OPS.split())
# How many leading operands of each op steer it.
_STEERING = {
    "scf.for": 3,
    "scf.if": 1,
    "scf.index_switch": 1,
    "scf.condition": 1,
    "cf.cond_br": 1,
    "cf.switch": 1,
    "aie.use_lock": 2,
}


def is_computed(value: Value) -> bool:
    """Whether a run without values knows it. A loaded vector is known by its address."""
    op, kind = value.owner, value.type.kind
    if kind == "vector":
        return op is not None and op.name in LOADS and len(value.type.shape) == 1
    if kind == "memref":
        return True
    if kind != "scalar" or value.type.is_float or value.type.bits > 64:
        return False
    if op is None or op.regions or op.name in ("arith.constant", "memref.load", "aie.lock"):
        return True
    if op.name == "func.call":
        return not is_intrinsic(op)
    return op.name in INTEGER_OPS and all(operand.type.kind == "scalar" for operand in op.operands)


class Control:
    """The slice of some programs and of the functions that they call."""

    def __init__(self, programs: Sequence[Operation], functions: Mapping[str, Operation]) -> None:
        self._functions = functions
        self.needed: set[Value] = set()
        self.stores: set[Operation] = set()
        self._sources: dict[Value, list[Value]] = defaultdict(list)
        self._ops = {owner: list(owner.walk())[1:] for owner in programs}
        self._plain: dict[Operation, bool] = {}
        pending = list(programs)
        while pending:
            for op in self._ops[pending.pop()]:
                self._connect(op)
                if (callee := self.callee(op)) and callee not in self._ops:
                    self._ops[callee] = list(callee.walk())[1:]
                    pending.append(callee)
        for ops in self._ops.values():
            for op in ops:
                self._need(op.operands[: _STEERING.get(op.name, 0)])
        self._keep_stores()

    def callee(self, op: Operation) -> Operation | None:
        """The function that the op calls, if the design defines it."""
        function = self._functions.get(op.attributes["callee"]) if op.name == "func.call" else None
        return function if function is not None and function.body else None

    def repeats(self, loop: Operation) -> bool:
        """Whether all iterations of an `scf.for` take the same time, and change nothing."""
        return self._is_plain(loop) and self.needed.isdisjoint(loop.regions[0][0].arguments)

    def _is_plain(self, owner: Operation) -> bool:
        if owner not in self._plain:
            self._plain[owner] = False  # So a recursive function is not.
            self._plain[owner] = all(
                op not in self.stores
                and op.name not in ("aie.use_lock", "scf.while")
                and not op.successors
                and ((callee := self.callee(op)) is None or self._is_plain(callee))
                for op in owner.walk()
            )
        return self._plain[owner]

    def _flow(self, sources: Sequence[Value], targets: Sequence[Value]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._sources[target].append(source)

    def _connect(self, op: Operation) -> None:
        """Notes which values pass into the op's results and into its blocks' arguments."""
        if op.name == "scf.for":
            carried = op.regions[0][0].arguments[1:]
            self._flow(op.operands[3:], carried)
            self._flow(op.body[-1].operands, carried)
            self._flow(carried, op.results)
        elif op.name == "scf.while":
            (before,), (after,) = op.regions
            self._flow(op.operands, before.arguments)
            self._flow(after.operations[-1].operands, before.arguments)
            self._flow(before.operations[-1].operands[1:], after.arguments)
            self._flow(before.operations[-1].operands[1:], op.results)
        elif op.regions:
            for region in filter(None, op.regions):
                self._flow(region[-1].operations[-1].operands, op.results)
        elif op.successors:
            for values, block in zip(passed_values(op), op.successors, strict=True):
                self._flow(values, block.arguments)
        elif callee := self.callee(op):
            self._flow(op.operands, callee.regions[0][0].arguments)
            for block in callee.regions[0]:
                if block.operations[-1].name == "func.return":
                    self._flow(block.operations[-1].operands, op.results)
        elif op.name != "func.call":
            for result in op.results:
                self._sources[result] += op.operands

    def _need(self, values: Iterable[Value]) -> None:
        pending = list(values)
        while pending:
            value = pending.pop()
            if value not in self.needed and is_computed(value):
                self.needed.add(value)
                pending += self._sources.get(value, ())

    def _keep_stores(self) -> None:
        steered = {
            owner
            for owner, ops in self._ops.items()
            if any(op.name in LOADS and op.result in self.needed for op in ops)
        }
        for owner, ops in self._ops.items() if steered else ():
            parameters = owner.regions[0][0].arguments
            if owner in steered or all(value.type.kind == "memref" for value in parameters):
                for op in ops:
                    if op.name in STORES and is_computed(op.operands[0]):
                        self.stores.add(op)
                        self._need(op.operands)


def passed_values(branch: Operation) -> list[list[Value]]:
    """What a `cf` branch passes to each successor."""
    passed = iter(branch.operands[branch.name != "cf.br" :])
    return [[next(passed) for _ in block.arguments] for block in branch.successors]
