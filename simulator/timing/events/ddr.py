"""The path to DDR: a port for each column, and then the parts that all columns share."""

from npuc.dialect.machines import DDR_BURST_BYTES, DDR_CHANNELS, DDR_LINE_BYTES
from npuc.dialect.target import WORD, Direction
from npuc.simulator.engine.patterns import locate, run_left
from npuc.simulator.timing.events.state import Channel, Model, Server

SERVERS_EACH_WAY = 1 + DDR_CHANNELS
SHARED_SERVERS = 1 + 2 * SERVERS_EACH_WAY


def request(channel: Channel, words: int) -> int:
    """Asks for the next words of a shim's transfer, and gives the time when they are through."""
    model = channel.model
    way = 1 + channel.sends * SERVERS_EACH_WAY
    position = channel.position
    end = position + words
    while position < end:
        run = run_left(channel.descriptor, position, end)
        address = (channel.first + locate(channel.descriptor, position)) * WORD
        _add_run(model, way, address, address + run * WORD)
        position += run
    if channel.sends:  # What is written counts as it is delivered.
        model.ddr_bytes[1] += words * WORD
    channel.tile.port.load = words * WORD * model.port_byte_times[channel.sends]
    return max(_serve(model, channel.tile.port), _serve_shared(model, way))


def fetch(model: Model, size: int) -> None:
    """Reads the firmware's next command. The wait for it is part of the time of a command."""
    way = 1 + Direction.MM2S * SERVERS_EACH_WAY
    start = (model.position + DDR_LINE_BYTES - 1) // DDR_LINE_BYTES * DDR_LINE_BYTES
    if start < model.position + size:
        _add_run(model, way, start, model.position + size)
        _serve_shared(model, way)


def _serve_shared(model: Model, way: int) -> int:
    done = _serve(model, model.ddr[0])
    for server in range(way, way + SERVERS_EACH_WAY):
        done = max(done, _serve(model, model.ddr[server]))
    return done


def _add_run(model: Model, way: int, start: int, stop: int) -> None:
    address = start // DDR_LINE_BYTES * DDR_LINE_BYTES
    stop = (stop + DDR_LINE_BYTES - 1) // DDR_LINE_BYTES * DDR_LINE_BYTES
    while address < stop:
        burst = address // DDR_BURST_BYTES
        size = min((burst + 1) * DDR_BURST_BYTES, stop) - address
        model.ddr[0].load += size
        model.ddr[way].load += size
        model.ddr[way + 1 + burst % DDR_CHANNELS].load += size
        address += size


def _serve(model: Model, server: Server) -> int:
    if not server.load:
        return 0
    duration = server.load * server.byte_time
    server.load = 0
    server.busy += duration
    server.free_at = max(server.free_at, model.now) + duration
    return server.free_at
