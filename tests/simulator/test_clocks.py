"""Narrow clocks know exactly what wide ones would."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytest
from ml_dtypes import bfloat16

import npuc as npu
from npuc.dialect.dtypes import Array
from npuc.runtime.devices import SimDevice, use_device
from npuc.simulator import array, clock_layout
from npuc.simulator.engine import state
from npuc.simulator.image import Image
from npuc.simulator.native.records import U32
from simulator import handmade
from simulator.handmade import CORE, MM2S, S2MM, SHIM, WORDS, acquire, forever, release


def words(image: Image, start: U32, count: int) -> Array:
    return image.arena.view(start.address, 4 * count).view(np.uint32)


def knowledge(image: Image) -> Array:
    """For each two agents, what the first has heard of the second."""
    machine, rows = image.machine, []
    size = machine.clock_words
    for agent in image.agents:
        if agent.group:
            first = agent.group.first
            narrow = words(image, agent.clock.at(first), state.NARROW_WORDS)
            links = narrow[state.WINDOW :].tolist()
            clock = np.max([words(image, machine.snapshots.at(n * size), size) for n in links], 0)
            window = clock[first : first + state.WINDOW]
            np.maximum(window, narrow[: state.WINDOW], out=window)
        else:
            clock = words(image, agent.clock, size)
        rows.append(clock[[other.index for other in image.agents]])
    return np.array(rows)


def assert_forms_agree(monkeypatch: pytest.MonkeyPatch, work: Any) -> list[int]:
    """Compares the clocks at the end of each dispatch. Gives the snapshots that were left."""
    seen: list[Array] = []
    left: list[int] = []
    finish = array.Array._finish

    def watched(self: array.Array, image: Image, *rest: Any) -> Sequence[object]:
        seen.append(knowledge(image))
        left.append(image.machine.snapshot_count)
        return finish(self, image, *rest)

    monkeypatch.setattr(array.Array, "_finish", watched)
    work()
    count = len(seen)
    monkeypatch.setattr(clock_layout, "_secluded_tiles", lambda program: set())
    work()
    assert len(seen) == 2 * count > 0
    for narrow, wide in zip(seen[:count], seen[count:], strict=True):
        assert narrow.any() and np.array_equal(narrow, wide)
    return left[:count]


@pytest.mark.parametrize("seed", [None, 1])
def test_in_a_product_on_the_whole_array(monkeypatch: pytest.MonkeyPatch, seed: int | None) -> None:
    a = np.ones((512, 1024), bfloat16)

    def work() -> None:
        with use_device(SimDevice(seed=seed)):
            for _ in range(4):
                npu.kernels.matmul(a, a.T)

    left = assert_forms_agree(monkeypatch, work)
    assert left != sorted(left)  # Some snapshots were dropped on the way.


@pytest.mark.parametrize("seed", [None, 1, 2, 3])
@pytest.mark.parametrize("length", [8, 64])  # A route can hold the shorter.
def test_from_core_to_core(monkeypatch: pytest.MonkeyPatch, length: int, seed: int | None) -> None:
    design, far = handmade.Design(handmade.HOST, handmade.HOST), (0, 4)
    design.functions(handmade.ADD_ONE)
    for source, sink in ((SHIM, CORE), (CORE, far), (far, SHIM)):
        design.flow(source, sink)
    for place in (CORE, far):
        src, dst = f"src{place[1]}", f"dst{place[1]}"
        for name in (src, dst):
            design.buffer(place, name, WORDS)
            design.locks(place, **{f"{name}_free": 1, f"{name}_full": 0})
        for way, name, before, after in ((S2MM, src, "free", "full"), (MM2S, dst, "full", "free")):
            step = design.move(name, length)
            design.ring(place, way, acquire(f"{name}_{before}") + step + release(f"{name}_{after}"))
        taken = acquire(f"{src}_full") + acquire(f"{dst}_free")
        given = release(f"{src}_free") + release(f"{dst}_full")
        design.core(place, forever(taken, design.call("work", src, dst), given))
    design.exchange(256, 256)

    def work() -> None:
        x, y = np.arange(256, dtype=np.int32), np.zeros(256, np.int32)
        simulation = npu.Simulation(str(design), seed=seed)
        for _ in range(2):
            simulation(x, y)
        assert np.array_equal(y, x + 2)

    assert_forms_agree(monkeypatch, work)
