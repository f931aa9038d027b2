"""Run-time loops, and the values that they carry.

The type of a carried value shows only once the body is elaborated: `total = 0.0` may turn out to be
a bf16 row. The body is then elaborated again, from a first value of the right type.
"""

import ast
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from npuc.compiler import limits
from npuc.compiler.elaborate import liveness
from npuc.compiler.elaborate.environment import Unavailable
from npuc.compiler.elaborate.statements import Jump, Returned, Statements
from npuc.compiler.language.tiles import LoopRange
from npuc.compiler.symbolic import arithmetic, broadcasting, scalars
from npuc.compiler.symbolic.broadcasting import extents
from npuc.compiler.symbolic.builder import Builder, Scope, Text
from npuc.compiler.symbolic.integers import Condition, Polynomial, Truth, negation, newest_order
from npuc.compiler.symbolic.scalars import describe, is_integer
from npuc.compiler.symbolic.tensor import Tensor, load, store, wrap
from npuc.dialect import tensors
from npuc.dialect.dtypes import f32
from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import ir
from npuc.dialect.structures import Record, leaves, members, rebuild, refill

Key = tuple[str, int]  # A variable, and the position of a value among the leaves that it holds.
Entry = tuple[Any, Any]  # A carried value as an iteration starts, and its IR value if a tensor.

_MAX_ATTEMPTS = 12
_LOCAL = Unavailable("has a value only inside the npu.loop above; give it one before the loop")


