"""How long each value of a function lives, and so which must outlast a call on the stack."""

from npuc.dialect.core.instructions import FREE_SCALARS, SAVED_REGISTERS
from npuc.dialect.core.selection import bits_of, is_intrinsic, is_static, origin
from npuc.dialect.generic.tree import Operation, Value


def is_call(op: Operation) -> bool:
    return op.name == "func.call" and not is_intrinsic(op)


def breaks_flow(op: Operation) -> bool:
    return bool(op.regions) or is_call(op) or op.name == "aie.use_lock"


class Lifetimes:
    def __init__(self, function: Operation) -> None:
        self.ops = list(function.walk())[1:]
        self.yielded: dict[Value, Value] = {}
        self._before: dict[Operation, set[Value]] = {}  # At each end of a straight run.
        self._after: dict[Operation, set[Value]] = {}
        for block in reversed(function.regions[0]):
            self._live_before(block.operations, set())
        self.stacked: set[Value] = (
            set()
        )  # Stored once made, and loaded by each block that needs it.
        self.stacked_bits = kept = 0
        order = {value: n for n, op in enumerate(self.ops) for value in op.operands}
        for live in (live - {*op.results} for op, live in self._after.items() if is_call(op)):
            scalars = [value for value in live if bits_of(value.type) <= 64]
            scalars.sort(key=lambda value: order.get(value, 0))
            stacked = live.difference(scalars[:SAVED_REGISTERS])
            self.stacked |= stacked
            self.stacked_bits = max(self.stacked_bits, sum(bits_of(x.type) for x in stacked))
            kept = max(kept, 1 + min(len(scalars), SAVED_REGISTERS))
        peak = max(sum(bits_of(x.type) <= 64 for x in live) for live in self._before.values())
        self.saved = max(kept, peak - FREE_SCALARS)  # Words, the return address among them.

    def outlives(self, value: Value, op: Operation, past: bool = False) -> bool:
        """Whether the op or a later one uses it. With `past`, only a later one counts."""
        return value in (self._after if past else self._before)[op]

    def _live_before(self, ops: list[Operation], live: set[Value]) -> set[Value]:
        for op in reversed(ops):
            ends_run = op is ops[-1] or breaks_flow(op)
            if ends_run:
                self._after[op] = live.copy()
            live = live.difference(op.results)
            if op.regions:
                live = self._live_into(op, live)
            if not op.results or origin(op.result) is op.result:
                live.update(x for x in map(origin, op.operands) if not is_static(x))
            if ends_run:
                self._before[op] = live.copy()
        return live

    def _live_into(self, op: Operation, after: set[Value]) -> set[Value]:
        blocks = [block for region in op.regions for block in region]
        if op.name in ("scf.for", "scf.while"):  # All that a turn needs lives through every turn.
            inner = list(op.walk())[1:]
            made = {value for each in inner for value in each.results}
            made.update(
                value
                for each in (op, *inner)
                for region in each.regions
                for block in region
                for value in block.arguments
            )
            used = {origin(value) for each in inner for value in each.operands}
            after = after | {value for value in used - made if not is_static(value)}
        if op.name == "scf.for":
            counter, *carried = blocks[0].arguments
            after = after | {
                counter,
                *(x for x in map(origin, op.operands[1:3]) if not is_static(x)),
            }
            for values in (carried, op.results):
                self.yielded.update(zip(values, op.body[-1].operands, strict=True))
        entries = (self._live_before(each.operations, after) - {*each.arguments} for each in blocks)
        return after.union(*entries) - {x for each in blocks for x in each.arguments}
