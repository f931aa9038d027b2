"""Finds the ops of a block that are cheaper to translate together.

Each group becomes one op of our own, which has the members as its attribute `members`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from npuc.dialect.generic.tree import Operation, Value

ACCESSES, PRODUCTS = "a run of accesses", "a batch of vector.contract"
LOADS = ("memref.load", "vector.load", "vector.transfer_read")
STORES = ("memref.store", "vector.store", "vector.transfer_write")
MAX_RUN_BYTES = 512
_EXACT_PRODUCTS = (((4, 8), (8, 4)), ((8, 8), (8, 4)))
_SILENT = ("arith.constant", "arith.extui", "arith.extsi", "vector.shape_cast", "vector.bitcast")


def count_uses(root: Operation) -> Counter[Value]:
    return Counter(operand for op in root.walk() for operand in op.operands)


def keeps_memory(op: Operation) -> bool:
    """Whether the core's memory is certain to hold the same after this op."""
    return op.name.startswith("arith.") or op.name in (
        *LOADS,
        *_SILENT,
        ACCESSES,
        PRODUCTS,
        "memref.view",
        "memref.subview",
    )


def regroup(operations: Sequence[Operation], uses: Counter[Value]) -> list[Operation]:
    return list(_batch_products(_find_runs(operations), uses))


def _group(name: str, members: object, line: int) -> Operation:
    return Operation(name, line, [], [], {"members": members}, "", [], [])


def accessed(op: Operation) -> tuple[Value, list[Value]]:
    """The value that a load gives or a store takes, and the memref with its indices."""
    return (op.result, op.operands) if op.name in LOADS else (op.operands[0], op.operands[1:])


def _follows(op: Operation, earlier: Operation) -> bool:
    """Whether the op is the same access as `earlier`, of the elements just after it."""
    if op.name != earlier.name or op.name.startswith("vector.transfer"):
        return False
    (value, (memref, *indices)), (before, (source, *start)) = accessed(op), accessed(earlier)
    return (
        memref is source
        and memref.type.strides is None
        and value.type == before.type
        and value.type.element == memref.type.element
        and len(indices) == len(start) == 1
        and start[0].constant is not None
        and indices[0].constant == start[0].constant + value.type.count
    )


def _find_runs(operations: Sequence[Operation]) -> Iterator[Operation]:
    """Puts one check in front of each run of adjacent accesses. Nothing inside a run can fault."""
    runs: dict[Operation, list[Operation]] = {}
    run: list[Operation] = []
    for op in operations:
        if op.name not in LOADS + STORES:
            run = run if op.name in _SILENT else []
        elif (
            run
            and _follows(op, run[-1])
            and (len(run) + 1) * accessed(op)[0].type.bytes <= MAX_RUN_BYTES
        ):
            run.append(op)
        else:
            run = runs[op] = [op]
    for op in operations:
        if op in runs:
            yield _group(ACCESSES, runs[op], op.line)
        yield op


def narrow_source(value: Value) -> tuple[Value, bool]:
    """The operand before any extension, and whether it is signed."""
    if value.owner and value.owner.name in ("arith.extf", "arith.extsi", "arith.extui"):
        return value.owner.operands[0], value.owner.name != "arith.extui"
    return value, True


def casts_to(value: Value) -> list[Value]:
    """The value, and all that it is a mere reshaping of. The original comes last."""
    values = [value]
    while (owner := values[-1].owner) and owner.name == "vector.shape_cast":
        values.append(owner.operands[0])
    return values


def _is_exact_product(op: Operation) -> bool:
    if op.name != "vector.contract":
        return False
    left, right = (narrow_source(operand)[0].type for operand in op.operands[:2])
    return left.element == "bf16" and (left.shape, right.shape) in _EXACT_PRODUCTS


def _batch_products(operations: Iterator[Operation], uses: Counter[Value]) -> Iterator[Operation]:
    """Holds exact bf16 products back until a result is needed, or their operands may change.

    The members are chains. In a chain each product adds to the one before, as its only user.
    """
    chains: dict[Value, list[Operation]] = {}  # By their last result.
    casts: list[Operation] = []
    held: set[Value] = set()

    def release() -> Iterator[Operation]:
        if chains:
            members = list(chains.values())
            yield _group(PRODUCTS, members, members[0][0].line)
            yield from (op for op in casts if casts_to(op.result)[-1] in chains)
        for collection in (chains, casts, held):
            collection.clear()

    for op in operations:
        if _is_exact_product(op):
            total = casts_to(op.operands[2])
            if total[-1] in held and any(
                uses[value] > 1 or value.type.count != op.result.type.count for value in total
            ):
                yield from release()
            chains[op.result] = [*chains.pop(total[-1], []), op]
            held.add(op.result)
        elif op.name == "vector.shape_cast" and op.operands[0] in held:
            casts.append(op)
            held.add(op.result)
        else:
            if not keeps_memory(op) or not held.isdisjoint(op.operands):
                yield from release()
            yield op
    yield from release()