class RunTimeLoop:
    """The elaboration of one `for ... in npu.loop(...)`."""

    def __init__(
        self, elaborator: Statements, node: ast.For, bounds: LoopRange, live: liveness.Names
    ) -> None:
        self.elaborator, self.b, self.node, self.bounds = elaborator, elaborator.b, node, bounds
        self.variables = elaborator.environment.variables
        self.before = dict(self.variables)
        if not isinstance(node.target, ast.Name):
            raise NpuError("npu.loop gives one integer for each iteration")
        if len(self.b.scopes) > limits.MAX_LOOP_DEPTH:
            raise NpuError(f"run-time loops nest at most {limits.MAX_LOOP_DEPTH} deep")
        self.induction = node.target.id
        self.assigned = liveness.assigned(node.body)
        self.starts: dict[str, Any] = {}  # What each carried variable holds before the loop.
        # The lists and dicts that are changed in place, so that all that refers to them sees it.
        self.lent: dict[str, Any] = {}
        for name, ways in self.assigned.items():
            old = self.before.get(name, _LOCAL)
            if name not in live or name == self.induction or not _carries(old, ways):
                continue
            if "name" in ways or not isinstance(old, list | dict):
                self.starts[name] = old
            elif not any(old is each for each in self.lent.values()):
                self.starts[name], self.lent[name] = old.copy(), old
        self.firsts: dict[Key, Any] = {
            (name, position): leaf
            for name, start in self.starts.items()
            for position, leaf in enumerate(leaves(start))
            if isinstance(leaf, (int, float, Tensor, Polynomial, Condition))
        }
        self.originals = dict(self.firsts)  # A first value may be widened.

    def run(self) -> None:
        if self.b.proves_le(self.bounds.stop, self.bounds.start):
            return
        for _ in range(_MAX_ATTEMPTS):
            if self._attempt():
                return
        raise NpuError("the types of the values that this loop carries do not settle")

    def _attempt(self) -> bool:
        b, bounds = self.b, self.bounds
        if len(self.firsts) > limits.MAX_CARRIED:
            raise NpuError(f"a loop carries at most {limits.MAX_CARRIED} values")
        inits = [_to_ir(b, first) for first in self.firsts.values()]
        start, stop, step = b.indices([bounds.start, bounds.stop, bounds.step])
        op = tensors.loop(start, stop, step, inits, bounds.name)
        scope, known, accesses = Scope(op, step=bounds.step), b.atom_count, len(b.accesses)
        with b.lending(self.lent.values(), scope), b.inside(scope, op.body):
            scope.induction = index = b.adopt(op.induction, self.induction)
            b.assume(b.le(bounds.start, index))
            b.assume(b.lt(index, bounds.stop))
            entries = self._entries(op.carried)
            self._install({key: value for key, (value, _) in entries.items()})
            self.variables[self.induction] = index
            self._run_body()
            nexts = dict(self._nexts())
            unchanged = [
                key
                for key in entries
                if _needs_no_carrying(key[0], self.firsts[key], entries[key], nexts[key])
            ]
            changed = [
                key
                for key in entries
                if key not in unchanged and not _fits(b, entries[key][0], nexts[key])
            ]
            updated = [
                key
                for key in entries
                if key not in unchanged and nexts[key] is entries[key][0] and self._is_memory(key)
            ]
            shared = self._seen_otherwise(updated, scope)
            settled = not (unchanged or changed or shared or scope.stale)
            if settled:
                self._warn_of_copies(updated, nexts)
                tensors.yield_([_to_ir(b, nexts[key], entries[key][0]) for key in entries])
        self.variables.clear()
        self.variables.update(self.before)
        for name, container in self.lent.items():
            refill(container, self.starts[name])
        if settled:
            self._finish(op.finals, updated)
            return True
        op.erase()
        del b.accesses[accesses:]
        for key in changed:
            self.firsts[key] = _widen(b, key[0], self.firsts[key], nexts[key], known)
        for key in unchanged + shared:  # If it is not carried, `+=` writes to its memory.
            del self.firsts[key]
        return False

    def _is_memory(self, key: Key) -> bool:
        """Whether a write into the carried value is one into the tensor from before the loop."""
        first = self.firsts[key]
        is_array = isinstance(first, Tensor) and first.rank > 0
        return is_array and first is self.originals[key] and not first.storage.read_only

    def _seen_otherwise(self, updated: Sequence[Key], scope: Scope) -> list[Key]:
        """Of the tensors that the body writes into, those that it uses by another name too."""
        storages = {key: self.firsts[key].storage for key in updated}
        names = Counter(storages.values())
        return [key for key, each in storages.items() if each in scope.read or names[each] > 1]

    def _warn_of_copies(self, updated: Sequence[Key], nexts: dict[Key, Any]) -> None:
        """A name that the body rebinds is carried apart, and so misses the writes by another."""
        for values in (self.firsts, nexts):
            written = {values[key].storage: key[0] for key in updated}
            for key, value in values.items():
                if key not in updated and isinstance(value, Tensor) and value.storage in written:
                    self.b.warn(
                        f"this loop writes into {written[value.storage]} and rebinds {key[0]}, "
                        f"which shares its memory; unlike in NumPy, {key[0]} is carried as a copy. "
                        "Write .copy() where you mean that"
                    )

    def _run_body(self) -> None:
        outcome = self.elaborator.execute(self.node.body)
        if outcome is Jump.BREAK or isinstance(outcome, Returned):
            word = "break" if outcome is Jump.BREAK else "return"
            raise NpuError(f"npu.loop cannot be left by `{word}`; give it the right bounds")

    def _entries(self, values: Sequence[ir.Value]) -> dict[Key, Entry]:
        """The loop's IR values as the kernel sees them."""
        entries: dict[Key, Entry] = {}
        for (key, first), value in zip(self.firsts.items(), values, strict=True):
            if isinstance(first, Truth):
                entries[key] = negation(self.b.eq(self.b.adopt(value, key[0]), 0)), None
            elif is_integer(first):
                entries[key] = self.b.adopt(value, key[0]), None
            else:
                valid, shape = (first.valid, first.shape) if isinstance(first, Tensor) else ((), ())
                value = tensors.sized(value, self.b.sizes(valid))
                tensor = wrap(self.b, value, valid, shape)
                weak = isinstance(first, float) or first.weak
                entries[key] = Tensor(tensor.storage, tensor.window, shape, weak), value
        return entries

    def _install(self, values: dict[Key, Any]) -> None:
        """Put values into the carried variables, in place of those from before the loop."""
        for name, start in self.starts.items():
            new = [values.get((name, n), leaf) for n, leaf in enumerate(leaves(start))]
            if name in self.lent:
                refill(self.lent[name], _with_leaves(start, iter(new)))
            else:
                self.variables[name] = self.elaborator.made(_with_leaves(start, iter(new)))

    def _nexts(self) -> Iterator[tuple[Key, Any]]:
        for name, start in self.starts.items():
            old = list(leaves(start))
            new = list(_leaves_like(name, start, self.variables[name]))
            if len(old) != len(new):
                raise _changes(name, start, self.variables[name])
            for position, (first, following) in enumerate(zip(old, new, strict=True)):
                if (name, position) in self.firsts:
                    yield (name, position), following
                elif following is not first and not (type(first) is str and first == following):
                    raise _changes(name, first, following)

    def _finish(self, results: Sequence[ir.Value], updated: Sequence[Key]) -> None:
        """What the body changed in place is changed for its other names too."""
        finals = {key: value for key, (value, _) in self._entries(results).items()}
        for key in updated:
            store(self.b, self.firsts[key], load(self.b, finals.pop(key)))
        for name, ways in self.assigned.items():
            old = self.before.get(name, _LOCAL)
            is_lent = "name" not in ways and any(old is each for each in self.lent.values())
            is_lost = "name" in ways or (_carries(old, ways) and not is_lent)
            self.variables[name] = _LOCAL if is_lost else old
        self._install(finals)
        self.variables[self.induction] = _LOCAL


