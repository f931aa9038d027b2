"""Checks a stream's commands for faults that neither the encoder nor mlir-aie would notice.

A stream learns that work has ended only from a sync. On the channel that it names, the check
follows exactly what a sync proves. On the others it allows that a sync may prove any earlier task
done, as a wave's last write does; the simulator judges whether it did.

It refuses a transfer past a host buffer or a memtile, a descriptor that is unwritten, unpatched, of
the wrong parity or rewritten in flight, a channel with no flow, a fifth task in a queue, a wait
with no token, and a missing final wait.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from npuc.dialect import skeleton
from npuc.dialect.aie import DesignError
from npuc.dialect.aie.verify.descriptors import usable_descriptors
from npuc.dialect.aie.verify.design import Port
from npuc.dialect.target import (
    CORE_ROWS,
    MAX_HOST_BUFFERS,
    MAX_STREAM_BYTES,
    MEMTILE,
    MEMTILE_ROW,
    QUEUE_DEPTH,
    SHIM,
    SHIM_ROW,
    WORD,
    Direction,
    Target,
    Tile,
)
from npuc.runtime.stream.commands import Command, PatchAddress, PushTask, Sync, WriteDescriptor
from npuc.runtime.stream.encoder import HEADER_WORDS, encode

_Task = tuple[PushTask, list[int]]  # With the descriptors of its chain.


def check_stream(commands: Sequence[Command], buffer_sizes: Sequence[int], target: Target) -> None:
    """Raises an NpuError that names each faulty command. Sizes are in bytes."""
    size = (HEADER_WORDS + len(encode(commands, target).words)) * WORD
    problems = []
    if size > MAX_STREAM_BYTES:
        problems.append(f"it takes {size} bytes, and the driver has {MAX_STREAM_BYTES}")
    if len(buffer_sizes) > MAX_HOST_BUFFERS:
        problems.append(f"it has {len(buffer_sizes)} host buffers; at most {MAX_HOST_BUFFERS} fit")
    array = _Array(buffer_sizes, target)
    for number, command in enumerate(commands):
        problems += (f"command {number}: {problem}" for problem in array.run(command))
    problems += array.unfinished()
    if problems:
        raise DesignError(f"the instruction stream is not valid for {target.name}", problems)


def skeleton_ports(target: Target) -> set[Port]:
    """The channels of shims and memtiles that the skeleton routes."""
    entries = {skeleton.row_stream_column(target, row) for row in range(CORE_ROWS)}
    ports = set()
    for column in range(target.columns):
        shim, memtile = Tile(column, SHIM_ROW), Tile(column, MEMTILE_ROW)
        inputs = [skeleton.COLUMN_CHANNEL, *([skeleton.ROW_CHANNEL] if column in entries else [])]
        for tile, direction, channels in (
            (shim, Direction.MM2S, inputs),
            (shim, Direction.S2MM, [skeleton.WRITE_CHANNEL]),
            (memtile, Direction.S2MM, [*inputs, *skeleton.COLLECT_CHANNELS]),
            (memtile, Direction.MM2S, [*inputs, skeleton.DRAIN_CHANNEL]),
        ):
            ports |= {Port(tile, direction, channel) for channel in channels}
    return ports


def reach(descriptor: WriteDescriptor, runs: int) -> int:
    """One more than the last word that so many runs touch, counted from the address."""
    last, within = descriptor.length - 1, 1  # `within` words make one step of a dimension.
    furthest = full = 0  # Over the dimensions so far: up to the last word, and over a whole step.
    dimensions = descriptor.dimensions or ((descriptor.length, 1),)
    for axis, (size, stride) in enumerate(dimensions):
        steps = last // within if axis + 1 == len(dimensions) else last // within % size
        furthest = max(steps * stride + furthest, (steps - 1) * stride + full if steps else 0)
        full, within = full + (size - 1) * stride, within * size
    size, stride = descriptor.iteration or (1, 0)
    return furthest + (min(runs, size) - 1) * stride + 1


class _Array:
    """What the stream has written, and the tasks that may still be queued or running."""

    def __init__(self, buffer_sizes: Sequence[int], target: Target) -> None:
        self._sizes = buffer_sizes
        self._routed = skeleton_ports(target)
        self._descriptors: dict[tuple[Tile, int], WriteDescriptor] = {}
        self._patches: dict[tuple[Tile, int], PatchAddress] = {}
        self._runs: dict[tuple[Tile, int], int] = {}
        self._queues: dict[Port, list[_Task]] = defaultdict(list)

    def run(self, command: Command) -> Iterator[str]:
        match command:
            case WriteDescriptor(column, row, number):
                key = Tile(column, row), number
                yield from self._check_idle(*key)
                self._descriptors[key], self._runs[key] = command, 0
                self._patches.pop(key, None)
            case PatchAddress(column, number, buffer):
                yield from self._check_idle(Tile(column, SHIM_ROW), number)
                if buffer >= len(self._sizes):
                    yield f"it names host buffer {buffer}, of {len(self._sizes)}"
                else:
                    self._patches[Tile(column, SHIM_ROW), number] = command
            case PushTask(column, row, direction, channel):
                yield from self._push(Port(Tile(column, row), direction, channel), command)
            case Sync(column, direction, channel):
                yield from self._sync(Port(Tile(column, SHIM_ROW), direction, channel))

    def unfinished(self) -> Iterator[str]:
        for port, queue in self._queues.items():
            if queue:
                yield f"the stream ends without waiting for {port}"

    def _check_idle(self, tile: Tile, number: int) -> Iterator[str]:
        for direction in Direction:
            for port in (Port(tile, direction, n) for n in range(tile.kind.channels)):
                if any(number in chain for _, chain in self._queues.get(port, ())):
                    yield f"descriptor {number} is rewritten while {port} may still use it"

    def _push(self, port: Port, task: PushTask) -> Iterator[str]:
        if port not in self._routed:
            yield f"{port} has no flow"
        if len(self._queues[port]) >= QUEUE_DEPTH:
            yield f"{port} already has {QUEUE_DEPTH} tasks, which fill its queue"
        chain: list[int] = []
        self._queues[port].append((task, chain))
        number: int | None = task.id
        while number is not None:
            if number in chain:
                yield f"the chain from descriptor {task.id} of {port} never ends"
                return
            if (port.tile, number) not in self._descriptors:
                yield f"descriptor {number} of {port} was never written"
                return
            chain.append(number)
            yield from self._check_use(port, number, task.runs)
            number = self._descriptors[port.tile, number].next

    def _check_use(self, port: Port, number: int, runs: int) -> Iterator[str]:
        key, name = (port.tile, number), f"descriptor {number} of {port}"
        usable = usable_descriptors(port.tile.kind, port.channel)
        if number not in usable:
            yield f"{name} has the wrong parity: the channel uses {usable[0]} to {usable[-1]}"
        self._runs[key] += runs
        descriptor = self._descriptors[key]
        span = WORD * reach(descriptor, self._runs[key])
        if port.tile.kind is not SHIM:
            if (end := WORD * descriptor.address + span) > MEMTILE.memory_bytes:
                yield f"{name} ends at byte {end}, past the memtile's {MEMTILE.memory_bytes}"
        elif key not in self._patches:
            yield f"{name} points at no host buffer"
        else:
            _, _, buffer, offset = self._patches[key]
            if offset + span > (size := self._sizes[buffer]):
                yield f"{name} ends at byte {offset + span} of host buffer {buffer}, of {size}"

    def _sync(self, port: Port) -> Iterator[str]:
        queue = self._queues[port]
        tokens = [n for n, (task, _) in enumerate(queue) if task.token]
        if not tokens:
            yield f"it waits for ever: no task on {port} gives a token"
            return
        del queue[: tokens[0] + 1]
        for other, tasks in list(self._queues.items()):
            writes_host = other.tile.kind is SHIM and other.direction is Direction.S2MM
            if not writes_host and not any(task.token for task, _ in tasks):
                del self._queues[other]
