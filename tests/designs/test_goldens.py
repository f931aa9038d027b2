"""The encoder and the printer against what the real mlir-aie made."""

import pytest
from designs import goldens
from designs.configurations import every_field

from npuc.dialect.target import TARGETS
from npuc.runtime.stream.encoder import stream_bytes
from npuc.runtime.stream.sequence import with_sequence
from npuc.runtime.toolchain.acceptance import stream_difference


@pytest.mark.parametrize("name", goldens.NAMES)
def test_the_stream_and_the_text_are_those_that_aiecc_saw(name: str) -> None:
    target = TARGETS[name.rpartition(".")[2]]
    design, real = goldens.load(name)
    configuration, commands, sizes = goldens.take_apart(design)
    assert stream_difference(stream_bytes(commands, target), real) is None
    same_text = with_sequence(configuration, commands, sizes, target) == design
    assert same_text  # Not compared here, since pytest would take minutes to show the difference.


def test_every_field_is_encoded_as_aiecc_does(target: str) -> None:
    _, real = goldens.load(f"fields.{target}")
    assert stream_bytes(every_field(TARGETS[target]), TARGETS[target]) == real