def _with_leaves(value: object, new: Iterator[Any], outermost: bool = True) -> Any:
    """A copy of the structure with these leaves. Inner parts that keep all theirs are shared."""
    old = members(value)
    if old is None:
        return next(new)
    items = {key: _with_leaves(item, new, False) for key, item in old.items()}
    if not outermost and all(items[key] is item for key, item in old.items()):
        return value
    return rebuild(value.kind if isinstance(value, Record) else type(value), items)


def _leaves_like(name: str, old: object, new: object) -> Iterator[Any]:
    """The leaves of `new`, with its dicts in the order of those in `old`."""
    before, after = members(old), members(new)
    if before is None or after is None or len(before) != len(after):
        yield from leaves(new)
        return
    by_key = isinstance(old, dict) or isinstance(new, dict)
    if by_key and before.keys() != after.keys():
        raise NpuError(
            f"{name} has the keys {list(before)} before the loop and {list(after)} after an "
            "iteration, but a carried dict keeps its keys"
        )
    for first, key in zip(before.values(), before if by_key else after, strict=True):
        yield from _leaves_like(name, first, after[key])


def _carries(value: object, ways: set[str]) -> bool:
    """Whether assigning it so gives the variable a new value, and does not write to memory."""
    if isinstance(value, Unavailable):
        return False
    if "name" in ways:
        return True
    if isinstance(value, Tensor):
        is_scalar = not value.rank and value.storage.buffer is None  # `+=` rebinds it.
        return "augmented" in ways if is_scalar else ways == {"augmented"} and _is_plain(value)
    return "augmented" in ways or isinstance(value, list | dict)


def _to_ir(b: Builder, value: Any, like: Any = None) -> ir.Value:
    """A carried value in the IR, with the type of `like` if that is given."""
    like = value if like is None else like
    if is_integer(like) or isinstance(like, Condition):
        return b.index(scalars.integer(b, value, "a carried integer"))
    if isinstance(like, Tensor):
        return arithmetic.converted(b, value, like.dtype, extents(like))
    return load(b, arithmetic.as_tensor(b, value))


def _needs_no_carrying(name: str, first: Any, entry: Entry, following: Any) -> bool:
    """Whether the variable stays the same value, or the same memory, through an iteration."""
    value, contents = entry
    if contents is None:
        return following is value
    written = value.storage.value is not contents
    in_memory = isinstance(first, Tensor) and not _is_plain(first)
    if following is value:
        return not written or in_memory or not _is_plain(value)
    if written and in_memory:
        raise NpuError(f"this loop both writes into {name} and rebinds it; use two names")
    return False


def _is_plain(tensor: Tensor) -> bool:
    """Whether it is a value by itself, and neither in a buffer nor part of another tensor."""
    return tensor.is_whole and tensor.storage.buffer is None


def _fits(b: Builder, entry: Any, following: Any) -> bool:
    if isinstance(entry, Condition):
        return isinstance(following, Truth)
    if is_integer(entry):
        return is_integer(following) or isinstance(following, Condition)
    if not isinstance(following, Tensor):
        scalar = isinstance(following, int | float | Polynomial | Condition)
        return scalar and arithmetic.promote([entry, following]) == entry.dtype
    if following.rank != entry.rank or (entry.weak and not following.weak):
        return False
    pairs = zip(entry.valid, following.valid, strict=True)
    holds = following.dtype == entry.dtype or arithmetic.promote([entry, following]) == entry.dtype
    return holds and all(b.proves_eq(*pair) for pair in pairs)


def _widen(b: Builder, name: str, first: Any, following: Any, known: int) -> Any:
    """The first value, in the type and shape that the body turns it into."""
    if isinstance(first, Truth) and is_integer(following):
        return scalars.integer(b, first, name)
    if scalars.is_float(following) and not (isinstance(first, Tensor) and first.rank):
        tensor = arithmetic.cast(b, arithmetic.as_tensor(b, first), f32)
        return Tensor(tensor.storage, tensor.window, (), weak=True)
    if not isinstance(following, Tensor):
        raise _changes(name, first, following)
    if any(newest_order(size) > known for size in following.valid + following.shape):
        raise NpuError(
            f"the valid shape of {name} changes from one iteration to the next; reduce the tile "
            f"first, or write into {name}[:]"
        )
    own = extents(first) if isinstance(first, Tensor) else []
    mismatch = Text.format("{}", _changes(name, first, following).message)
    axes = broadcasting.broadcast_extents(b, [own, extents(following)], mismatch)
    b.require(len(axes) == following.rank, "{}", mismatch)
    for axis, wanted in zip(axes, extents(following), strict=True):
        b.require(b.eq(axis.valid, wanted.valid), "{}", mismatch)
    dtype = arithmetic.promote([first, following])
    axes = extents(following)
    return broadcasting.wrap_extents(b, arithmetic.converted(b, first, dtype, axes), axes)


def _changes(name: str, first: object, following: object) -> NpuError:
    return NpuError(
        f"{name} is {describe(first)} before the loop and {describe(following)} after an "
        "iteration, but a carried value keeps its shape"
    )
