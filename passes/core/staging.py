"""Loops whose turns overlap: each does one stage of the work on each of several elements.

Peano overlaps the turns of a loop only if it knows how many there are, and that its loads and
stores do not meet. It cannot be told either, so a long chain would wait out every latency.
"""

from collections.abc import Callable, Sequence

from npuc.dialect.core.instructions import FLOAT_LATENCY, MOVE_LATENCY
from npuc.dialect.mlir import ir, scf
from npuc.passes.core.lanes import Ints, Lanes
from npuc.passes.core.memory import Index

Places = Sequence[Index]

# Roughly, in cycles. What takes none stays in the stage of its user.
_LATENCIES = {"arith.addf": FLOAT_LATENCY, "arith.subf": FLOAT_LATENCY, "arith.truncf": 3}
_LATENCIES |= dict.fromkeys(("vector.bitcast", "vector.shuffle", "arith.cmpi"), 0)
_LOAD, _PRODUCT, _FURTHER_PRODUCT, _OTHER = 12, FLOAT_LATENCY, 3, MOVE_LATENCY
STAGES = 2  # A third spills more than it hides.


def staged_loop(
    count: Index,
    state: Places,
    places_of: Callable[[Places], tuple[Places, Places]],
    following: Callable[[Places], Places],
    function: Callable[[list[Ints]], Sequence[Lanes]],
) -> None:
    """Stores `function` of the vectors at some places to others, `count` times.

    `places_of` a state gives the results' and the operands'. There is no code to fill or drain the
    stages. The loop only takes more turns, whose operands must be fit to read, and the first
    results' places are written early, with anything.
    """
    code, (first, operands) = count.code, places_of(state)
    mark = ir.Operation.create("ub.poison", [Ints.of(code, 0).words.type] * len(operands))
    results = [each.words for each in function([Ints(code, value) for value in mark.results])]
    listed = list(mark.block.operations)
    chain = [op.result for op in listed[listed.index(mark) + 1 :]]
    stage_of, order = _stages(chain)
    stage_of |= dict.fromkeys(mark.results, 0)
    # Each value that a later stage needs, with how many turns ago it was made.
    needs = [(operand, stage_of[value]) for value in chain for operand in value.owner.operands]
    needs += [(value, STAGES - 1) for value in results]
    ages = [(value, stage - stage_of[value]) for value, stage in needs if value in stage_of]
    carried = list(dict.fromkeys((v, n) for v, age in ages for n in range(1, age + 1)))
    waiting = [place.value for place in first] * (STAGES - 1)
    initial = [*(each.value for each in state), *waiting]
    initial += [code.constant(value.type, 0) for value, _ in carried]
    turns = Index(code, (count + (STAGES - 1)).value, is_positive=True)
    loop = scf.ForOp(code.index(0), turns.bound(), code.index(1), initial)
    with ir.InsertionPoint(loop.body):
        arguments = list(loop.inner_iter_args)
        now = [Index(code, value) for value in arguments[: len(state)]]
        newest, operands = places_of(now)
        queue = [*arguments[len(state) : len(state) + len(waiting)], *(p.value for p in newest)]
        loaded = [place.load().words for place in operands]
        known = dict(zip(carried, arguments[len(state) + len(waiting) :], strict=True))
        known |= {(old, 0): new for old, new in zip(mark.results, loaded, strict=True)}

        def seen_from(stage: int, value: ir.Value) -> ir.Value:
            return known.get((value, stage - stage_of.get(value, stage)), value)

        for value in order:
            loop.body.append(op := value.owner)
            for number, operand in enumerate(op.operands):
                op.operands[number] = seen_from(stage_of[value], operand)
        for address, value in zip(queue, results, strict=False):
            Index(code, address).store_vectors([seen_from(STAGES - 1, value)])
        older = [known.get((value, age - 1), value) for value, age in carried]
        scf.YieldOp([*(each.value for each in following(now)), *queue[len(first) :], *older])
    mark.erase()


def _stages(chain: list[ir.Value]) -> tuple[dict[ir.Value, int], list[ir.Value]]:
    """The stage that makes each value, as late as can be, and an order in which they take turns."""
    ahead: dict[ir.Value, int] = {}  # Cycles from its making to the end.
    for value in reversed(chain):
        users = (use.owner.result for use in value.uses)
        last = _latency(value, None)
        ahead[value] = max((ahead[user] + _latency(value, user) for user in users), default=last)
    total = max(ahead.values()) + _LOAD
    length = total // STAGES + 1
    stage_of = {value: (total - ahead[value]) // length for value in chain}
    return stage_of, sorted(chain, key=lambda value: (total - ahead[value]) % length)


def _latency(value: ir.Value, user: ir.Value | None) -> int:
    if not _is_product(value):
        return _LATENCIES.get(value.owner.operation.name, _OTHER)
    return _FURTHER_PRODUCT if user is not None and _is_product(user) else _PRODUCT


def _is_product(value: ir.Value) -> bool:
    attributes = value.owner.attributes
    return "callee" in attributes and ".mac" in attributes["callee"].value
