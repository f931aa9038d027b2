"""The first call of a kernel in a new process, with an empty disk cache and with a full one."""

import os
import subprocess
import sys
import tempfile

TRIALS = 3

PROGRAM = """
import time
import numpy as np
import npuc as npu
from npuc.kernels import matmul

a = np.ones((256, 256), npu.bf16.numpy)
with npu.options(device="sim", target="npu2"), npu.profile() as counts:
    start = time.perf_counter()
    result = matmul(a, a)
    print(time.perf_counter() - start, counts.compilations)
assert (result == 256).all()
"""


def first_call(cache: str) -> tuple[float, int]:
    environment = os.environ | {"NPUC_CACHE_DIR": cache}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    seconds, compilations = output.split()
    return float(seconds), int(compilations)


def main() -> None:
    cold, warm = [], []
    for _ in range(TRIALS):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(first_call(cache))
            warm.append(first_call(cache))
    print(f"First call of a 256³ bf16 product on the simulator (measured, best of {TRIALS})")
    for name, trials in (("empty cache", cold), ("full cache", warm)):
        seconds, compilations = min(trials)
        print(f"  {name:<12} {seconds:6.2f} s  compilations: {compilations}")
    print(f"  {'ratio':<12} {min(warm)[0] / min(cold)[0]:6.2f}")


if __name__ == "__main__":
    main()
