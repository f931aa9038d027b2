"""Large weights: the DDR traffic of experts and of heads, and the rate of products with one row.

Traffic is measured on the simulator. With --aiecc, the real tools also get each large head.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import npuc as npu
from npuc.dialect.formats import FORMATS
from npuc.runtime.installed.tools import find_aiecc
from npuc.runtime.toolchain import acceptance

TARGETS = ("npu2", "npu1")
HEADS = ((128256, 2048), (151936, 896))
EXPERTS, ACTIVE, DEPTH, WIDTH = 128, 8, 2048, 768


@npu.jit
def linear(x, w):
    return x @ w.T


def ones(*shape):
    """Neither traffic nor modelled time depends on values."""
    return np.broadcast_to(np.ones(shape[-1], npu.bf16), shape)


def stored_bytes(elements, format):
    return 2 * elements if format == "bf16" else FORMATS[format].tile_bytes * elements // 1024


def show(name, figures):
    print(f"  {name:<36}" + "".join(f"{figure:>22}" for figure in figures), flush=True)


def one_row():
    print("One row by 8192x2048 weights (modelled, without the dispatch)")
    for format in ("bf16", "q8_0", "q4_0", "q4_k", "q6_k"):
        w, figures = npu.quantize(ones(8192, 2048), format), []
        for target in TARGETS:
            with npu.options(target=target), npu.profile(run=False) as profile:
                linear(ones(1, 2048), w)
            step = profile.timing.total
            rate = stored_bytes(8192 * 2048, format) / step.seconds
            figures.append(f"{step.seconds * 1e6:.0f} us, {rate / 1e9:.1f} GB/s")
        show(format, figures)


def experts():
    print(f"{ACTIVE} of {EXPERTS} experts, {WIDTH}x{DEPTH}: DDR bytes over theirs (measured)")
    counts = np.zeros(EXPERTS, np.int64)
    counts[np.random.default_rng(0).choice(EXPERTS, ACTIVE, replace=False)] = 1
    for format in ("bf16", "q4_0"):
        w, figures = npu.quantize(ones(EXPERTS, WIDTH, DEPTH), format), []
        for target in TARGETS:
            with npu.options(target=target), npu.profile() as profile:
                npu.kernels.grouped_matmul(ones(ACTIVE, DEPTH), w, counts, layout="EID")
            least = stored_bytes(ACTIVE * WIDTH * DEPTH, format)
            figures.append(f"{profile.ddr_bytes / least:.3f}")
        show(format, figures)


def accepted(head, x):
    with tempfile.TemporaryDirectory() as folder:
        head.save(folder, x)
        _, real = acceptance.real_outputs(Path(folder, "aie.mlir").read_text(), find_aiecc())
        difference = acceptance.stream_difference(Path(folder, "insts.bin").read_bytes(), real)
    if difference:
        raise SystemExit(difference)
    return ", accepted"


def heads(aiecc):
    print("Heads in bfloat8_b: DDR bytes over weights, input and logits (measured)")
    for vocabulary, hidden in HEADS:
        with tempfile.TemporaryDirectory() as folder:
            head = npu.kernels.LMHead(ones(vocabulary, hidden), "bfloat8_b", cache_dir=folder)
        for rows in (1, 32):
            x, figures = ones(rows, hidden), []
            for target in TARGETS:
                with npu.options(target=target):
                    with npu.profile() as profile:
                        logits = head(x)
                    verdict = accepted(head, x) if aiecc else ""
                least = stored_bytes(vocabulary * hidden, "bfloat8_b") + x.nbytes + logits.nbytes
                figures.append(f"{profile.ddr_bytes / least:.3f}{verdict}")
            show(f"{vocabulary}x{hidden}, rows: {rows}", figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aiecc", action="store_true")
    options = parser.parse_args()
    show("", TARGETS)
    one_row()
    experts()
    heads(options.aiecc)


if __name__ == "__main__":
    main()
