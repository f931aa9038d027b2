"""One fault at a time in a correct design: each is caught, and its message names the place."""

import re
from dataclasses import replace

import pytest
from tensors import normal

import npuc as npu
from npuc.runtime.devices import SimDevice, use_device
from npuc.runtime.stream.commands import WriteDescriptor
from npuc.runtime.stream.encoder import stream_bytes

ARGUMENTS = normal((40, 960), npu.bf16), normal((960, 64), npu.bf16, seed=1)


@npu.jit(target="npu1", check=True)
def product(a, b):
    return a @ b


LINE = f"{__file__}:{product.location.line + 2}:"


class Tampering(SimDevice):
    """Changes the design's text, or the first descriptor that `change` alters, before it runs."""

    def __init__(self, edit=lambda text: text, change=lambda descriptor: descriptor):
        super().__init__()
        self.edit, self.change = edit, change

    def run(self, configuration, stream, buffers):
        (dispatch,) = product.compile(*ARGUMENTS).dispatches(*ARGUMENTS)
        commands = dispatch.commands
        assert stream_bytes(commands, configuration.target) == stream
        for number, command in enumerate(commands):
            if isinstance(command, WriteDescriptor) and self.change(command) != command:
                commands[number] = self.change(command)
                break
        edited = replace(configuration, text=self.edit(configuration.text))
        super().run(edited, stream_bytes(commands, configuration.target), buffers)


def message(**fault):
    with use_device(Tampering(**fault)), pytest.raises(npu.NpuError) as caught:
        product(*ARGUMENTS)
    assert LINE in str(caught.value)
    return caught.value.message


def test_the_design_is_correct_as_it_stands():
    with use_device(Tampering()):
        assert product(*ARGUMENTS).shape == (40, 64)


def test_a_dropped_lock_release():
    def edit(text):
        lock = re.search(r'(%\w+) = "aie.lock".*"result_full_0_2"', text)[1]
        edited, count = re.subn(rf'"aie.use_lock"\({lock}, \S+\) {{action = 1 .*', "", text)
        assert count == 1
        return edited

    assert re.search(r"(?s)deadlock.*\(0, 2\).*result_full_0_2", message(edit=edit))


def test_a_wrong_stride():
    def change(descriptor):
        if descriptor.row != 0 or len(descriptor.dimensions) < 2:
            return descriptor
        run, rows, *others = descriptor.dimensions
        return descriptor._replace(dimensions=(run, rows._replace(stride=rows.stride - 1), *others))

    assert re.search(r"check failed: .* at worst, at \[\d+, \d+\]", message(change=change))


def test_a_short_transfer():
    def change(descriptor):
        return descriptor._replace(length=descriptor.length - (descriptor.row == 0))

    assert re.search(r"(?s)deadlock.*\(0, 1\).*S2MM", message(change=change))


def test_floor_rounding():
    def edit(text):
        """Without the product in its own body, mlir-aie leaves a core rounding down."""
        start = text.index('"aie.core"')
        pattern = r'"vector.contract"\(%\w+, %\w+, (%\w+)\).*-> (vector<4x4xf32>)'
        return text[:start] + re.sub(pattern, r'"vector.shape_cast"(\1) : (\2) -> \2', text[start:])

    assert re.search(r"check failed: .* at worst, at \[\d+, \d+\]", message(edit=edit))
