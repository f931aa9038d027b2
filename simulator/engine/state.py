"""The array's state, as records that the engine, the cores' code and Python all see."""

from __future__ import annotations

from enum import IntEnum, auto

from npuc.dialect.target import CORE, MAX_PACKET_ID, WORD
from npuc.simulator.native.records import I64, U8, U32, Chain, Record, Table

POISON = 0x7FC07FC0  # What unwritten memory holds: a positive NaN as f32, bf16 and f16.
CHUNK_WORDS = 2048  # The most that one step of a transfer moves.
FIFO_WORDS = 32  # What a route holds while its receiver is not ready.
HISTORY = 4  # Releases that a lock tells apart.
TASK_RING = 8
NEVER = 1 << 62  # An epoch.
CIRCUIT = MAX_PACKET_ID + 1  # The place of a circuit flow among a channel's routes.
SITE_RING = 64
DEFERRED_RING = 256  # More than there are senders.
WINDOW, LINKS, NARROW_WORDS = 8, 7, 16  # A narrow clock: see `clocks`.
SNAPSHOTS_AT_ONCE = 1024  # So many are taken before those that nothing needs are dropped.
FUEL = 1 << 17  # Work between two looks for Ctrl-C, in loop iterations.

# Core memories lie TILE_PITCH apart, column by column, so a core finds its neighbours' at fixed
# distances from its own. The padding keeps equal addresses out of the same cache sets.
TILE_PITCH = CORE.memory_bytes + 4096 + 256
VIEW_BELOW, VIEW_BYTES = 4 * TILE_PITCH, 6 * TILE_PITCH

# A core stamps what it touches with twice its epoch: each whole granule, or each word of a smaller
# access, whose granule's stamp is then odd. A page has the latest stamp of any kind in it. These
# are indices into `Core.stamps`, whose tables all reach VIEW_BELOW bytes below the core's memory.
PAGE, GRANULE = 256, 32
PAGE_TOUCHES = 0
GRANULE_READS = VIEW_BYTES // GRANULE
GRANULE_WRITES = GRANULE_READS + VIEW_BYTES // GRANULE
WORD_READS = GRANULE_WRITES + VIEW_BYTES // GRANULE + VIEW_BELOW // WORD
WORD_WRITES = WORD_READS + VIEW_BYTES // WORD
STAMP_TABLES = {
    PAGE_TOUCHES: PAGE,
    GRANULE_READS: GRANULE,
    GRANULE_WRITES: GRANULE,
    WORD_READS: WORD,
    WORD_WRITES: WORD,
}


class Fault(IntEnum):
    """Why a run stopped. The comments give `Machine.culprit`, `first` and `second`."""

    NONE = 0
    INTERRUPTED = auto()
    LOCK_RANGE = auto()  # Agent, lock, the value it would have.
    QUEUE_OVERFLOW = auto()  # Channel, the oldest task.
    REWRITTEN = auto()  # Stream, descriptor.
    INVALID_DESCRIPTOR = auto()  # Channel, descriptor id.
    UNPATCHED = auto()  # Channel.
    UNREACHABLE_LOCK = auto()  # Channel, lock id.
    TRANSFER_BOUNDS = auto()  # Channel, memory (null if there is none), first word.
    UNSUPPORTED_DESCRIPTOR = auto()  # Channel.
    UNROUTED_PACKET = auto()  # Channel, packet id.
    TRANSFER_RACE = auto()  # Agent, its access, the other; `third` is the word's host address.
    CORE_RACE = auto()  # Core, access, byte offset; `third` is its stamp, negative for a read.
    SHARED_RACE = auto()  # Core, the other core, byte offset; `third` is 1 + 2 for who wrote.
    MALFORMED_COMMAND = auto()
    UNKNOWN_REGISTER = auto()  # Stream, address.
    MISSING_BUFFER = auto()  # Stream, index.
    LOAD_CONFIGURATION = auto()  # No fault: the stream asks Python to load the one numbered first.
    # Those of core code: core, the function's id, the op's number in it; `third` is an address.
    CORE_ACCESS = auto()  # Out of bounds or misaligned.
    CORE_STACK = auto()
    CORE_DIVISION = auto()
    CORE_RUNAWAY = auto()
    CORE_ASSERTION = auto()
    STAND_IN_FAILED = auto()


class Kind(IntEnum):
    STREAM = 0
    CHANNEL = 1
    CORE = 2


class Phase(IntEnum):
    """What a channel is doing."""

    IDLE = 0
    ACQUIRING = 1
    MOVING = 2


class Rest(IntEnum):
    """What a dispatch has left behind."""

    NOTHING = 0
    TOKENS = 1
    DATA = 2


