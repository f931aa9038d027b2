# mypy: disable-error-code="call-arg, misc, name-defined"
"""The dma level: waves, and the tasks and descriptors that move their data. See `waves`."""

from collections.abc import Mapping, Sequence

from npuc.dialect import records
from npuc.dialect.mlir import ext, ir
from npuc.dialect.ops.base import NpuOp, body_of, expect_inside, expect_only
from npuc.dialect.ops.holders import MemoryType, ReserveOp, create, is_in, reserve
from npuc.dialect.ops.schedule import PartOp
from npuc.dialect.records import expect
from npuc.dialect.target import (
    MAX_ITERATIONS,
    MAX_LOCK_VALUE,
    MAX_RUNS,
    MEMTILE,
    SHIM,
    TARGETS,
    WORD,
    TileKind,
)
from npuc.dialect.waves import (
    DUMP,
    MAX_DIMENSIONS,
    Descriptor,
    Group,
    Load,
    Task,
    Transfers,
    Usage,
    Wave,
)

Numbers = Mapping[ir.Value, int]  # Of a part's operands, and of a wave's buffers.
USAGE = "usage"
_COLUMNS = range(max(target.columns for target in TARGETS.values()))


class DmaDescriptorOp(NpuOp, name="dma_descriptor"):
    """One descriptor of a chain."""

    memory: ext.Operand[MemoryType]

    def descriptor(self, memory: int = 0) -> Descriptor:
        return records.read(Descriptor, records.named(self), memory=memory)

    def check(self) -> None:
        expect_inside(self, "npu.dma_task")
        self.descriptor()

    def fault(self, kind: TileKind, channel: int) -> str | None:
        """What keeps it from running on this channel of such a tile."""
        d, half = self.descriptor(), kind.descriptors // 2
        first = channel % 2 * half
        ids = range(kind.descriptors) if kind is SHIM else range(first, first + half)
        steps = [*d.dimensions, *filter(None, [d.iteration])]
        locks = [use for use in (d.acquire, d.release) if use]
        rules = {
            f"is in the wrong memory for a {kind.name}": is_in(
                self.memory, "ddr" if kind is SHIM else "memtile"
            ),
            f"needs an id from {ids[0]} to {ids[-1]}": d.id in ids,
            f"needs a length from 1 to {kind.max_length}": 0 < d.length <= kind.max_length,
            "needs offsets of whole words": d.offset >= 0 and not (d.offset | d.advance) % WORD,
            f"has more than {MAX_DIMENSIONS} dimensions": len(d.dimensions) <= MAX_DIMENSIONS,
            "has a size or a stride that does not fit": all(
                size > 0 and 0 < stride <= kind.max_stride for size, stride in steps
            )
            and all(size <= kind.max_wrap for size, _ in d.dimensions[:-1])
            and (d.iteration is None or d.iteration.size <= MAX_ITERATIONS),
            "has a lock or an amount that does not fit": all(
                0 <= lock < kind.locks and 0 < amount <= MAX_LOCK_VALUE for lock, amount in locks
            ),
        }
        return next((message for message, holds in rules.items() if not holds), None)


class DmaTaskOp(NpuOp, name="dma_task", traits=[ir.NoTerminatorTrait]):
    """Writes a chain of descriptors, and queues it on a channel."""

    region: ext.Region

    def task(self, numbers: Numbers) -> Task:
        chain = tuple(op.descriptor(numbers.get(op.memory, 0)) for op in body_of(self))
        return records.read(Task, records.named(self), chain=chain)

    def check(self) -> None:
        expect_inside(self, "npu.dma_columns")
        expect_only(self, DmaDescriptorOp, "descriptors")
        task = self.task({})
        kind = SHIM if task.tile == "shim" else MEMTILE
        expect(bool(task.chain), "needs a descriptor")
        expect(0 <= task.channel < kind.channels, f"has no channel {task.channel}")
        expect(0 < task.runs <= MAX_RUNS, f"needs from 1 to {MAX_RUNS} runs")
        for number, op in enumerate(body_of(self)):
            fault = op.fault(kind, task.channel)
            expect(fault is None, f"has a descriptor, at place {number}, that {fault}")


