"""The modelled rows of bench_speed.py. Calls are planned and modelled, and never run."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from bench_decoder import LLAMA_1B, POSITIONS
from published.rows import hardware_results

import npuc as npu

FAST = {"precision": "fast"}


@npu.jit
def linear(x, w):
    """The published products have a column-major right operand, as a layer's weights are."""
    return x @ w.T


def product(m, k, n, dtype=npu.bf16):
    return lambda: (linear, np.zeros((m, k), dtype), np.zeros((n, k), dtype))


def prefill_attention():
    q, k = (np.zeros((1, heads, 2048, 64), npu.bf16) for heads in (32, 8))
    return npu.kernels.attention, q, k, k, True


def llama(version, weights):
    def call():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(LLAMA_1B))
            model = npu.models.load(folder, weights, seed=0, prefill_chunk=POSITIONS)
        calls = {name: (kernel, *given) for name, kernel, given in model.versions()}
        return calls[version] if version == "prefill" else (*calls[version][:-1], POSITIONS - 1)

    return call


class Row(NamedTuple):
    """The figure is `work` over the time, or with no `work` the time in milliseconds."""

    name: str
    published: str
    machine: str
    call: Callable[[], tuple]
    options: dict
    work: float | None
    unit: str
    goal: float


CUBE = 2 * 4096**3 / 1e12
LARGE, NPU1 = product(4096, 4096, 4096), {"target": "npu1"}
KERNELS = [
    Row(
        "GEMM 4096³, i8 to i32",
        "gemm-09",
        "krackan",
        product(4096, 4096, 4096, npu.i8),
        {},
        CUBE,
        "TOPS",
        22.2,
    ),
    Row("GEMM 4096³, bf16, fast", "gemm-10", "krackan", LARGE, FAST, CUBE, "TFLOP/s", 13.1),
    Row("GEMM 4096³, bf16, npu1", "gemm-04", "phoenix", LARGE, NPU1, CUBE, "TFLOP/s", 2.8),
    Row("GEMM 2048³, bf16", "gemm-26", "krackan", product(2048, 2048, 2048), {}, None, "ms", 7.9),
    Row(
        "GEMV 8192×2048, bf16",
        "gemv-04",
        "krackan",
        product(1, 2048, 8192),
        {},
        2**25 / 1e9,
        "GB/s",
        40.9,
    ),
    Row(
        "Causal attention, 2,048 positions, fast",
        "attention-01",
        "strix",
        prefill_attention,
        FAST,
        None,
        "ms",
        15.4,
    ),
]
MODELS = [
    Row(
        "Llama 3.2 1B decode, bf16",
        "model-01",
        "strix",
        llama("decode", "bf16"),
        {},
        1,
        "tokens/s",
        19,
    ),
    Row(
        "Llama 3.2 1B decode, q4_0",
        "model-07",
        "strix",
        llama("decode", "q4_0"),
        {},
        1,
        "tokens/s",
        64.5,
    ),
    Row(
        "Llama 3.2 1B prefill of 1,024, fast",
        "model-09",
        "strix",
        llama("prefill", "bf16"),
        FAST,
        POSITIONS,
        "tokens/s",
        3000,
    ),
]


def modelled_rows(with_models):
    for row in KERNELS + MODELS * with_models:
        kernel, *arguments = row.call()
        with (
            npu.options(device="sim", **row.options),
            npu.profile(row.machine, run=False) as counts,
        ):
            kernel(*arguments)
        total, theirs = counts.timing.total, hardware_results()[row.published]
        ours, roofline = (
            row.work / seconds if row.work else seconds * 1e3
            for seconds in (counts.modelled_seconds, total.roofline_seconds)
        )
        value = float(theirs["value"]) / (1e3 if theirs["unit"] == "us" else 1)
        source = theirs["source"] if "arXiv" in theirs["source"] else theirs["source"].split()[0]
        met = ours >= row.goal if row.work else ours <= row.goal
        yield (
            row.name,
            row.machine,
            f"{ours:,.4g} {row.unit}",
            f"{value:,.4g} ({row.published}: {source})",
            f"{roofline:,.5g}" if roofline > 9999 else f"{roofline:,.4g}",
            f"{row.goal:,g}: {'met' if met else 'not met'}",
            f"{total.limit}, {total.busy.get(total.limit, 0) / total.seconds:.0%} busy",
        )
