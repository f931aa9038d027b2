"""The model's state, as records that the engine, the cores' code and Python all see.

Times are in femtoseconds, so that a cycle and a byte of DDR are both whole numbers of them.
"""

from __future__ import annotations

from enum import IntEnum, auto

from npuc.simulator.engine.state import Layout, Pattern
from npuc.simulator.native.records import I64, U8, U32, Chain, Record, Table

SECOND = 10**15
LATEST = 2**62  # About 77 minutes.
CHUNK_WORDS = 2048  # The most that a transfer moves in one event,
DDR_CHUNK_WORDS = 1024  # and the most that it asks of DDR before another has its turn.
TASK_RING = 16
GRANULE_WORDS = 64  # Memory that holds control data is marked in pieces of this size.


class Stop(IntEnum):
    """Why the engine returned."""

    NONE = 0
    MARK = auto()  # The stream has reached `Model.mark`.
    STALLED = auto()  # Nothing more can happen.
    MALFORMED = auto()
    QUEUE_OVERFLOW = auto()
    INVALID_DESCRIPTOR = auto()
    RUNAWAY = auto()


class Kind(IntEnum):
    PROCESSOR = 0
    CHANNEL = 1
    CORE = 2


class Phase(IntEnum):
    IDLE = 0
    ACQUIRING = 1
    STARTING = 2  # It has its lock, and waits for DDR to answer or for its packet's route.
    MOVING = 3


class Request(IntEnum):
    """What a core's code returns."""

    ACQUIRE = 0
    RELEASE = 1
    NOTHING = 2  # It has looped for a while, perhaps for something that another agent must do.
    FINISH = 3


class Agent(Record):
    """A core, a DMA channel or the instruction processor. It has at most one event ahead."""

    model: Model
    kind: int
    index: int
    scheduled: int
    awaited: Lock
    next_waiter: Agent
    busy: int  # Charged when a piece of work starts,
    busy_until: int  # which ends then.
    span: Span  # Its latest in the timeline.


class Span(Record):
    agent: int
    start: int
    end: int


class Lock(Record):
    value: int
    waiters: Agent


class Descriptor(Pattern):
    words: U32
    fields: I64  # By `registers.Field`, once `decoded`.
    decoded: int
    noted: int  # A bit for each of its iterations that `TileState.used` has been told of.
    offset: int  # Of a shim's: bytes into its host buffer.


class TileState(Record):
    row: int
    layout: Layout
    data: U32
    words: int
    control: U8  # For each granule, whether it holds bytes that came from the instruction stream.
    used: U8  # For each granule, whether a descriptor has spanned it.
    locks: Table[Lock]
    descriptors: Table[Descriptor]
    channels: Table[Channel]  # Receivers, then senders.
    west: TileState
    east: TileState
    port: Server  # Of a shim. Its load is a time, since the two directions differ in speed.


class Route(Record):
    receiver: Channel
    packet: int  # The id that it carries, or -1 for a circuit.
    keeps_header: int


class Channel(Agent):
    tile: TileState
    sends: int
    tasks: I64  # A ring of queue words.
    pushed: int
    finished: int
    tokens: Lock
    phase: int
    runs: int  # That are left of the task.
    latency: int  # That is still to be paid for the task.
    descriptor: Descriptor
    memory: TileState  # Null in a shim, or out of bounds.
    first: int  # Word of the memory, or of the host buffer.
    position: int
    length: int
    # Of a sender:
    routes: Chain[Route]
    packet: int
    carries: int  # Whether its words are control data, and so are really moved.
    chunk: int  # Words on their way.
    # Of a receiver:
    senders: Chain[Channel]
    owner: Channel  # The sender whose packet is passing.
    fifo: U32
    fifo_count: int
    fifo_carries: int


class Core(Agent):
    code: int
    frame: I64  # The program's constants, then all its values.
    resume_at: int
    request: int
    lock: int  # Its place in `Model.locks`.
    amount: int
    lowest: int  # Address that its code may touch,
    reach: int  # and how far above that an access may start.
    scratch: int  # Where its stack variables and globals lie.
    fuel: int
    cycles: int  # Since its code was entered.
    macs: int
    multiplier_cycles: int
    latest_multiplier_cycles: int  # Those of the piece of work that it started last.
    accounts: I64  # Cycles in each function.


class Server(Record):
    """A part of the path to DDR. It serves one request after the other."""

    byte_time: int
    free_at: int
    busy: int
    load: int  # Bytes of the request that is being made.


class Model(Agent):
    """The whole array. As an agent it is the instruction processor."""

    now: int
    stop: int
    culprit: Agent
    progress: int  # Commands run and chunks moved.
    events: I64  # A heap of (time, agent).
    event_count: int
    columns: int
    rows: int
    tiles: Table[TileState]  # Column by column.
    locks: I64  # The addresses of those that the design names.
    lock_count: int
    stream: U8
    position: int  # Bytes.
    end: int
    mark: int
    paid: int  # Whether the time of the command at `position` has passed.
    synced: int  # Tiles that the current sync has heard from.
    staging: U32
    spans: Table[Span]  # Null unless a timeline is wanted.
    span_count: int
    span_limit: int
    span_gap: int  # Shorter pauses do not end a span.
    ddr: Table[Server]  # Both directions together; each with its channels; the columns' ports.
    ddr_bytes: I64  # Written, and read.
    port_byte_times: I64  # Likewise.
    cycle_time: int
    word_time: int  # On a stream.
    latencies: I64  # Of a shim task, by direction.
    write_time: int
    block_word_time: int
    patch_time: int


def halt(agent: Agent, stop: int) -> None:
    if not agent.model.stop:
        agent.model.stop = stop
        agent.model.culprit = agent
