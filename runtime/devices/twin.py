"""A simulator that runs each dispatch twice: from `aie.mlir`, and from what mlir-aie made of it."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from npuc.dialect.errors import NpuError
from npuc.dialect.target import WORD
from npuc.runtime.cache import DiskCodeCache
from npuc.runtime.device import Buffer, Configuration
from npuc.runtime.devices.simulated import SimDevice
from npuc.runtime.installed.tools import Tool
from npuc.runtime.toolchain.acceptance import optimised, real_outputs
from npuc.runtime.toolchain.built_cores import with_built_cores
from npuc.simulator.array import Array
from npuc.simulator.host import HostBuffer


class TwinDevice(SimDevice):
    """Raises an NpuError unless both runs leave the same bits in every buffer."""

    def __init__(self, aiecc: Tool, opt: Path) -> None:
        super().__init__()
        self.compared = 0  # Dispatches.
        self._twin = Array(cache=DiskCodeCache())
        self._built = cache(
            lambda text: with_built_cores(text, optimised(real_outputs(text, aiecc)[0], opt))
        )

    def run(self, configuration: Configuration, stream: bytes, buffers: Sequence[Buffer]) -> None:
        own = [buffer for buffer in buffers if isinstance(buffer, HostBuffer)]
        copies = {buffer: buffer.copy() for buffer in set(own)}
        super().run(configuration, stream, buffers)
        self._twin.run(self._built(configuration.text), stream, [copies[each] for each in own])
        for number, buffer in enumerate(own):
            at = buffer.first_difference(copies[buffer])
            if at is not None:
                ours, real = (b.read(at, WORD).view(np.uint32)[0] for b in (buffer, copies[buffer]))
                raise NpuError(
                    f"byte {at} of buffer {number} starts {ours:#010x} from aie.mlir, and "
                    f"{real:#010x} from mlir-aie's code"
                )
        self.compared += 1
