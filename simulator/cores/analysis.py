"""Facts about core code that its translation needs."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from npuc.dialect.generic.tree import Block, Operation, Value
from npuc.dialect.target import AIE2, Target
from npuc.dialect.vector_unit import ROUNDING_REGISTERS, SATURATION_REGISTERS
from npuc.simulator.cores import intrinsics
from npuc.simulator.cores.emitter import Mode
from npuc.simulator.cores.grouping import LOADS, STORES, accessed
from npuc.simulator.cores.lanes import Rounding
from npuc.simulator.errors import DesignError

_FOR_EVER = 1 << 24  # A loop with a constant bound this high is a way of writing `while (true)`.
_BRANCHES = ("cf.br", "cf.cond_br", "cf.switch")
_BF16_THROUGH_ACCUMULATOR = ("arith.truncf", "arith.addf", "arith.subf", "arith.mulf", "vector.fma")


def callee_of(op: Operation) -> str | None:
    """The function that the op calls, unless that is an intrinsic."""
    name: str = op.attributes.get("callee", "") if op.name == "func.call" else ""
    return name if name and not name.startswith(intrinsics.PREFIX) else None


def is_leaf_loop(op: Operation) -> bool:
    """Whether this is an `scf.for` with no loop, call or lock in it."""
    return op.name == "scf.for" and not any(
        inner is not op
        and (inner.name in ("scf.for", "scf.while", "aie.use_lock") or callee_of(inner))
        for inner in op.walk()
    )


def may_spin(op: Operation) -> bool:
    if op.name == "scf.for":
        return (op.operands[1].constant or 0) >= _FOR_EVER
    return op.name == "scf.while" or op.name in _BRANCHES


def values_across_pauses(core: Operation) -> Iterator[Value]:
    """The values of all regions in which the core can pause."""
    for op in core.walk():
        if op.regions and any(
            may_spin(inner) or inner.name == "aie.use_lock" for inner in op.walk()
        ):
            for block in (block for region in op.regions for block in region):
                yield from block.arguments
                for inner in block.operations:
                    if inner.name != "arith.constant":
                        yield from inner.results


def tensor_arithmetic(root: Operation) -> set[Operation]:
    """The scalar ops that work on data, and not on addresses or control.

    Those are taken to be the ones whose result an innermost loop stores.
    """
    found: set[Operation] = set()
    for loop in root.walk():
        if loop.name == "scf.for" and not any(op.name == "scf.for" for op in list(loop.walk())[1:]):
            inside = set(loop.walk())
            pending = [op.operands[0] for op in inside if op.name == "memref.store"]
            while pending:
                op = pending.pop().owner
                if op in inside and op not in found and op.name.startswith("arith."):
                    found.add(op)
                    pending += op.operands
    return found


def mode_of(core: Operation, target: Target) -> Mode:
    """The registers as aiecc sets them, from the ops in the core and not in its callees."""
    settings = {
        op.operands[0].constant: op.operands[1].constant
        for op in core.walk()
        if op.attributes.get("callee", "").endswith(".set.ctrl.reg")
    }
    if settings:  # The core's code has been through aiecc already.
        mode, saturation = (
            settings.get(registers[target.architecture], 0)
            for registers in (ROUNDING_REGISTERS, SATURATION_REGISTERS)
        )
        if mode is None or mode not in list(Rounding):
            raise DesignError(f"the simulator does not support the rounding mode {mode}", core.line)
        return Mode(target, Rounding(mode), bool(saturation))
    product = integers = floats = False
    for op in core.walk():
        if op.results and op.result.type.kind == "vector":
            sources = [
                v.owner.operands[0] if v.owner and v.owner.name == "arith.extf" else v
                for v in op.operands[:1]
            ]
            product |= op.name == "vector.contract" and sources[0].type.element == "bf16"
            integers |= op.name in ("arith.trunci", "arith.muli")
            floats |= op.name in _BF16_THROUGH_ACCUMULATOR and op.result.type.element == "bf16"
    rounding = (
        Rounding.NEAREST_EVEN if product else Rounding.NEAREST_UP if integers else Rounding.FLOOR
    )
    return Mode(target, rounding, target.architecture == AIE2 and (product or integers or floats))


@dataclass
class Outline:
    """Code apart from its names, and apart from what the cores that share it may differ in."""

    text: str = ""
    constants: list[Value] = field(default_factory=list)  # Integers left out of the text.
    outer: list[Value] = field(default_factory=list)  # Buffers and locks.
    callees: list[str] = field(default_factory=list)


def outline(root: Operation) -> Outline:
    result, parts = Outline(), []
    numbers: dict[Value | Block, int] = {}
    operations = list(root.walk())
    inside = set(operations)
    fixed = {  # The translation depends on these constants.
        operand
        for op in operations
        if op.name in ("func.call", "memref.dim") or may_spin(op)
        for operand in op.operands
        if not callee_of(op)
    }
    # Adjacent accesses are joined by their indices.
    fixed.update(i for op in operations if op.name in LOADS + STORES for i in accessed(op)[1])

    def number(item: Value | Block) -> int:
        return numbers.setdefault(item, len(numbers))

    for op in operations:
        attributes = op.attribute_text if op is not root else ""
        if (
            op.name == "arith.constant"
            and op.result.constant is not None
            and op.result not in fixed
        ):
            result.constants.append(op.result)
            attributes = ""
        elif (callee := callee_of(op)) and callee not in result.callees:
            result.callees.append(callee)
        for operand in op.operands if op is not root else ():
            if operand not in numbers and operand.owner and operand.owner not in inside:
                parts.append(f"{number(operand)}:{operand.type}")
                if operand.owner.name == "arith.constant":
                    parts.append(operand.owner.attribute_text)
                else:
                    result.outer.append(operand)
        blocks = [
            [
                (
                    number(block),
                    len(block.operations),
                    [(number(v), v.type.text) for v in block.arguments],
                )
                for block in region
            ]
            for region in op.regions
        ]
        uses = [*map(number, op.operands), *map(number, op.successors)] if op is not root else []
        results = [(number(value), value.type.text) for value in op.results]
        parts.append(f"{op.name}{uses}{results}{attributes}{blocks}")
    result.text = "\n".join(parts)
    return result