class Pause(IntEnum):
    """Why a core's code returned."""

    BLOCKED = 0
    SPINNING = 1  # It has looped for long, perhaps for something that another agent must do.
    FINISHED = 2


class Group(Record):
    """The agents of a tile that has narrow clocks."""

    first: int  # The lowest of their indices, and the start of their window.


class Agent(Record):
    """Whatever acts on its own: a core, a DMA channel or the instruction processor."""

    machine: Machine
    kind: int
    index: int  # Of its entry in every clock.
    clock: U32  # For each agent, how much of its work is known to precede this one's next.
    group: Group  # Null if that clock is wide. If not, only the group's entries can be read there.
    lane: int  # For its links in narrow clocks.
    scheduled: int
    patient: int  # It lets all others go first, as a broadcast does: see `scheduler`.
    awaited: Lock
    wanted: int  # From `awaited`, as a descriptor would put it.
    next_waiter: Agent


class Lock(Record):
    """A semaphore that hands each taker the clock of the releases whose units it takes."""

    value: int
    waiters: Agent
    group: Group  # Null if its clocks are wide.
    clocks: U32  # A ring of HISTORY, each covering those before it.
    newest: int
    count: int
    used: int
    untracked: int  # Units from the initial value, which order nothing.
    last_giver: Agent
    units0: int  # What is left of each release in the ring.
    units1: int
    units2: int
    units3: int


class Memory(Record):
    data: U32
    written: U8  # A bit for each word.
    words: int


class Pattern(Record):
    """The order of a transfer: runs of adjacent words, in up to four nested loops."""

    length: int
    span: int  # From the first word to just past the highest.
    run: int
    rank: int
    size0: int
    stride0: int
    size1: int
    stride1: int
    size2: int
    stride2: int
    size3: int
    stride3: int


class Descriptor(Pattern):
    checked: Channel  # For which it was found valid, and the following were looked up.
    acquired: Lock
    wanted: int
    released: Lock  # Null until its first release,
    units: int
    following: int  # The next descriptor, or -1.
    stream_words: int
    iterates: int
    packet: int
    memory: Memory  # Null until its first run, and if each run has to look again.
    first: int
    padded: int
    end: int  # The epoch of its channel when it last ended.
    decoded: int
    words: U32  # The registers.
    fields: I64  # Their values by `registers.Field`, and the pattern, once `decoded`.
    buffer: int  # Of a shim: the host buffer's index plus 1, or 0 before the address patch,
    offset: int  # and bytes into it.
    channel: Channel  # Which used it last,
    task: int  # in the task with this serial number.


class Access(Pattern):
    """One run of a descriptor. Its n-th word is epoch `start + n` of its agent."""

    agent: Agent
    memory: Memory
    first: int  # Word of `memory`.
    low: int  # The same, as a host address in words.
    start: int
    done: int
    writes: int
    clean: int  # The whole span was written before, so the shadow bits need no care.
    suspect: int  # It may overlap an unordered access, so each chunk is checked.
    descriptor: int
    stream_offset: int


class Log(Record):
    """An agent's latest accesses to one tile's memory, or to the host's."""

    next: Log  # Of the same memory.
    low: int  # Bounds on all that it ever held, which rule most logs out unread.
    high: int
    writes: int
    end: int  # The epoch with which its newest access ends, at the latest.
    agent: Agent
    entries: Table[Access]
    mask: int
    count: int
    listed: int
    crowded: int  # Its bounds overlap those of another log.
    watches: Chain[Watch]


class Watch(Record):
    """A core's place in the log of a memory that it can reach."""

    core: Core
    log: Log
    checked: int
    due: int  # The core need not look before it has heard of this epoch of the log's agent.
    index: int  # The agent's, or 0 if the core's clock has no entry for it.
    known: I64  # For each entry, the core's epoch that preceded it.


class Sharing(Record):
    """A range of bytes, counted from a core's own memory, that another core reaches too."""

    other: Core
    low: int
    high: int


class Layout(Record):
    """`registers.Layout`, with the limits of that kind of tile."""

    descriptors: int
    descriptor_count: int
    descriptor_words: int
    receivers: int
    senders: int
    channel_count: int
    locks: int
    lock_count: int
    own_memory: int
    own_locks: int
    fields: I64  # Word, shift and mask of each.


class TileState(Memory):
    row: int
    layout: Layout
    locks: Table[Lock]
    descriptors: Table[Descriptor]
    channels: Table[Channel]  # Receivers, then senders.
    logs: Log  # The first shim's stand for the host's memory.
    stream_log: Log
    core: Core
    west: TileState
    east: TileState


