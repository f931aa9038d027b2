# mypy: disable-error-code="call-arg, misc, name-defined"
"""The schedule level: plans, their parts, and the order of a part's waves. See `plans`."""

from collections.abc import Sequence
from typing import NamedTuple

from npuc.dialect import records
from npuc.dialect.mlir import ext, ir
from npuc.dialect.ops.base import NpuOp, body_of, expect_inside, expect_only
from npuc.dialect.ops.core import CoreCodeOp
from npuc.dialect.ops.holders import MemoryType, ReserveOp, create, is_in
from npuc.dialect.plans import Integer, Part, Start, Sweep
from npuc.dialect.records import expect
from npuc.dialect.schedule import Schedule
from npuc.dialect.skeleton import Skeleton
from npuc.dialect.target import WORD
from npuc.dialect.types import Npu

PART_STRUCTURE = ("memories", "work_bytes", "waves", "sweeps")


@records.stands_for(Schedule)
class ScheduleAttr(Npu.Attribute, name="schedule"):
    """`#npu.schedule<{tiles = {m = 64, n = 64, k = 64}, across = "n", down = "m"}>`"""

    fields: ir.DictAttr


@records.stands_for(Skeleton)
class SkeletonAttr(Npu.Attribute, name="skeleton"):
    """The sizes that lay out a core's memory."""

    fields: ir.DictAttr


class ScheduleHintOp(NpuOp, name="schedule_hint"):
    """Pins `schedule` for the ops after it, in its block and below. Without one, it frees them."""

    def pinned(self) -> Schedule | None:
        return records.read(_Hint, records.named(self)).schedule

    def check(self) -> None:
        if (schedule := self.pinned()) is not None:
            schedule.check()


class _Hint(NamedTuple):
    schedule: Schedule | None = None


class Header(NamedTuple):
    """A plan's attributes. `launches` counts those of the call that it serves."""

    configuration: str
    integers: tuple[Integer, ...] = ()
    varying: bool = False
    launches: int = 1


class PlanOp(NpuOp, name="plan", traits=[ir.NoTerminatorTrait]):
    """One step at one shape. Its arguments are the memories of the step's loads and stores."""

    region: ext.Region

    @property
    def body(self) -> ir.Block:
        return self.region.blocks[0]

    def header(self) -> Header:
        return records.read(Header, records.named(self))

    def parts(self) -> list["PartOp"]:
        return [op for op in body_of(self) if isinstance(op, PartOp)]

    def check(self) -> None:
        expect_inside(self, "builtin.module")
        expect_only(self, PartOp | ReserveOp, "parts and their memory")
        expect(all(is_in(each, "ddr") for each in self.body.arguments), "takes only memory in DDR")
        self.header()


class PartOp(NpuOp, name="part", traits=[ir.NoTerminatorTrait]):
    """A routine at one shape. It comes to hold the cores' code, its waves, and their order.

    Its block has an argument for each operand, and a last one for results that nothing needs.
    """

    memories: Sequence[ext.Operand[MemoryType]]
    region: ext.Region

    @property
    def body(self) -> ir.Block:
        return self.region.blocks[0]

    def header(self) -> Part:
        """The part without its memories, and without what its block holds."""
        fields = records.read_fields(Part, records.named(self), PART_STRUCTURE)
        return Part(memories=(), **fields)

    def inner(self, name: str) -> list[ir.OpView]:
        return [op for op in body_of(self) if op.name == name]

    def check(self) -> None:
        expect_inside(self, "npu.plan")
        names = (CoreCodeOp.OPERATION_NAME, "npu.wave", SweepOp.OPERATION_NAME)
        expect(all(op.name in names for op in body_of(self)), "holds only code, waves and sweeps")
        expect(len(self.inner(names[0])) <= 1, "has one code")
        part, count = self.header(), len(self.operands)
        expect(len(part.operands) == count, "needs a memory for each operand")
        expect(len(self.body.arguments) == count + 1, "needs one more argument than memories")
        values = (*self.operands, *self.body.arguments)
        expect(all(is_in(value, "ddr") for value in values), "takes only memory in DDR")
        expect(0 < part.stores <= count, "needs a store among its operands")
        expect(all(n >= 0 for n in (*part.extents, *part.piece)), "has a negative extent")
        for operand in part.operands:
            expect(len(operand.strides) == len(part.extents), "needs a stride for each loop")
            expect(min((operand.offset, *operand.strides)) >= 0, "has a negative offset or stride")
            sound = all(level.size > 0 and level.stride >= 0 for level in operand.fold)
            expect(sound and 0 <= operand.skew < WORD, "has a wrong fold or skew")
        if part.schedule is not None:
            part.schedule.check()
        sweeps, waves = [op.sweep() for op in self.inner(names[2])], len(self.inner(names[1]))
        expect(bool(sweeps) == bool(waves), "needs both waves and sweeps, or neither")
        started = {start.wave for sweep in sweeps for start in sweep.starts()}
        expect(started <= set(range(waves)), "starts a wave that it does not have")
        if sweeps:
            lengths = {len(each) for each in (*part.strides, *(sweep.at for sweep in sweeps))}
            fit = len(part.strides) == count and len(lengths) == 1
            expect(fit, "needs each operand's strides along the loops of its sweeps")


class StartOp(NpuOp, name="start"):
    """Runs one of the part's waves."""

    def sweep(self) -> Start:
        return records.read(Start, records.named(self))

    def check(self) -> None:
        expect_inside(self, "npu.sweep")
        self.sweep()


class SweepOp(NpuOp, name="sweep", traits=[ir.NoTerminatorTrait]):
    """Runs waves again and again, further along the part's loops each time."""

    region: ext.Region

    def sweep(self) -> Sweep:
        body = tuple(op.sweep() for op in body_of(self))
        return records.read(Sweep, records.named(self), body=body)

    def check(self) -> None:
        expect_inside(self, "npu.part", "npu.sweep")
        expect_only(self, StartOp | SweepOp, "starts and sweeps")
        sweep = self.sweep()
        expect(bool(sweep.body) and sweep.times > 0, "must run a wave")
        moves = [sweep.by] * (sweep.times > 1) + [s.at for s in sweep.body if isinstance(s, Sweep)]
        expect(all(len(each) == len(sweep.at) for each in moves), "needs an index for each loop")


def build_sweep(sweep: Sweep | Start) -> None:
    if isinstance(sweep, Start):
        ir.Operation.create(StartOp.OPERATION_NAME, attributes=records.attributes_of(sweep))
        return
    with create(SweepOp, sweep, omit=("body",)):
        for item in sweep.body:
            build_sweep(item)
