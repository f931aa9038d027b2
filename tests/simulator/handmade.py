"""Writes small designs in generic form, without any of npuc's builders."""

from itertools import count

from npuc.dialect.context import new_context
from npuc.dialect.mlir import ir

S2MM, MM2S = 0, 1
_numbers = count()


def fresh() -> str:
    return f"%v{next(_numbers)}"


def constant(value: int, type_: str = "i32") -> tuple[str, str]:
    """Its name, and the line that defines it."""
    name = fresh()
    return name, f'{name} = "arith.constant"() <{{value = {value} : {type_}}}> : () -> {type_}\n'


def use_lock(lock: str, action: int, amount: int) -> str:
    name, line = constant(amount)
    properties = f"action = {action} : i32"
    return f'{line}"aie.use_lock"(%{lock}, {name}) <{{{properties}}}> : (index, i32) -> ()\n'


def acquire(lock: str, amount: int = 1) -> str:
    return use_lock(lock, 2, amount)


def release(lock: str, amount: int = 1) -> str:
    return use_lock(lock, 1, amount)


def loop(trips: int, body: str) -> str:
    (start, a), (stop, b), (step, c) = (constant(n, "index") for n in (0, trips, 1))
    return (
        f'{a}{b}{c}"scf.for"({start}, {stop}, {step}) ({{\n^bb0({fresh()}: index):\n{body}'
        '"scf.yield"() : () -> ()\n}) : (index, index, index) -> ()\n'
    )


def forever(*body: str) -> str:
    return loop(2**63 - 1, "".join(body))


def _numbers_of(values: tuple[int, ...]) -> str:
    return f"array<i64: {', '.join(map(str, values))}>"


def descriptor(
    buffer: str, type_: str, length: int, offset: int = 0, extra: str = "", **shape: tuple[int, ...]
) -> str:
    """`shape` may give `sizes` and `strides`."""
    parts = [f"static_len = {length} : i32", f"static_offset = {offset} : i32", extra]
    parts += [f"static_{name} = {_numbers_of(values)}" for name, values in shape.items()]
    properties = ", ".join(
        ["operandSegmentSizes = array<i32: 1, 0, 0, 0, 0>", *filter(None, parts)]
    )
    return f'"aie.dma_bd"(%{buffer}) <{{{properties}}}> : ({type_}) -> ()\n'


def packet(number: int) -> str:
    return f"packet = #aie.packet_info<pkt_type = 0, pkt_id = {number}>"