class DmaColumnsOp(NpuOp, name="dma_columns", traits=[ir.NoTerminatorTrait]):
    """Starts its tasks in each of its columns."""

    region: ext.Region

    def group(self, numbers: Numbers) -> Group:
        tasks = tuple(op.task(numbers) for op in body_of(self))
        return records.read(Group, records.named(self), tasks=tasks)

    def check(self) -> None:
        expect_inside(self, "npu.wave")
        expect_only(self, DmaTaskOp, "tasks")
        expect(all(column in _COLUMNS for column in self.group({}).columns), "has no such column")


class DmaLoadOp(NpuOp, name="dma_load"):
    """Writes the cores' assembled code into memtiles."""

    memory: ext.Operand[MemoryType]

    def load(self, memory: int = 0) -> Load:
        return records.read(Load, records.named(self), memory=memory)

    def check(self) -> None:
        expect_inside(self, "npu.wave")
        load = self.load()
        expect(is_in(self.memory, "memtile"), "needs memory in a memtile")
        expect(len(load.code) % WORD == 0, "needs code of whole words")
        places = [each.at for each in load.origins] + [each.at for each in load.scalars]
        expect(all(0 <= at <= len(load.code) - WORD for at in places), "patches outside its code")


class WaveOp(NpuOp, name="wave", traits=[ir.NoTerminatorTrait]):
    """Rounds of a part, and once `npu-assign-dma` has run, their transfers."""

    region: ext.Region

    def header(self) -> Wave:
        """The wave without its transfers."""
        attributes = records.named(self)
        attributes.pop(USAGE, None)
        return records.read(Wave, attributes, transfers=None)

    def wave(self, operands: Sequence[ir.Value]) -> Wave:
        """`operands` are the arguments of the part's block."""
        inner = body_of(self)
        if not inner:
            return self.header()
        buffers = [op for op in inner if isinstance(op, ReserveOp)]
        numbers = {value: number for number, value in enumerate(operands)} | {operands[-1]: DUMP}
        numbers |= {op.memory: number for number, op in enumerate(buffers)}
        (load,) = (op.load(numbers[op.memory]) for op in inner if isinstance(op, DmaLoadOp))
        transfers = Transfers(
            records.record_of(Usage, self.attributes[USAGE]),
            tuple(op.reserved() for op in buffers),
            load,
            tuple(op.group(numbers) for op in inner if isinstance(op, DmaColumnsOp)),
        )
        return self.header()._replace(transfers=transfers)

    def check(self) -> None:
        expect_inside(self, PartOp.OPERATION_NAME)
        expect_only(self, ReserveOp | DmaLoadOp | DmaColumnsOp, "memory, code and transfers")
        wave, inner = self.header(), body_of(self)
        counts = (wave.rounds, *wave.valid, *(piece.count for piece in wave.slices))
        expect(bool(wave.slices) and min(counts) > 0, "needs slices, and positive counts")
        expect(0 <= wave.loop < len(wave.valid), "has no such loop")
        if inner:
            expect(sum(isinstance(op, DmaLoadOp) for op in inner) == 1, "needs one npu.dma_load")
            expect(USAGE in self.attributes, f"needs the attribute {USAGE}")
            records.record_of(Usage, self.attributes[USAGE])

    def fill(self, transfers: Transfers, operands: Sequence[ir.Value]) -> None:
        self.attributes[USAGE] = records.attribute_of(transfers.usage)
        with ir.InsertionPoint(self.region.blocks[0]):
            buffers = [reserve("memtile", each) for each in transfers.buffers]
            _create_on(DmaLoadOp, transfers.load, buffers)
            for group in transfers.groups:
                with create(DmaColumnsOp, group, omit=("tasks",)):
                    for task in group.tasks:
                        memories = operands if task.tile == "shim" else buffers
                        with create(DmaTaskOp, task, omit=("chain",)):
                            for descriptor in task.chain:
                                _create_on(DmaDescriptorOp, descriptor, memories)


def _create_on(kind: type[NpuOp], record: Load | Descriptor, memories: Sequence[ir.Value]) -> None:
    attributes = records.attributes_of(record, ("memory",))
    ir.Operation.create(kind.OPERATION_NAME, [], [memories[record.memory]], attributes)


def build_wave(wave: Wave) -> None:
    create(WaveOp, wave, omit=("transfers",))
