"""Fuzzes the reader of designs and the stream decoder: damage gives an NpuError, or is harmless."""

import contextlib
import re

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import npuc as npu
from npuc.dialect.target import NPU1, NPU2
from npuc.simulator import stream
from simulator.test_samples import sample

TARGET_OF = {"add_one": NPU1, "rtp_select": NPU2}
NAMES = st.sampled_from(list(TARGET_OF))
TOKEN = re.compile(r'"[^"\n]*"|[%^@#]?[\w.]+|\S')
ODD_TOKENS = [
    "",
    "-1",
    "0",
    "7",
    "64",
    "4294967296",
    "1.5",
    "true",
    '"x"',
    "[]",
    "f32",
    "%0",
    "^bb1",
]


@st.composite
def damaged_designs(draw: st.DrawFn) -> str:
    """A sample with one token replaced, or with one line dropped or doubled."""
    text = sample(draw(NAMES))[0]
    random = draw(st.randoms(use_true_random=True))  # Hypothesis would favour the first tokens.
    if random.random() < 0.2:
        lines = text.splitlines(keepends=True)
        at = random.randrange(len(lines))
        return "".join([*lines[:at], lines[at] * random.choice([0, 2]), *lines[at + 1 :]])
    words = [each for each in TOKEN.finditer(text) if len(each[0]) > 1 or each[0].isalnum()]
    old = random.choice(words)
    alike = [each[0] for each in words if each[0][0] == old[0][0]]
    new = random.choice(random.choice([ODD_TOKENS, alike]))
    return text[: old.start()] + new + text[old.end() :]


@settings(max_examples=200)
@given(damaged_designs())
def test_a_damaged_design_is_read_or_refused(text: str) -> None:
    with contextlib.suppress(npu.NpuError):
        simulation = npu.Simulation(text)
        scalars = [1 for each in simulation.parameters if each.kind != "memref"]
        assert len(simulation.instructions(*scalars)) % 4 == 0


@settings(max_examples=300)
@given(NAMES, st.data())
def test_a_damaged_stream_is_decoded_or_refused(name: str, data: st.DataObject) -> None:
    words = np.frombuffer(sample(name)[1], np.uint32)
    words = words[: data.draw(st.none() | st.integers(4, words.size))].copy()
    words[3] = words.nbytes
    values = st.sampled_from([0, 1, 3, 4, 0x80, 0x81, 2**31, 2**32 - 1]) | st.integers(0, 2**32 - 1)
    for _ in range(data.draw(st.integers(1, 3))):
        words[data.draw(st.integers(0, words.size - 1))] = data.draw(values)
    damaged = words.tobytes()[: data.draw(st.sampled_from([None, None, None, -1, 7]))]
    with contextlib.suppress(npu.NpuError):
        stream.check_header(damaged, TARGET_OF[name])
        offsets = [command.offset for command in stream.decode(damaged)]
        assert offsets == sorted(offsets) and all(0 < each < len(damaged) for each in offsets)