class Design:
    """Buffers, locks and the sequence's arguments (arg0, arg1, ...) go by their names."""

    def __init__(self, *arguments: str, device: int = 8) -> None:
        self.device = device
        self.types = {f"arg{number}": type_ for number, type_ in enumerate(arguments)}
        self.arguments = ", ".join(f"%{name}: {type_}" for name, type_ in self.types.items())
        self.tiles: dict[tuple[int, int], str] = {}
        self.body = ""
        self.sequence = ""

    def tile(self, place: tuple[int, int]) -> str:
        return self.tiles.setdefault(place, f"%tile_{place[0]}_{place[1]}")

    def buffer(self, place: tuple[int, int], name: str, type_: str, extra: str = "") -> None:
        self.types[name] = type_
        properties = f'sym_name = "{name}"{extra and ", "}{extra}'
        self.body += (
            f'%{name} = "aie.buffer"({self.tile(place)}) <{{{properties}}}> : (index) -> {type_}\n'
        )

    def locks(self, place: tuple[int, int], **initial: int) -> None:
        for name, value in initial.items():
            properties = f'init = {value} : i32, sym_name = "{name}"'
            self.body += (
                f'%{name} = "aie.lock"({self.tile(place)}) <{{{properties}}}> : (index) -> index\n'
            )

    def flow(
        self, source: tuple[int, int], sink: tuple[int, int], out: int = 0, into: int = 0
    ) -> None:
        self.body += (
            f'"aie.flow"({self.tile(source)}, {self.tile(sink)}) <{{dest_bundle = 1 : i32, '
            f"dest_channel = {into} : i32, source_bundle = 1 : i32, source_channel = {out} : i32}}>"
            " : (index, index) -> ()\n"
        )

    def packet_flow(
        self, number: int, source: tuple[int, int], sink: tuple[int, int], keep: bool = False
    ) -> None:
        ends = "".join(
            f'"aie.packet_{side}"({self.tile(place)}) <{{bundle = 1 : i32, channel = 0 : i32}}>'
            " : (index) -> ()\n"
            for side, place in (("source", source), ("dest", sink))
        )
        self.body += (
            f'"aie.packet_flow"() <{{ID = {number} : i8, keep_pkt_header = {str(keep).lower()}}}>'
            f' ({{\n{ends}"aie.end"() : () -> ()\n}}) : () -> ()\n'
        )

    def move(
        self, buffer: str, length: int, offset: int = 0, extra: str = "", **shape: tuple[int, ...]
    ) -> str:
        return descriptor(buffer, self.types[buffer], length, offset, extra, **shape)

    def ring(
        self, place: tuple[int, int], direction: int, *steps: str, channel: int = 0, extra: str = ""
    ) -> None:
        """A static chain that starts again after its last descriptor."""
        regions = ", ".join(f"{{\n{step}}}" for step in steps)
        name = "aie.memtile_dma" if place[1] == 1 else "aie.mem"
        properties = f"channel_dir = {direction} : i32, channel_index = {channel} : i32{extra}"
        self.body += (
            f'{fresh()} = "{name}"({self.tile(place)}) ({{\n'
            f'{fresh()} = "aie.dma"() <{{{properties}}}> ({regions}) : () -> i1\n'
            '"aie.end"() : () -> ()\n}) : (index) -> index\n'
        )

    def core(self, place: tuple[int, int], *body: str) -> None:
        self.body += (
            f'{fresh()} = "aie.core"({self.tile(place)}) ({{\n{"".join(body)}'
            '"aie.end"() : () -> ()\n}) : (index) -> index\n'
        )

    def functions(self, source: str) -> None:
        """Adds functions written in MLIR's custom syntax."""
        with new_context():
            module = ir.Module.parse(source)
            for op in module.body:
                self.body += op.get_asm(print_generic_op_form=True, use_local_scope=True) + "\n"

    def call(self, function: str, *buffers: str) -> str:
        names, types = (
            ", ".join(f"%{b}" for b in buffers),
            ", ".join(self.types[b] for b in buffers),
        )
        return f'"func.call"({names}) <{{callee = @{function}}}> : ({types}) -> ()\n'

    def start(
        self,
        direction: int,
        *steps: str,
        place: tuple[int, int] = (0, 0),
        channel: int = 0,
        token: bool | None = None,
        repeats: int = 0,
    ) -> str:
        """Adds a task to the sequence. Unless told otherwise, a shim's write issues a token."""
        name = fresh()
        token = (direction == S2MM and place[1] == 0) if token is None else token
        blocks = "".join(
            f"^bd{n}:\n{step}"
            + (f'"aie.next_bd"()[^bd{n + 1}]' if n + 1 < len(steps) else '"aie.end"()')
            + " : () -> ()\n"
            for n, step in enumerate(steps)
        )
        self.sequence += (
            f'{name} = "aiex.dma_configure_task"({self.tile(place)}) <{{channel = {channel} : i32, '
            f"direction = {direction} : i32, issue_token = {str(token).lower()}, "
            f"operandSegmentSizes = array<i32: 1, 0, 0>, repeat_count = {repeats} : i32}}> "
            f"({{\n{blocks}}}) : (index) -> index\n"
        )
        self.then("dma_start_task", name)
        return name

    def then(self, op: str, operand: str, properties: str = "") -> None:
        self.sequence += f'"aiex.{op}"({operand}) <{{{properties}}}> : (index) -> ()\n'

    def wait(self, task: str) -> None:
        self.then("dma_await_task", task)

    def exchange(self, sent: int, received: int) -> None:
        """Sends the start of arg0, and waits for the start of arg1."""
        self.start(MM2S, self.move("arg0", sent))
        self.wait(self.start(S2MM, self.move("arg1", received)))

    def __str__(self) -> str:
        tiles = "".join(
            f'{name} = "aie.tile"() <{{col = {column} : i32, row = {row} : i32}}> : () -> index\n'
            for (column, row), name in self.tiles.items()
        )
        return (
            f'"aie.device"() <{{device = {self.device} : i32}}> ({{\n{tiles}{self.body}'
            f'"aie.runtime_sequence"() <{{sym_name = "run"}}> ({{\n^bb0({self.arguments}):\n'
            f'{self.sequence}}}) : () -> ()\n"aie.end"() : () -> ()\n}}) : () -> ()\n'
        )


