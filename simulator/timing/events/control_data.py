"""The only bytes that the model moves: those that the instruction stream wrote into a tile.

Cores may steer by them, wherever DMAs have taken them since.
"""

from npuc.dialect.target import WORD
from npuc.simulator.engine.patterns import locate, run_left
from npuc.simulator.native.primitives import copy_bytes
from npuc.simulator.native.records import U32
from npuc.simulator.timing.events.state import GRANULE_WORDS, Channel, TileState


def write(tile: TileState, first: int, values: U32, count: int) -> None:
    copy_bytes(tile.data.at(first), values, count * WORD)
    for granule in range(first // GRANULE_WORDS, (first + count - 1) // GRANULE_WORDS + 1):
        tile.control[granule] = True


def is_carried(sender: Channel) -> bool:
    """Whether there is any among the words that the sender's descriptor spans."""
    found = 0
    if sender.memory and sender.length:
        last = sender.first + sender.descriptor.span - 1
        for granule in range(sender.first // GRANULE_WORDS, last // GRANULE_WORDS + 1):
            found |= sender.memory.control[granule]
    return found != 0


def forget(receiver: Channel) -> None:
    """Unmarks what a linear descriptor is about to overwrite."""
    if receiver.memory and receiver.descriptor.span == receiver.length:
        first = (receiver.first + GRANULE_WORDS - 1) // GRANULE_WORDS
        for granule in range(first, (receiver.first + receiver.length) // GRANULE_WORDS):
            receiver.memory.control[granule] = False


def gather(sender: Channel, values: U32, count: int) -> None:
    done = 0
    while done < count:
        position = sender.position + done
        run = run_left(sender.descriptor, position, sender.position + count)
        source = sender.memory.data.at(sender.first + locate(sender.descriptor, position))
        copy_bytes(values.at(done), source, run * WORD)
        done += run


def scatter(receiver: Channel, values: U32, count: int) -> None:
    done = 0
    while receiver.memory and done < count:
        position = receiver.position + done
        run = run_left(receiver.descriptor, position, receiver.position + count)
        first = receiver.first + locate(receiver.descriptor, position)
        write(receiver.memory, first, values.at(done), run)
        done += run
