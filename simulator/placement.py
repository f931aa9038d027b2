"""Gives buffers their addresses and locks their ids where the text does not, as aiecc would."""

from collections import defaultdict

from npuc.dialect.rounding import ceil_div, round_up
from npuc.dialect.target import Tile
from npuc.simulator.design import Buffer, Design
from npuc.simulator.errors import DesignError

UNPLACED = -1


def number_locks(design: Design) -> None:
    taken: dict[Tile, set[int]] = defaultdict(set)
    for lock in sorted(design.locks, key=lambda lock: lock.id == UNPLACED):
        ids = taken[lock.tile]
        if lock.id == UNPLACED:
            lock.id = min(set(range(len(ids) + 1)) - ids)
        if lock.id in ids or not 0 <= lock.id < lock.tile.kind.locks:
            raise DesignError(f"{lock.tile} has no free lock {lock.id}")
        ids.add(lock.id)


def place_buffers(design: Design, banks: dict[Buffer, int]) -> None:
    """Deals buffers out to the banks, largest first, or packs them if that fails."""
    stacks = {core.tile: core.stack_bytes for core in design.cores}
    by_tile: dict[Tile, list[Buffer]] = defaultdict(list)
    for buffer in design.buffers:
        by_tile[buffer.tile].append(buffer)
    for tile, buffers in by_tile.items():
        fixed = [buffer for buffer in buffers if buffer.address != UNPLACED]
        loose = [buffer for buffer in buffers if buffer.address == UNPLACED]
        loose.sort(key=lambda buffer: (buffer not in banks, -buffer.type.bytes))
        stack = stacks.get(tile, 0)
        if not _deal(tile, stack, fixed, loose, banks):
            _pack(stack, fixed, loose)
        _check(tile, stack, buffers)


def _place(buffer: Buffer, lowest: int) -> None:
    buffer.address = round_up(lowest, buffer.alignment)


def _deal(
    tile: Tile, stack: int, fixed: list[Buffer], loose: list[Buffer], banks: dict[Buffer, int]
) -> bool:
    count = tile.kind.banks
    size = tile.kind.memory_bytes // count
    free = [max(bank * size, stack) for bank in range(count)]
    for buffer in fixed:
        for bank in range(buffer.address // size, min(ceil_div(buffer.end, size), count)):
            free[bank] = max(free[bank], buffer.end)
    turn = 0
    for buffer in loose:
        order = [banks[buffer] % count] if buffer in banks else range(turn, turn + count)
        for bank in (bank % count for bank in order):
            _place(buffer, free[bank])
            if buffer.end <= (bank + 1) * size:
                free[bank] = buffer.end
                turn = turn if buffer in banks else bank + 1
                break
        else:
            return False
    return True


def _pack(stack: int, fixed: list[Buffer], loose: list[Buffer]) -> None:
    address = stack
    for buffer in loose:
        _place(buffer, address)
        for other in sorted(fixed, key=lambda other: other.address):
            if buffer.address < other.end and other.address < buffer.end:
                _place(buffer, other.end)
        address = buffer.end


def _check(tile: Tile, stack: int, buffers: list[Buffer]) -> None:
    end, below = stack, "the stack"
    for buffer in sorted(buffers, key=lambda buffer: buffer.address):
        if buffer.address < end:
            raise DesignError(f"in {tile}, buffer {buffer.name} overlaps {below}")
        end, below = buffer.end, f"buffer {buffer.name}"
    if end > tile.kind.memory_bytes:
        raise DesignError(f"{below} ends at {end}, past the memory of {tile}")
