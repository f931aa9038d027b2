"""The modelled rows of bench_speed.py. The host does its whole work, for a device that is idle."""

import json
import tempfile
from collections.abc import Callable
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from bench_decoder import LLAMA_1B, POSITIONS
from published.rows import hardware_results
from speed_measured import IdleDevice

import npuc as npu
from npuc.runtime.devices import use_device

FAST, NPU1 = {"precision": "fast"}, {"target": "npu1"}
EARLIER_CALLS = 2


@npu.jit
def linear(x, w):
    """The published products have a column-major right operand, as a layer's weights are."""
    return x @ w.T


def product(m, k, n, dtype=npu.bf16, format=None):
    def calls():
        values = np.ones((n, k), dtype)
        weights = npu.quantize(values, format) if format else npu.to_device(values)
        while True:
            yield linear, np.ones((m, k), dtype), weights

    return calls


def prefill_attention():
    while True:
        q, k, v = (np.ones((1, heads, 2048, 64), npu.bf16) for heads in (32, 8, 8))
        yield npu.kernels.attention, q, k, v, True


@lru_cache(maxsize=1)
def versions(weights, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_1B))
        model = npu.models.load(folder, weights, seed=0, prefill_chunk=POSITIONS, **options)
    return {name: (kernel, *given[:3]) for name, kernel, given in model.versions()}


def llama(version, weights, **options):
    """Each call has tokens that no earlier one had, and each decode step a new position."""

    def calls():
        random = np.random.default_rng(0)
        for position in count(POSITIONS - 1 - EARLIER_CALLS):
            ids = random.integers(0, LLAMA_1B["vocab_size"], POSITIONS, np.int32)
            rest = (ids, 0, 1) if version == "prefill" else (int(ids[0]), position)
            yield *versions(weights, **options)[version], *rest

    return calls


class Row(NamedTuple):
    """The figure is `work` over the time, or with no `work` the time in milliseconds."""

    name: str
    published: str
    machine: str
    calls: Callable
    options: dict
    work: float | None
    unit: str
    differences: str = ""  # Of the published row.


CUBE, LARGE = 2 * 4096**3 / 1e12, (4096, 4096, 4096)
CHESS = "a similar size; built by Chess"
KERNELS = [
    Row(
        "GEMM 4096³, i8 to i32",
        "gemm-09",
        "krackan",
        product(*LARGE, npu.i8),
        {},
        CUBE,
        "TOPS",
        CHESS,
    ),
    Row(
        "GEMM 4096³, bf16 by BFP16",
        "gemm-10",
        "krackan",
        product(*LARGE),
        FAST,
        CUBE,
        "TFLOP/s",
        CHESS,
    ),
    Row(
        "GEMM 2048×2048×8192, bf16 by packed BFP16",
        "gemm-29",
        "strix",
        product(2048, 2048, 8192, format="bfp16"),
        FAST,
        2 * 2048**2 * 8192 / 1e12,
        "TFLOP/s",
    ),
    Row("GEMM 4096³, bf16", "gemm-04", "phoenix", product(*LARGE), NPU1, CUBE, "TFLOP/s", CHESS),
    Row("GEMM 2048³, exact bf16", "gemm-26", "krackan", product(2048, 2048, 2048), {}, None, "ms"),
    Row(
        "GEMM 512³, bf16 by BFP16",
        "gemm-17",
        "strix",
        product(512, 512, 512),
        FAST,
        2 * 512**3 / 1e9,
        "GFLOP/s",
    ),
    Row(
        "GEMV 8192×2048, bf16",
        "gemv-04",
        "krackan",
        product(1, 2048, 8192),
        {},
        2**25 / 1e9,
        "GB/s",
    ),
    Row(
        "Causal attention, 2,048 positions, BFP16",
        "attention-01",
        "strix",
        prefill_attention,
        FAST,
        None,
        "ms",
    ),
]
MODELS = [
    Row(
        "Llama 3.2 1B decode, bf16",
        "model-01",
        "krackan",
        llama("decode", "bf16"),
        {},
        1,
        "tokens/s",
    ),
    Row(
        "Llama 3.2 1B decode, q4_0",
        "model-10",
        "strix",
        llama("decode", "q4_0"),
        {},
        1,
        "tokens/s",
        "its cache is BFP16, and its Q6_K head is finished on the host",
    ),
    Row(
        "Llama 3.2 1B prefill of 1,024, q4_0 by BFP16",
        "model-12",
        "strix",
        llama("prefill", "q4_0", **FAST),
        FAST,
        POSITIONS,
        "tokens/s",
        "its cache is BFP16",
    ),
]


def published_figure(row):
    theirs = hardware_results()[row.published]
    seconds = {"us": 1e-6, "ms": 1e-3, "s": 1}.get(theirs["unit"])
    value = float(theirs["value"])
    source = theirs["source"] if "arXiv" in theirs["source"] else theirs["source"].split()[0]
    figure = shown(row, value * seconds) if seconds else rounded(value)
    return f"{figure} ({'; '.join(filter(None, [row.published, source, row.differences]))})"


def shown(row, seconds):
    return rounded(row.work / seconds if row.work else seconds * 1e3)


def rounded(figure):
    return f"{figure:,.0f}" if figure >= 1000 else f"{figure:.3g}"


def modelled_rows(with_models):
    device = IdleDevice()
    for row in KERNELS + MODELS * with_models:
        with use_device(device), npu.options(**row.options):
            calls = row.calls()
            for _ in range(EARLIER_CALLS + 1):
                kernel, *arguments = next(calls)
                with npu.profile(row.machine) as counts:
                    kernel(*arguments)
        total = counts.timing.total
        yield (
            f"{row.name}, {row.unit}",
            row.machine,
            shown(row, counts.modelled_seconds),
            shown(row, counts.modelled_seconds + counts.host_seconds),
            published_figure(row),
            shown(row, counts.roofline_seconds),
            f"{total.limit}, {total.busy.get(total.limit, 0) / total.seconds:.0%} busy",
        )
