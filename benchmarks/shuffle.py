"""Runs the first call of each of `make accept`'s kernels under 20 shuffled schedules.

Every result, and every argument afterwards, must have the same bits each time. Arguments select
programs by name.
"""

import contextlib
import contextvars
import io
import sys
from unittest import mock

import numpy as np
from accept import programs

import npuc as npu
from npuc.dialect.target import TARGETS
from npuc.executable import Executable
from npuc.runtime.devices import SimDevice, use_device
from npuc.runtime.options import Options

DEVICES = [SimDevice(seed) for seed in (None, *range(20))]
RUN = Executable.run


def copy_on(device, argument):
    if not isinstance(argument, npu.DeviceTensor):
        return np.array(argument) if isinstance(argument, np.ndarray) else argument
    data = argument.stored_bytes()
    return npu.DeviceTensor.from_bytes(data, argument.shape, argument.dtype, device)


def outcome(executable, arguments, device):
    copies = [copy_on(device, argument) for argument in arguments]
    with use_device(device):
        results = RUN(executable, copies, Options(executable.target.name))
    return b"".join(np.asarray(value).tobytes() for value in (*results, *copies))


def outcomes_of(program, target):
    """For each kernel that the program calls, how many different outcomes it had."""
    counts = {}

    def shuffling(self, arguments, options):
        if self.text not in counts:
            apart = contextvars.Context()  # These runs stay out of the program's own profile.
            outcomes = {apart.run(outcome, self, arguments, device) for device in DEVICES}
            counts[self.text] = len(outcomes)
        return RUN(self, arguments, options)

    with (
        mock.patch.object(Executable, "run", shuffling),
        npu.options(target=target, device="sim"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        program()
    return list(counts.values())


def main():
    failed, chosen = False, sys.argv[1:] or [""]
    for name, program in programs():
        for target in TARGETS if any(part in name for part in chosen) else ():
            counts = outcomes_of(program, target)
            differing = sum(count > 1 for count in counts)
            print(f"{name}, {target}: {differing} of {len(counts)} kernels differ", flush=True)
            failed |= bool(differing)
    sys.exit(failed)


if __name__ == "__main__":
    main()
