"""The planner's address arithmetic, against NumPy and against plain enumeration."""

import math
from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from npuc.dialect.dtypes import bf16
from npuc.dialect.evaluation.views import allocate
from npuc.dialect.target import SHIM
from npuc.passes.schedule.waves.patterns import descriptor_dimensions, words
from npuc.runtime.storage.arena import Arena
from npuc.runtime.storage.memory import elements
from npuc.runtime.stream.commands import Dimension

shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4)


@given(shapes, st.data())
def test_a_reshaped_view_has_the_same_elements_whenever_numpy_finds_one(shape, data):
    view = allocate(shape, bf16).transposed(data.draw(st.permutations(range(len(shape)))))
    memory = np.arange(view.storage.size // 2, dtype=np.uint16).view(np.uint8)
    new, left = [], math.prod(shape)
    while left > 1:
        new.append(data.draw(st.sampled_from([n for n in range(2, left + 1) if left % n == 0])))
        left //= new[-1]
    expected = elements(memory, view).view(np.uint16).reshape(new)
    reshaped = view.reshaped(new)
    assert (reshaped is not None) == np.shares_memory(expected, memory)
    if reshaped is not None:
        assert np.array_equal(elements(memory, reshaped).view(np.uint16), expected)


def addresses(pattern):
    steps = [range(0, size * stride, stride) for size, stride in reversed(pattern)]
    return [sum(offsets) for offsets in product(*steps)]


sizes, strides = st.sampled_from([1, 2, 3, 1024]), st.sampled_from([1, 2, 6, 1024, 2**21])
patterns = st.lists(st.builds(Dimension, sizes, strides), max_size=4)


@given(patterns.filter(lambda pattern: words(pattern) < 10_000))
def test_a_descriptor_visits_its_pattern_within_its_fields(pattern):
    dimensions = descriptor_dimensions(pattern)
    if dimensions is None:
        assert sum(size > 1 for size, _ in pattern) > 2 or any(s > 2**20 for _, s in pattern)
        return
    assert addresses(dimensions or [Dimension(words(pattern), 1)]) == addresses(pattern)
    assert len(dimensions) <= 3
    assert all(size <= SHIM.max_wrap for size, _ in dimensions[:-1])


@given(st.lists(st.tuples(st.integers(0, 2000), st.booleans()), max_size=30))
def test_an_arena_never_overlaps_and_gets_everything_back(requests):
    arena, held = Arena(2**16), {}
    for size, free_one in requests:
        start = arena.take(size)
        assert all(
            start + size <= other or other + length <= start for other, length in held.items()
        )
        held[start] = size
        if free_one:
            oldest = next(iter(held))
            arena.give_back(oldest, held.pop(oldest))
    for block in held.items():
        arena.give_back(*block)
    assert (arena.take(2**16), arena.take(1)) == (0, None)
