"""Explains why a run stopped, from the state in which it did."""

from itertools import islice

from npuc.dialect.generic.tree import parse_type
from npuc.dialect.target import MAX_LOCK_VALUE, QUEUE_DEPTH, SHIM_ROW, WORD
from npuc.simulator import stream
from npuc.simulator.cores.control import MAX_TRIPS
from npuc.simulator.cores.memory import alignment_of
from npuc.simulator.engine import state
from npuc.simulator.engine.state import Fault
from npuc.simulator.errors import SimulatorFault
from npuc.simulator.image import Image
from npuc.simulator.names import Names
from npuc.simulator.registers import Field


def explain(image: Image, instructions: bytes) -> SimulatorFault:
    """The fault that the engine has recorded."""
    machine, names = image.machine, Names(image)
    fault, culprit = Fault(machine.fault), machine.culprit
    offset = names.stream_offset(culprit)
    if fault >= Fault.CORE_ACCESS:
        kind, details = _core_fault(names, fault)
    elif fault in (Fault.TRANSFER_RACE, Fault.CORE_RACE, Fault.SHARED_RACE):
        kind, details = "race", _race(names, fault)
        if fault == Fault.CORE_RACE and state.Access(machine.first).stream_offset >= 0:
            offset = state.Access(machine.first).stream_offset
    elif fault == Fault.LOCK_RANGE:
        kind = "lock overflow" if machine.second > 0 else "lock underflow"
        details = (
            f"{names.doing(culprit)} would bring {names.lock(state.Lock(machine.first))} to "
            f"{machine.second}, but a lock holds 0 to {MAX_LOCK_VALUE}"
        )
    elif culprit == machine or fault == Fault.QUEUE_OVERFLOW:
        offset = machine.position
        kind, details = _stream_fault(names, fault, instructions)
    else:
        kind, details = _channel_fault(names, fault)
    return SimulatorFault(kind, details, offset)


def _stream_fault(names: Names, fault: Fault, instructions: bytes) -> tuple[str, str]:
    machine = names.image.machine
    command = f"the command at byte {machine.position}"
    if fault == Fault.QUEUE_OVERFLOW:
        channel, oldest = state.Channel(machine.culprit.address), state.Task(machine.first)
        why = "is unfinished" if channel.pushed - channel.finished >= QUEUE_DEPTH else _UNPROVEN
        return "queue overflow", (
            f"{command} pushes a fifth task to {names.agent(channel)}, whose queue holds "
            f"{QUEUE_DEPTH}; the oldest, {names.task(oldest)}, {why}"
        )
    if fault == Fault.REWRITTEN:
        descriptor = state.Descriptor(machine.first)
        channel = descriptor.channel
        number = (descriptor.address - channel.tile.descriptors.address) // descriptor.SIZE
        recent = channel.pushed - descriptor.task <= state.TASK_RING
        task = names.task(channel.tasks[descriptor.task % state.TASK_RING]) if recent else "a task"
        why = _UNPROVEN if channel.finished > descriptor.task else "is still queued or running"
        return "descriptor rewritten in flight", (
            f"{command} writes descriptor {number} of {names.tile(channel.tile)}, but {task} on "
            f"{names.agent(channel)} uses it and {why}"
        )
    if fault == Fault.MISSING_BUFFER:
        return "out of bounds", (
            f"{command} names argument {machine.first}, but the call has {machine.buffer_count}"
        )
    if fault == Fault.UNKNOWN_REGISTER:
        register = stream.register_at(machine.first)
        if register.tile not in names.image.tiles:
            return "out of bounds", f"{command} writes to {register.tile}, outside the device"
        what = f"a mode of {register.port}" if register.kind == "control" else "a register"
        return "unsupported", (
            f"{command} sets {what} that the simulator lacks, at "
            f"{machine.first & 0xFFFFF:#x} in {register.tile}"
        )
    try:
        decoded = next(stream.decode(instructions, machine.position))
    except SimulatorFault as error:
        return error.kind, error.details
    return "malformed stream", f"{command} has a wrong size, place or alignment: {decoded}"


_UNPROVEN = "may be unfinished: no sync that the stream has passed shows that it has ended"


