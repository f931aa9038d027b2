"""Words for the engine's records, in the terms of the design."""

from functools import cached_property
from itertools import islice

from npuc.dialect.target import MEMTILE_ROW, Tile
from npuc.simulator.design import Buffer
from npuc.simulator.engine import state
from npuc.simulator.image import Image


class Names:
    def __init__(self, image: Image) -> None:
        self.image = image
        self.ports = {channel: port for port, channel in image.channels.items()}
        self.cores = {record: core for core, record in image.cores.items()}
        self.places = {record: tile for tile, record in image.tiles.items()}
        self.places[image.outside] = Tile(-1, MEMTILE_ROW)

    @cached_property
    def locks(self) -> dict[state.Lock, tuple[Tile, int]]:
        return {
            record.locks[number]: (tile, number)
            for record, tile in self.places.items()
            for number in range(tile.kind.locks)
        }

    def tile(self, tile: state.TileState) -> str:
        return str(self.places[tile])

    def agent(self, agent: state.Agent) -> str:
        if agent.kind == state.Kind.CHANNEL:
            return str(self.ports[state.Channel(agent.address)])
        if agent.kind == state.Kind.CORE:
            return str(self.cores[state.Core(agent.address)].tile)
        return "the stream"

    def line(self, core: state.Core, site: int) -> int:
        return next(islice(self.cores[core].program.walk(), site, None)).line

    def doing(self, agent: state.Agent) -> str:
        """The agent, and where in its work it is."""
        if agent.kind == state.Kind.CHANNEL:
            channel = state.Channel(agent.address)
            origin = self.origin(self.current_task(channel).stream_offset)
            return f"{self.agent(agent)} (descriptor {channel.descriptor}, {origin})"
        if agent.kind == state.Kind.CORE:
            core = state.Core(agent.address)
            return f"{self.agent(agent)} (aie.mlir line {self.line(core, core.site)})"
        return f"the stream (byte {self.image.machine.position})"

    @staticmethod
    def current_task(channel: state.Channel) -> state.Task:
        return channel.tasks[channel.finished % state.TASK_RING]

    @staticmethod
    def origin(stream_offset: int) -> str:
        return "static" if stream_offset < 0 else f"pushed at stream byte {stream_offset}"

    def task(self, task: state.Task) -> str:
        return f"the task from descriptor {task.descriptor} ({self.origin(task.stream_offset)})"

    def stream_offset(self, agent: state.Agent) -> int:
        if agent.kind == state.Kind.CHANNEL:
            offset = self.current_task(state.Channel(agent.address)).stream_offset
            if offset >= 0:
                return offset
        return self.image.machine.position

    def lock(self, lock: state.Lock) -> str:
        tile, number = self.locks[lock]
        named = (k.name for k in self.image.design.locks if (k.tile, k.id) == (tile, number))
        name = next(named, "")
        return f"lock {number}{f' ({name})' if name else ''} of {tile}"

    def tile_address(self, tile: Tile, address: int) -> str:
        for buffer in self.image.design.buffers:
            if buffer.tile == tile and buffer.address <= address < buffer.end:
                offset = address - buffer.address
                return f"address {address:#x} of {tile} (byte {offset} of buffer {buffer.name})"
        return f"address {address:#x} of {tile}"

    def address(self, memory: state.Memory, offset: int) -> str:
        if tile := self.places.get(state.TileState(memory.address)):
            return self.tile_address(tile, offset)
        number = (memory.address - self.image.machine.buffers.address) // memory.SIZE
        return f"offset {offset} of argument {number}"

    def core_address(self, core: state.Core, offset: int) -> str:
        owner = self.cores[core]
        for item in self.image.program.cores[owner].parameters:
            if isinstance(item, Buffer):
                address = offset - self.image.offset_of(item.tile, owner)
                if 0 <= address < item.tile.kind.memory_bytes:
                    return self.tile_address(item.tile, address)
        return self.tile_address(owner.tile, offset)

    def access(self, access: state.Access) -> str:
        if access.agent.kind == state.Kind.STREAM:
            return f"the stream writes it (byte {access.stream_offset})"
        return (
            f"{self.agent(access.agent)} {'writes' if access.writes else 'reads'} it "
            f"(descriptor {access.descriptor}, {self.origin(access.stream_offset)})"
        )

    def core_access(self, core: state.Core, writes: bool, epoch: int) -> str:
        what = f"{self.agent(core)} {'writes' if writes else 'reads'} it"
        if epoch == 1:
            return f"{what} before its first lock operation"
        if core.stamp // 2 - epoch >= state.SITE_RING:
            return what
        line = self.line(core, core.sites[epoch % state.SITE_RING])
        return f"{what} after the lock operation of aie.mlir line {line}"
