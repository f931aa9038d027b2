"""Each fault of a stream that mlir-aie accepts in silence is named."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.dialect.aie import DesignError
from npuc.dialect.target import NPU2, Direction
from npuc.runtime.stream.check import check_stream, reach
from npuc.runtime.stream.commands import (
    Command,
    Dimension,
    PatchAddress,
    PushTask,
    Sync,
    WriteDescriptor,
)

IN, OUT = Direction.S2MM, Direction.MM2S
SIZES = [1024, 1024]
COPY: dict[str, Command] = {
    "read": WriteDescriptor(1, 0, 0, 256),
    "source": PatchAddress(1, 0, 0, 0),
    "start read": PushTask(1, 0, OUT, 0, 0),
    "fill": WriteDescriptor(1, 1, 0, 256),
    "start fill": PushTask(1, 1, IN, 0, 0),
    "drain": WriteDescriptor(1, 1, 24, 256),
    "start drain": PushTask(1, 1, OUT, 3, 24),
    "write": WriteDescriptor(1, 0, 1, 256),
    "destination": PatchAddress(1, 1, 1, 0),
    "start write": PushTask(1, 0, IN, 0, 1, token=True),
    "wait": Sync(1, IN, 0),
}


def changed(name: str, **fields: object) -> dict[str, list[Command]]:
    return {name: [COPY[name]._replace(**fields)]}


def test_a_sound_stream_passes_and_may_reuse_what_it_waited_for() -> None:
    check_stream([*COPY.values()] * 6, SIZES, NPU2)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (changed("source", offset=4), "command 2: .* ends at byte 1028 of host buffer 0, of 1024"),
        (changed("read", dimensions=(Dimension(8, 1), Dimension(32, 9))), "ends at byte 1148"),
        (
            changed("write", iteration=Dimension(2, 1)) | changed("start write", runs=2),
            "ends at byte 1028 of host buffer 1",
        ),
        (changed("fill", address=2**17 - 255), "ends at byte 524292, past the memtile"),
        (changed("source", buffer=2), "names host buffer 2, of 2"),
        ({"source": []}, "points at no host buffer"),
        ({"fill": []}, r"descriptor 0 of S2MM 0 of memtile \(1, 1\) was never written"),
        (changed("fill", next=1), "descriptor 1 of .* was never written"),
        (changed("fill", next=0), "never ends"),
        (changed("drain", id=2) | changed("start drain", id=2), "has the wrong parity"),
        (changed("start read", channel=1), r"MM2S 1 of shim \(1, 0\) has no flow"),
        ({"start read": [COPY["start read"]] * 5}, "command 6: .* already has 4 tasks"),
        (
            {"start fill": [COPY["start fill"], COPY["fill"]]},
            "descriptor 0 is rewritten while S2MM",
        ),
        (
            {"start read": [COPY["start read"], COPY["source"]]},
            "descriptor 0 is rewritten while MM2S",
        ),
        ({"wait": []}, r"ends without waiting for S2MM 0 of shim \(1, 0\)"),
        ({"wait": [COPY["wait"], COPY["start read"]]}, "ends without waiting for MM2S 0"),
        ({"start write": [COPY["start write"]] * 2}, "ends without waiting for S2MM 0"),
        (changed("start write", token=False), "waits for ever"),
    ],
)
def test_a_faulty_stream_is_refused(edits: dict[str, list[Command]], message: str) -> None:
    commands = [command for name in COPY for command in edits.get(name, [COPY[name]])]
    with pytest.raises(DesignError, match=message):
        check_stream(commands, SIZES, NPU2)


def test_a_call_passes_at_most_five_buffers() -> None:
    with pytest.raises(DesignError, match="6 host buffers"):
        check_stream([*COPY.values()], SIZES * 3, NPU2)


dimension = st.builds(Dimension, st.integers(1, 5), st.integers(1, 40))


@given(
    st.lists(dimension, min_size=1, max_size=3), st.integers(1, 150), dimension, st.integers(1, 7)
)
def test_reach_is_the_furthest_word(
    dimensions: list[Dimension], length: int, iteration: Dimension, runs: int
) -> None:
    steps = [range(size) for size, _ in dimensions[:-1]] + [range(length)]
    order = itertools.islice(itertools.product(*reversed(steps)), length)
    strides = [stride for _, stride in reversed(dimensions)]
    furthest = max(sum(map(math.prod, zip(at, strides, strict=True))) for at in order)
    furthest += max(run % iteration.size for run in range(runs)) * iteration.stride
    descriptor = WriteDescriptor(0, 0, 0, length, 0, tuple(dimensions), iteration)
    assert reach(descriptor, runs) == furthest + 1