def _channel_fault(names: Names, fault: Fault) -> tuple[str, str]:
    machine = names.image.machine
    channel = state.Channel(machine.culprit.address)
    who = names.doing(channel)
    if fault == Fault.TRANSFER_BOUNDS:
        descriptor = channel.tile.descriptors[channel.descriptor]
        start, memory = machine.second * WORD, state.Memory(machine.first)
        if not memory:
            return "out of bounds", f"{who} starts at {start:#x}, where its DMA reaches no memory"
        shim = channel.tile.row == SHIM_ROW
        where = f"argument {descriptor.buffer - 1}" if shim else "the tile's memory"
        return "out of bounds", (
            f"{who} {'reads' if channel.sends else 'writes'} from offset {start} up to "
            f"{start + descriptor.span * WORD} of {where}, which has {memory.words * WORD} bytes"
        )
    if fault == Fault.INVALID_DESCRIPTOR:
        tile, number = channel.tile, machine.first
        written = number < tile.layout.descriptor_count and any(
            tile.descriptors[number].words[i] for i in range(tile.layout.descriptor_words)
        )
        why = "is not marked valid" if written else "was never written"
        if (
            tile.layout.own_memory
            and number // (tile.layout.descriptor_count // 2) != channel.number % 2
        ):
            why = "belongs to the channels of the other parity"
        return "invalid descriptor", f"{who}: that descriptor {why}"
    if fault == Fault.UNSUPPORTED_DESCRIPTOR:
        compressed = channel.tile.descriptors[channel.descriptor].fields[Field.UNSUPPORTED]
        if compressed:
            return "unsupported", f"{who} asks for compression, which the simulator lacks"
        return "invalid descriptor", f"{who} has padding, which only a sender can add"
    return "invalid descriptor", {
        Fault.UNPATCHED: f"{who} has no host address, since no address patch follows its write",
        Fault.UNREACHABLE_LOCK: f"{who} names lock {machine.first}, which is out of its reach",
        Fault.UNROUTED_PACKET: f"{who} sends packet {machine.first}, which no flow carries",
    }[fault]


def _race(names: Names, fault: Fault) -> str:
    machine = names.image.machine
    if fault == Fault.TRANSFER_RACE:
        first, second = state.Access(machine.second), state.Access(machine.first)
        where = names.address(first.memory, machine.third - first.memory.data.address)
        accesses = [names.access(first), names.access(second)]
    else:
        core = state.Core(machine.culprit.address)
        where = names.core_address(core, machine.second)
        if fault == Fault.CORE_RACE:
            mine = names.core_access(core, machine.third > 0, abs(machine.third) // 2)
            accesses = [mine, names.access(state.Access(machine.first))]
        else:
            mine = names.core_access(core, bool(machine.third & 1), core.stamp // 2)
            other = names.agent(state.Core(machine.first))
            accesses = [mine, f"{other} {'writes' if machine.third & 2 else 'reads'} it"]
    return "\n  ".join([f"no lock, stream or sync orders two accesses to {where}", *accesses])


def _core_fault(names: Names, fault: Fault) -> tuple[str, str]:
    image = names.image
    machine = image.machine
    core = state.Core(machine.culprit.address)
    function = image.program.functions.get(machine.first)
    op = next(islice((function or names.cores[core].program).walk(), machine.second, None))
    inside = f" in {function.attributes['sym_name']}" if function else ""
    who = f"{names.agent(core)}, at the {op.name} of aie.mlir line {op.line}{inside},"
    if fault == Fault.CORE_ACCESS:
        type_ = op.result.type if op.results else op.operands[0].type
        type_ = parse_type(type_.element) if op.name == "memref.copy" else type_
        alignment = alignment_of(type_, image.design.target.vector_alignment)
        verb = "reads" if op.results else "accesses" if op.name == "memref.copy" else "writes"
        access = f"{who} {verb} {type_.bytes} bytes at"
        where = names.core_address(core, machine.third)
        if machine.third % alignment:
            return "misaligned access", f"{access} {where}, which is no multiple of {alignment}"
        return "out of bounds", f"{access} {where}, beyond the buffer that its memref lies in"
    if fault == Fault.CORE_STACK:
        return (
            "stack overflow",
            f"{who} needs {machine.third} bytes of a stack of {core.stack_limit}",
        )
    if fault == Fault.CORE_RUNAWAY:
        return "runaway loop", f"{who} has a step below 1, or {MAX_TRIPS} or more iterations"
    if fault == Fault.CORE_DIVISION:
        return "invalid division", f"{who} divides by zero or overflows"
    message = op.attributes.get("msg")
    found = "finds its condition false" if message is None else f"reports {message!r}"
    return "failed assertion", f"{who} {found}"
