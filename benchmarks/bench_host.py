"""The host's own CPU time, over the modelled time of the device or over that of a smaller call.

The device is XRT's, over a pyxrt that runs nothing, so staging a stream is counted. A flush of the
CPU's caches cannot be made here, and counts at the published rate. Each prompt has fresh tokens.
"""

import argparse
import json
import os
import tempfile
import time
import types
from pathlib import Path

import numpy as np
from bench_decoder import LLAMA_1B
from speed_measured import SMALL_MODEL

import npuc as npu
from npuc.dialect.machines import FLUSH_BANDWIDTH
from npuc.dialect.target import NPU2
from npuc.runtime.devices import use_device
from npuc.runtime.devices.xrt import XrtDevice

RANDOM = np.random.default_rng(0)


class Nothing:
    """Takes any call of pyxrt, and every run is complete at once."""

    def __getattr__(self, name):
        return self

    def __call__(self, *arguments):
        return self


class Memory:
    host_only = cacheable = flushed = 0

    def __init__(self, handle, size, flags, group):
        self._data = np.zeros(size, np.uint8)

    def map(self):
        return self._data

    def sync(self, direction, size, offset):
        Memory.flushed += size


def idle_npu():
    pyxrt = Nothing()
    pyxrt.bo = Memory
    return XrtDevice(types.SimpleNamespace(pyxrt=pyxrt, handle=pyxrt, target=NPU2), lambda _: b"")


def host_seconds(call):
    start, flushed = time.process_time(), Memory.flushed
    call()
    return time.process_time() - start + (Memory.flushed - flushed) / FLUSH_BANDWIDTH


def device_seconds(call):
    with npu.profile(run=False) as profile:
        call()
    return profile.modelled_seconds


def show(name, seconds, baseline, what):
    figures = f"{seconds * 1e3:,.2f} ms | {what}: {baseline * 1e3:,.1f} ms"
    print(f"| {name} | {figures} | {seconds / baseline:.3g} |", flush=True)


def prepared(name, *arguments, **options):
    model = npu.models.load(name, *arguments, **options)
    seconds = host_seconds(model.compile)
    print(f"| `model.compile()`, with an empty cache | {seconds:.0f} s | | |", flush=True)
    prompt(model, 100)()
    return model


def prompt(model, length):
    ids = RANDOM.integers(0, model.config.vocabulary, length).tolist()
    return lambda: (model.reset(), model.prefill(ids))


def large_model():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_1B))
        model = prepared(folder, "q4_0", seed=0, precision="fast")
    lengths = [256, 257, 1024, *RANDOM.integers(256, 1025, 5).tolist()]
    calls = {length: prompt(model, length) for length in lengths}
    times = {length: (host_seconds(call), device_seconds(call)) for length, call in calls.items()}
    worst = max(times, key=lambda length: times[length][0] / times[length][1])
    show(f"1B shape, q4_0, fast: the worst of 8 prompts ({worst} tokens)", *times[worst], "device")
    show("The same, 1,024 tokens", *times[1024], "device")
    model.reset()
    steps = host_seconds(lambda: [model.decode(token) for token in range(1024)])
    prompt(model, 511)()
    show(
        "Its decode, mean of 1,024 tokens",
        steps / 1024,
        device_seconds(lambda: model.decode(1)),
        "device",
    )


def small_model():
    model = prepared(SMALL_MODEL, max_seq_len=8192)
    call = prompt(model, 38)
    show("SmolLM2, a prompt of 38 tokens", host_seconds(call), device_seconds(call), "device")
    short, long = (host_seconds(prompt(model, length)) for length in (800, 8000))
    show("SmolLM2, a prompt of 8,000 tokens", long, short, "800 tokens")


def kernels():
    @npu.jit
    def doubled(x: npu.Tensor[[npu.Dim("rows"), 128]], out: npu.Tensor[[npu.Dim("rows"), 128]]):
        for i in npu.loop(0, x.shape[0], 8):
            tile = npu.view(x, [8, 128], [i, 0], valid_shape=[min(8, x.shape[0] - i), 128])
            npu.assemble(tile * 2, [i, 0], out)

    def loop_seconds(trips):
        x, out = (npu.to_device(np.zeros((8 * trips - 3, 128), np.float16)) for _ in range(2))
        return host_seconds(lambda: doubled(x, out))

    _, short, long = map(loop_seconds, (2, 200, 20_000))
    show("A tile loop of 20,000 trips, first call", long, short, "200 trips")

    def planned(columns):
        a, b = (np.broadcast_to(np.float32(0), shape) for shape in ((128, 4096), (4096, columns)))
        executable = npu.kernels.matmul.compile(a, b)
        return host_seconds(lambda: executable.prepare(a, b))

    _, small, large = map(planned, (1000, 2000, 200_000))
    show("An f32 product of 128×4096×200000, planned", large, small, "2,000 columns")


def main():
    parts = {each.__name__: each for each in (kernels, small_model, large_model)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    parser.add_argument("--cache", help="a cache folder to use, in place of an empty one")
    options = parser.parse_args()
    print("| Work | Host, measured | Against | Ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder, use_device(idle_npu()):
        os.environ["NPUC_CACHE_DIR"] = options.cache or folder
        for name in options.parts or parts:
            parts[name]()


if __name__ == "__main__":
    main()
