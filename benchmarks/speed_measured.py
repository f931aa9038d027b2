"""The measured rows of bench_speed.py. Times are CPU time, the best of a few runs."""

import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import dataclass

import numpy as np

import npuc as npu
from npuc.runtime.devices import use_device

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# In a new process with an empty cache: the first call, and then time and memory of a later one.
PROCESS = """
import os, re, sys, time
import numpy as np
import npuc as npu
os.environ["NPUC_CACHE_DIR"] = sys.argv[1]
kernel = npu.kernels.matmul
a, b = np.ones((int(sys.argv[2]), 1024), npu.bf16), np.ones((1024, 1024), npu.bf16)
times = []
for _ in range(3):
    start = time.process_time()
    with npu.options(device="sim"):
        kernel(a, b)
    times.append(time.process_time() - start)
with open("/proc/self/status") as status:  # getrusage would give the parent's peak, if higher.
    peak = re.search("VmHWM:[^0-9]*([0-9]+)", status.read())[1]
print(times[0] - min(times), min(times), peak)
"""


def best(call, number=1, repeat=5):
    call()
    return min(timeit.repeat(call, timer=time.process_time, number=number, repeat=repeat)) / number


def shown(seconds):
    return f"{seconds * 1e3:,.1f} ms" if seconds > 1e-3 else f"{seconds * 1e6:.2f} µs"


def row(name, ours, baseline, what):
    return name, shown(ours), f"{what}: {shown(baseline)}", f"{ours / baseline:.1f}"


def product_row(target):
    a = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
    narrow = a.astype(npu.bf16)
    with npu.options(device="sim", target=target):
        ours = best(lambda: npu.kernels.matmul(narrow, narrow))
    return row(f"Simulated bf16 1024³, {target}", ours, best(lambda: a @ a), "NumPy f32")


def token_row():
    model = npu.models.load(SMALL_MODEL, device="sim")
    checkpoint = npu.models.Checkpoint(SMALL_MODEL)
    matrices = [
        checkpoint.tensor(name).astype(np.float32)
        for name, shape in checkpoint.shapes.items()
        if len(shape) == 2
    ]
    vectors = [np.ones(matrix.shape[1], np.float32) for matrix in matrices]
    baseline = best(lambda: [w @ x for w, x in zip(matrices, vectors, strict=True)])
    return row(
        "Simulated SmolLM2-135M token",
        best(lambda: model.decode(1)),
        baseline,
        "NumPy f32 products",
    )


def process_rows():
    def run(rows):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", PROCESS, cache, str(rows)]
            return list(map(float, subprocess.check_output(command).split()))

    (cold, small, little), (_, large, much) = run(1024), run(10240)
    yield row("Simulated product, 10 times the rows", large, small, "1024³")
    yield (
        "Its peak memory",
        f"{much / 1e3:,.0f} MB",
        f"1024³: {little / 1e3:,.0f} MB",
        f"{much / little:.1f}",
    )
    name = "Cold compile of the product, with the search and the simulator's JIT"
    yield name, f"{cold:.1f} s", "", ""


@dataclass(eq=False)
class PlainBuffer:
    data: np.ndarray

    @property
    def size(self):
        return len(self.data)

    def write(self, offset, data):
        self.data[offset : offset + len(data)] = data

    def read(self, offset, size):
        return self.data[offset : offset + size].copy()

    def forget(self, offset, size):
        pass

    def unwritten(self, offset, size):
        return None


class IdleDevice:
    """Has memory and runs nothing, so that a call's time is the host's alone."""

    name, dispatch_seconds = "idle", None

    def allocate(self, size):
        return PlainBuffer(np.zeros(size, np.uint8))

    def run(self, configuration, stream, buffers):
        pass


def call_row():
    @npu.jit
    def add(a, b):
        return a + b

    a = np.ones(1024, np.float32)
    with use_device(IdleDevice()):
        ours = best(lambda: add(a, a), 2000)
    return row(
        "Repeated call of a small add, without the device",
        ours,
        best(lambda: a + a, 20000),
        "NumPy add",
    )


def measured_rows(with_models):
    yield from map(product_row, ("npu1", "npu2"))
    if with_models:
        yield token_row()
    yield from process_rows()
    yield call_row()
