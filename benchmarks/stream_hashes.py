"""Prints a hash of every instruction stream of the library, the examples and some random programs.

A change that should leave the generated streams as they are gives the same output before and after.
"""

import argparse
import contextlib
import hashlib
import io
import tempfile
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import accept
import fuzz
from random_programs import generate, judge

import npuc as npu
from npuc.runtime.devices import SimDevice, use_device


class HashingDevice(SimDevice):
    def __init__(self):
        super().__init__()
        self.hash, self.dispatches = hashlib.sha256(), 0

    def run(self, configuration, stream, buffers):
        self.hash.update(stream)
        self.dispatches += 1
        super().run(configuration, stream, buffers)


def random_program(seed):
    with tempfile.TemporaryDirectory() as folder:
        judge(generate(seed, fuzz.kind_of(None, seed)), Path(folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of programs (default: all)")
    parser.add_argument("--random", type=int, default=200, help="how many random programs")
    options = parser.parse_args()
    with mock.patch.object(accept, "RANDOM_PROGRAMS", 0):
        programs = dict(accept.programs())
    programs |= {f"random.{seed}": partial(random_program, seed) for seed in range(options.random)}
    warnings.simplefilter("ignore")
    for name, program in programs.items():
        if any(part in name for part in options.names or [""]):
            for target in ("npu1", "npu2") if name.startswith("kernels.") else ("npu2",):
                device, quiet = HashingDevice(), contextlib.redirect_stdout(io.StringIO())
                with use_device(device), npu.options(target=target), quiet:
                    program()
                print(name, target, device.dispatches, device.hash.hexdigest()[:16], flush=True)


if __name__ == "__main__":
    main()