class Task(Record):
    descriptor: int
    runs: int
    token: int
    stream_offset: int  # -1 for a task of the configuration.
    endless: int  # Its chain is a ring in a tile, so it may outlast the dispatch.
    end: int  # The channel's epoch when it finished.


class Route(Record):
    receiver: Channel
    keeps_header: int
    seen: U32  # A narrow clock, whose links the sender has followed.


class Routes(Record):
    """Where one packet id, or a circuit, leads."""

    all: Chain[Route]


class Channel(Agent):
    tile: TileState
    sends: int
    number: int
    control: int  # The register.
    pad_value: int
    tasks: Table[Task]  # A ring, by serial number.
    pushed: int
    finished: int
    queue: Lock  # A unit for each waiting task,
    tokens: Lock  # and for each token that no sync has taken.
    token_route: int
    phase: int
    runs: int
    descriptor: int
    active: Descriptor  # That one, while it moves.
    remaining: int  # Stream words of the descriptor, without a header.
    memory: Memory
    first: int
    access: Access  # Null until the descriptor's first word.
    logs: Table[Log]  # For the memory to the west, its own, and to the east.
    # Of a sender:
    routes: Table[Routes]
    current: Chain[Route]
    header: int  # With bit 32 set, while it is still to be sent.
    packet: int
    blocker: Channel  # The receiver that it waits for, if it knows.
    # Of a receiver:
    senders: Chain[Channel]
    owner: Channel  # The sender whose packet is passing.
    fifo: U32
    fifo_written: int
    fifo_count: int
    fifo_clock: U32


class Core(Agent):
    code: int
    frame: I64  # Parameters, then all values that outlive a pause.
    control: int  # The register.
    resume_at: int
    pause: int
    memory: U8
    written: U8
    stamps: U32
    stamp: int
    stack: int
    stack_limit: int
    fuel: int
    macs: int
    vector_elements: int
    scalar_elements: int
    site: int  # The number of its latest lock op,
    sites: I64  # and of the one before each recent epoch.
    watches: Chain[Watch]
    sharings: Chain[Sharing]


class Signals(Record):
    """Functions of Python's C API, and room for the exception that a signal handler raised."""

    take_interpreter: int
    leave_interpreter: int
    run_handlers: int
    fetch_error: int
    error: I64


class Machine(Agent):
    """The whole array. As an agent it is the instruction processor."""

    fault: int
    culprit: Agent
    first: int
    second: int
    third: int
    columns: int
    rows: int
    tiles: Table[TileState]  # Column by column.
    agents: Chain[Agent]
    cores: Chain[Core]
    channels: Chain[Channel]  # Those with a flow.
    clock_words: int
    spare_clock: U32
    narrow: U32  # All narrow clocks, one after the other.
    narrow_count: int
    snapshots: U32
    snapshot_count: int
    snapshot_limit: int
    snapshot_numbers: U32
    strict: int  # Or else races are not looked for, and the stream is slower than all the rest.
    ready: I64
    ready_count: int
    deferred: I64  # A ring of agents that run only when no other is ready.
    deferred_count: int
    deferred_taken: int
    random: int  # 0 unless the schedule is shuffled.
    fuel: int
    idle_rounds: int
    signals: Signals
    stand_in: int  # The callback for kernels that are Python functions.
    stream: U8
    position: int  # Bytes.
    end: int
    synced: int  # Tiles that the current sync has heard from.
    buffers: Table[Memory]
    buffer_count: int
    ddr_words: I64  # By column.
    # The chunk on its way from a sender to its receivers:
    chunk: U32
    chunk_written: U8
    staging: U32
    staging_written: U8
    all_written: U8


def fail(agent: Agent, fault: int, first: int, second: int, third: int) -> None:
    """Stops the run, unless an earlier fault has."""
    machine = agent.machine
    if not machine.fault:
        machine.fault = fault
        machine.culprit = agent
        machine.first = first
        machine.second = second
        machine.third = third


def wake(agent: Agent) -> None:
    if not agent.scheduled:
        machine = agent.machine
        agent.scheduled = True
        if agent.patient and not machine.random:
            machine.deferred[machine.deferred_count % DEFERRED_RING] = agent.address
            machine.deferred_count += 1
        else:
            make_ready(machine, agent)


def make_ready(machine: Machine, agent: Agent) -> None:
    machine.ready[machine.ready_count] = agent.address
    machine.ready_count += 1


def draw(machine: Machine) -> int:
    """The next 31 bits of the shuffle."""
    machine.random = machine.random * 6364136223846793005 + 1442695040888963407 | 1
    return machine.random >> 33 & 0x7FFFFFFF
