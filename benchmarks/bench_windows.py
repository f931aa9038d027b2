"""Windows, scans and gathers: modelled time over the roofline, and the host's time for a gather.

The ratio is the steps' time less 20 us, over `roofline_seconds`.
"""

import argparse
import sys
import time

import numpy as np

import npuc as npu

LATENCY = 20e-6
RANDOM = np.random.default_rng(0)


@npu.jit
def convolution(x, w, stride: int, groups: int):
    return npu.conv2d(x, w, stride=stride, padding=1, groups=groups)


@npu.jit
def pool(x):
    return npu.max_pool2d(x, 3, 2, 1)


@npu.jit
def fir(x, h):
    return npu.conv1d(x[None], h[None, None])


@npu.jit
def running(x, axis: int):
    return npu.cumsum(x, axis)


@npu.jit
def mamba(x, dt, a, b, c):
    y, h = npu.empty(x.shape, x.dtype), npu.zeros(a.shape)
    for t in npu.loop(x.shape[0]):
        h = npu.exp(dt[t][:, None] * a) * h + (dt[t] * x[t])[:, None] * b[t]
        y[t] = npu.sum(h * c[t], axis=-1)
    return y


@npu.jit
def take(x, ids, axis: int):
    return npu.take(x, ids, axis)


@npu.jit
def scatter_add(out, ids, v):
    npu.scatter_add(out, ids, v)


@npu.jit
def softmax(x):
    return npu.softmax(x)


@npu.jit
def topk(x):
    return npu.topk(x, 40)


@npu.jit
def library_attention(q, k, v):
    return npu.kernels.attention(q, k, v)


@npu.jit
def flash_attention(q, k, v):
    out = npu.empty(q.shape, q.dtype)
    for head in npu.loop(q.shape[1]):
        for i in npu.loop(0, q.shape[2], 128):
            queries = npu.view(q, [1, 1, 128, 64], [0, head, i, 0])
            peak, total, sums = -np.inf, 0.0, 0.0
            for j in npu.loop(0, k.shape[2], 64):
                keys, values = (npu.view(x, [1, 1, 64, 64], [0, head, j, 0]) for x in (k, v))
                scores = npu.matmul(queries, keys.mT, out_dtype=npu.f32) * 0.125
                new = npu.maximum(peak, npu.max(scores, axis=-1, keepdims=True))
                weights, decay = npu.exp(scores - new), npu.exp(peak - new)
                total = total * decay + npu.sum(weights, axis=-1, keepdims=True)
                sums = sums * decay + npu.matmul(weights.astype(v.dtype), values, npu.f32)
                peak = new
            npu.assemble(sums / total, [0, head, i, 0], out)
    return out


def cases(dtype):
    def zeros(*shape):
        return np.zeros(shape, dtype)

    def ids(count, length):
        return RANDOM.integers(0, length, count, np.int32)

    image, weights, matrix = zeros(1, 128, 56, 56), zeros(128, 128, 3, 3), zeros(2048, 1024)
    states = zeros(512, 1536), zeros(512, 1536), zeros(1536, 16), zeros(512, 16), zeros(512, 16)
    return {
        "3×3 convolution, 128 channels of 56×56": (convolution, image, weights, 1, 1),
        "The same with stride 2": (convolution, image, weights, 2, 1),
        "Depthwise 3×3": (convolution, image, zeros(128, 1, 3, 3), 1, 128),
        "Max-pool 3×3, stride 2": (pool, image),
        "FIR of 32 taps on 480,000 samples": (fir, zeros(480_000), zeros(32)),
        "cumsum of 2048×1024, down": (running, matrix, 0),
        "The same, along the rows": (running, matrix, 1),
        "Mamba scan, 512 steps of 1536×16": (mamba, *states),
        "2,048 embedding rows of 768": (take, zeros(30_000, 768), ids(2048, 30_000), 0),
        "256 columns of 512×2048": (take, zeros(512, 2048), ids(256, 2048), 1),
        "scatter_add of 2,048 rows of 256 into 1,000": (
            scatter_add,
            *(zeros(1000, 256), ids(2048, 1000), zeros(2048, 256)),
        ),
        "Softmax of a row of 128,256": (softmax, zeros(1, 128_256)),
        "topk 40 of it": (topk, zeros(1, 128_256)),
    }


def modelled(kernel, *arguments):
    with npu.profile(run=False) as profile:
        kernel(*arguments)
    return profile.timing.total.seconds, profile.roofline_seconds


def planning_seconds(count):
    table = npu.to_device(np.zeros((50_000, 64), npu.bf16))
    ids = RANDOM.integers(0, 50_000, count, np.int32)
    executable = take.compile(table, ids, 0)
    start = time.process_time()
    executable.prepare(table, ids, 0)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows with one of these words")
    parser.add_argument("--explain", action="store_true", help="print each step too")
    parser.add_argument("--dtypes", nargs="*", default=["bf16", "f32"])
    options = parser.parse_args()

    def wanted(name):
        return not options.words or any(word in name for word in options.words)

    columns = [cases(getattr(npu, name)) for name in options.dtypes]
    print(f"| Work | {' | '.join(f'{name}, modelled' for name in options.dtypes)} |")
    print("| --- " * (1 + len(columns)) + "|")
    for name in filter(wanted, columns[0]):
        cells = []
        for kernel, *arguments in (column[name] for column in columns):
            seconds, bound = modelled(kernel, *arguments)
            cells.append(f"{seconds * 1e6:,.0f} µs, {max(seconds - LATENCY, 0) / bound:.1f} times")
            if options.explain:
                print(kernel.explain(*arguments), file=sys.stderr)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if wanted("attention"):
        heads = [np.zeros((1, 8, 1024, 64), npu.bf16)] * 3
        own, library = (modelled(each, *heads)[0] for each in (flash_attention, library_attention))
        print(f"\nmodelled: flash attention by hand takes {own / library:.2f} times the library's")
    if wanted("planning"):
        _, few, many = map(planning_seconds, (400, 4_000, 40_000))
        print(f"measured: 40,000 indices are planned in {many:.3f} s, {many / few:.1f} times 4,000")


if __name__ == "__main__":
    main()