SHIM, MEMTILE, CORE = (0, 0), (0, 1), (0, 2)
WORDS = "memref<64xi32>"
HOST = "memref<256xi32>"
MAPS = """indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>,
    affine_map<(m, n, k) -> (m, n)>], iterator_types = ["parallel", "parallel", "reduction"]"""
ADD_ONE = f"""
func.func @work(%in: {WORDS}, %out: {WORDS}) {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c64 = arith.constant 64 : index
  %one = arith.constant 1 : i32
  scf.for %i = %c0 to %c64 step %c1 {{
    %x = memref.load %in[%i] : {WORDS}
    %y = arith.addi %x, %one : i32
    memref.store %y, %out[%i] : {WORDS}
  }}
  return
}}"""


def one_core(
    functions: str = ADD_ONE,
    *,
    omit: str = "",
    first: str = "",
    types: tuple[str, str] = (WORDS, WORDS),
    hosts: tuple[str, str] = (HOST, HOST),
    device: int = 8,
    spare: str = "",
) -> Design:
    """Shim to core to shim, with no sequence yet. The core calls `work(src, dst)` on each chunk.

    `omit` names a lock that the core leaves alone, and `first` is what it does before its loop.
    With the type of a `spare` buffer, `work` gets that too.
    """
    design = Design(*hosts, device=device)
    lengths = [int(type_.partition("<")[2].partition("x")[0]) for type_ in types]
    design.buffer(CORE, "src", types[0], "address = 1024 : i32")
    design.buffer(CORE, "dst", types[1], "address = 16384 : i32")
    if spare:
        design.buffer(CORE, "spare", spare, "address = 32768 : i32")
    design.locks(CORE, src_free=1, src_full=0, dst_free=1, dst_full=0)
    design.flow(SHIM, CORE)
    design.flow(CORE, SHIM)
    design.ring(
        CORE, S2MM, acquire("src_free") + design.move("src", lengths[0]) + release("src_full")
    )
    design.ring(
        CORE, MM2S, acquire("dst_full") + design.move("dst", lengths[1]) + release("dst_free")
    )
    design.functions(functions)
    before = [acquire(lock) for lock in ("src_full", "dst_free") if lock != omit]
    after = [release(lock) for lock in ("src_free", "dst_full") if lock != omit]
    call = design.call("work", "src", "dst", *["spare"] * bool(spare))
    design.core(CORE, first, forever(*before, call, *after))
    return design


def through_memtile(*, free: int = 1, send: dict[str, tuple[int, ...]] | None = None) -> Design:
    """Shim to memtile to shim, 64 words at a time."""
    design = Design(HOST, HOST)
    design.buffer(MEMTILE, "stage", WORDS)
    design.locks(MEMTILE, free=free, full=0)
    design.flow(SHIM, MEMTILE)
    design.flow(MEMTILE, SHIM)
    design.ring(MEMTILE, S2MM, acquire("free") + design.move("stage", 64) + release("full"))
    design.ring(
        MEMTILE, MM2S, acquire("full") + design.move("stage", 64, **(send or {})) + release("free")
    )
    return design
