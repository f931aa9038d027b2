# mypy: disable-error-code="assignment, call-arg, misc, name-defined"
"""The core level: the sequencer's code as ops. `core_code` says what they mean."""

from typing import Any

from npuc.dialect import isa, records
from npuc.dialect.core_code import (
    Acquire,
    AddToRegister,
    Call,
    Instruction,
    Pointer,
    Release,
    Repeat,
    Segment,
    SetRegister,
    TileCode,
)
from npuc.dialect.mlir import ext, ir
from npuc.dialect.ops.base import NpuOp, body_of, expect_inside, expect_only
from npuc.dialect.ops.holders import create
from npuc.dialect.records import Invalid, expect

_FIELD = range(2**16)


class InstructionOp(NpuOp):
    """`record` is the kind of instruction whose fields are its attributes."""

    record = Acquire

    def instruction(self) -> Any:
        return records.read(self.record, records.named(self))

    def check(self) -> None:
        expect_inside(self, "npu.core_segment", "npu.core_repeat")
        register = getattr(self.instruction(), "register", 1)
        expect(0 < register < isa.REGISTERS, f"can change the registers 1 to {isa.REGISTERS - 1}")


class CoreAcquireOp(InstructionOp, name="core_acquire"):
    """Waits for the next slot of a ring."""


class CoreReleaseOp(InstructionOp, name="core_release"):
    """Gives back the slot that the core holds."""

    record = Release


class CoreSetOp(InstructionOp, name="core_set"):
    """Sets a register."""

    record = SetRegister


class CoreAddOp(InstructionOp, name="core_add"):
    """Adds to a register."""

    record = AddToRegister


class CoreRepeatOp(InstructionOp, name="core_repeat", traits=[ir.NoTerminatorTrait]):
    """A counted loop."""

    region: ext.Region

    def instruction(self) -> Repeat:
        expect_only(self, InstructionOp, "instructions")
        repeat = records.read(Repeat, records.named(self), body=_code_in(self))
        expect(repeat.times >= 0, "cannot repeat a negative number of times")
        return repeat


class CoreCallOp(InstructionOp, name="core_call"):
    """Calls a tile function. Its `arguments` go by name, and a pointer is [address, register]."""

    def instruction(self) -> Call:
        attributes = records.named(self)
        given = attributes.pop("arguments", None)
        expect(isinstance(given, ir.DictAttr), "needs a dictionary of arguments")
        fields = records.read_fields(Call, attributes, ("arguments",))
        family = isa.FAMILIES.get(fields["function"].partition(".")[0])
        if family is None:
            raise Invalid(f"calls the unknown function {fields['function']}")
        complete = len(given) == len(family.parameters) and all(
            name in given for name in family.parameters
        )
        expect(complete, f"needs the arguments {', '.join(family.parameters)}")
        pointers = [records.record_of(Pointer, given[name]) for name in family.pointers]
        numbers = [records.record_of(int, given[name]) for name in family.fields]
        fit = all(p.address in _FIELD and p.register in range(isa.REGISTERS) for p in pointers)
        expect(fit and all(n in _FIELD for n in numbers), "has an argument that does not fit")
        return Call(arguments=(*pointers, *numbers), **fields)


class CoreSegmentOp(NpuOp, name="core_segment", traits=[ir.NoTerminatorTrait]):
    """A piece of code, before or after which a wave may end."""

    region: ext.Region

    def segment(self) -> Segment:
        return records.read(Segment, records.named(self), code=_code_in(self))

    def check(self) -> None:
        expect_inside(self, "npu.core_code")
        expect_only(self, InstructionOp, "instructions")
        segment = self.segment()
        expect(min(segment.size, segment.first) >= 0, "has a negative size or first slab")
        whole = 0 < segment.turns <= segment.count and segment.count % segment.turns == 0
        expect(whole, "needs a count that is a positive multiple of its turns")


class CoreCodeOp(NpuOp, name="core_code", traits=[ir.NoTerminatorTrait]):
    """What every core does for one tile."""

    region: ext.Region

    def code(self) -> TileCode:
        segments = tuple(op.segment() for op in body_of(self))
        return records.read(TileCode, records.named(self), segments=segments)

    def check(self) -> None:
        expect_inside(self, "npu.part")
        expect_only(self, CoreSegmentOp, "segments")
        transfers = range(len(self.operation.parent.operands))
        segments = self.code().segments
        expect(bool(segments), "needs a segment")
        expect(all(n in transfers for s in segments for n in s.transfers), "has no such transfer")


_OPS = {op.record: op for op in (CoreAcquireOp, CoreReleaseOp, CoreSetOp, CoreAddOp)}


def _code_in(op: ir.OpView) -> tuple[Instruction, ...]:
    return tuple(inner.instruction() for inner in body_of(op))


def build_code(code: TileCode) -> None:
    with create(CoreCodeOp, code, omit=("segments",)):
        for segment in code.segments:
            with create(CoreSegmentOp, segment, omit=("code",)):
                _build_all(segment.code)


def _build_all(code: tuple[Instruction, ...]) -> None:
    for item in code:
        if isinstance(item, Repeat):
            with create(CoreRepeatOp, item, omit=("body",)):
                _build_all(item.body)
        elif isinstance(item, Call):
            attributes = records.attributes_of(item, ("arguments",))
            named = zip(isa.family_of(item.function).parameters, item.arguments, strict=True)
            attributes["arguments"] = ir.DictAttr.get(
                {n: records.attribute_of(a) for n, a in named}
            )
            ir.Operation.create(CoreCallOp.OPERATION_NAME, attributes=attributes)
        else:
            name = _OPS[type(item)].OPERATION_NAME
            ir.Operation.create(name, attributes=records.attributes_of(item))
