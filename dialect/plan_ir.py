"""Plans as `npu.plan` ops, and back."""

from collections.abc import Mapping

from npuc.dialect import records
from npuc.dialect.mlir import ir
from npuc.dialect.ops.base import body_of
from npuc.dialect.ops.holders import ReserveOp, create, memory_type
from npuc.dialect.ops.schedule import PART_STRUCTURE, Header, PartOp, PlanOp
from npuc.dialect.plans import Part, Plan, Request


def plan_ops(module: ir.Module) -> list[PlanOp]:
    return [op for op in module.body.operations if isinstance(op, PlanOp)]


def build_plan(request: Request, stores: int, launches: int = 1) -> PlanOp:
    """A plan of one part, which no pass has seen."""
    header = Header(request.configuration, request.integers, request.varying, launches)
    numbers = tuple(range(len(request.operands)))
    with create(PlanOp, header, arguments=[memory_type("ddr")] * len(numbers)) as inside:
        part = Part(request.routine, request.extents, request.operands, numbers, stores)
        build_part(part, dict(enumerate(inside.block.arguments)))
    plan: PlanOp = inside.block.owner
    return plan


def build_part(part: Part, memories: Mapping[int, ir.Value]) -> None:
    operands = [memories[number] for number in part.memories]
    create(PartOp, part, PART_STRUCTURE, operands, [memory_type("ddr")] * (len(operands) + 1))


def set_fields(op: PartOp, **fields: object) -> None:
    """Gives a part's fields new values."""
    part = op.header()._replace(**fields)  # type: ignore[arg-type]
    attributes = records.attributes_of(part, [n for n in Part._fields if n not in fields])
    for name in fields:
        if name in attributes:
            op.attributes[name] = attributes[name]
        elif name in op.attributes:
            del op.attributes[name]


def read_plan(op: PlanOp) -> Plan:
    temporaries = [inner for inner in body_of(op) if isinstance(inner, ReserveOp)]
    memories = [*op.body.arguments, *(each.memory for each in temporaries)]
    numbers = {value: number for number, value in enumerate(memories)}
    parts = tuple(
        part.header()._replace(
            memories=tuple(numbers[value] for value in part.operands),
            work_bytes=sum(
                records.record_of(int, code.attributes["work_bytes"])
                for code in part.inner("npu.core_code")
                if "work_bytes" in code.attributes
            ),
            waves=tuple(wave.wave(list(part.body.arguments)) for wave in part.inner("npu.wave")),
            sweeps=tuple(sweep.sweep() for sweep in part.inner("npu.sweep")),
        )
        for part in op.parts()
    )
    return Plan(tuple(each.reserved().size for each in temporaries), parts)
