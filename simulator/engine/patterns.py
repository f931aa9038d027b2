"""The order in which a descriptor visits its words."""

from npuc.simulator.engine.state import Pattern


def start_pattern(pattern: Pattern, length: int) -> None:
    """Makes it linear so far, with runs of one word."""
    pattern.length = length
    pattern.span = min(length, 1)
    pattern.run = 1
    pattern.rank = 0
    pattern.size0 = 1
    pattern.size1 = 1
    pattern.size2 = 1
    pattern.size3 = 1


def add_dimension(pattern: Pattern, wrap: int, stride: int) -> None:
    """Adds the next dimension outwards. A wrap of 0 leaves it to the length to end it."""
    inner = pattern.run * pattern.size0 * pattern.size1 * pattern.size2
    size = (pattern.length + inner - 1) // inner
    if wrap:
        size = min(size, wrap)
    if size <= 1:
        return
    # The highest word lies in the step that the transfer ends in, or in the full one before it.
    last = (pattern.length - 1) // inner % size
    pattern.span += last * stride
    if last:
        pattern.span = max(pattern.span, (last - 1) * stride + _extent(pattern))
    if pattern.rank == 0 and stride == pattern.run:
        pattern.run *= size
        return
    if pattern.rank == 0:
        pattern.size0 = size
        pattern.stride0 = stride
    elif pattern.rank == 1:
        pattern.size1 = size
        pattern.stride1 = stride
    elif pattern.rank == 2:
        pattern.size2 = size
        pattern.stride2 = stride
    else:
        pattern.size3 = size
        pattern.stride3 = stride
    pattern.rank += 1


def _extent(pattern: Pattern) -> int:
    """The span if every loop ran to its end."""
    extent = pattern.run + (pattern.size0 - 1) * pattern.stride0
    extent += (pattern.size1 - 1) * pattern.stride1 + (pattern.size2 - 1) * pattern.stride2
    return extent + (pattern.size3 - 1) * pattern.stride3


def locate(pattern: Pattern, position: int) -> int:
    """How far the word at `position` of the transfer lies from the first."""
    if pattern.rank == 0:
        return position
    step = position // pattern.run
    offset = position % pattern.run + step % pattern.size0 * pattern.stride0
    step //= pattern.size0
    offset += step % pattern.size1 * pattern.stride1
    step //= pattern.size1
    offset += step % pattern.size2 * pattern.stride2
    return offset + step // pattern.size2 * pattern.stride3


def run_left(pattern: Pattern, position: int, end: int) -> int:
    """How many words from `position` on, and before `end`, are adjacent."""
    return min(pattern.run - position % pattern.run, end - position)
