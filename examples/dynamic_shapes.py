"""Four kernels in tile style, each compiled once for all of its dynamic sizes.

python examples/dynamic_shapes.py [CASE ...] [--list] [--device sim|xrt] [--target npu1|npu2]
"""

import argparse
from dataclasses import dataclass

import numpy as np

import npuc as npu

DYNAMIC = npu.DYNAMIC


@npu.jit
def times_two(
    x: npu.Tensor[[DYNAMIC, 128], npu.f16], out: npu.Tensor[[DYNAMIC, 128], npu.f16], tile: int
):
    npu.tile_hint(vector=[1, 128])
    for i in npu.loop((x.shape[0] + tile - 1) // tile, name="batch"):
        rows = min(tile, x.shape[0] - i * tile)
        part = npu.view(x, [tile, 128], [i * tile, 0], valid_shape=[rows, 128])
        npu.assemble(part * 2.0, [i * tile, 0], out)


def softmax_of(x):
    weights = npu.exp(x - npu.max(x, axis=-1, keepdims=True))
    return weights / npu.sum(weights, axis=-1, keepdims=True)


@npu.jit
def softmax(x: npu.Tensor[[DYNAMIC, ...], npu.f32], out: npu.Tensor[[DYNAMIC, ...], npu.f32]):
    batch, tokens, heads, width = x.shape
    for i in npu.loop(batch, name="batch"):
        out[i:, ...] = softmax_of(x[i : i + 1, :tokens, :heads, :width])


@dataclass
class AttentionConfig:
    heads: int = 8
    head_size: int = 64
    scale: float | None = None
    dtype: npu.DType = npu.f32


def attention_of(q, k, v, scale, dtype):
    scores = npu.matmul(q, npu.transpose(k, [0, 1, 3, 2]), out_dtype=dtype) * scale
    return npu.matmul(npu.softmax(scores), v, out_dtype=dtype)


Heads = npu.Tensor[[DYNAMIC, ...], npu.f32]


@npu.jit
def attention(q: Heads, k: Heads, v: Heads, out: Heads, config: AttentionConfig, tile: int):
    scale = config.head_size**-0.5 if config.scale is None else config.scale
    npu.tile_hint(matrix=[16, 64, 64])
    for start in npu.loop(0, q.shape[0], tile, name="batch"):
        rows = min(tile, q.shape[0] - start)
        parts = [
            npu.view(
                x,
                [tile, config.heads, x.shape[2], config.head_size],
                [start, 0, 0, 0],
                valid_shape=[rows, config.heads, x.shape[2], config.head_size],
            )
            for x in (q, k, v)
        ]
        npu.assemble(attention_of(*parts, scale, config.dtype), [start, 0, 0, 0], out)


Matrix = npu.Tensor[[DYNAMIC, DYNAMIC], npu.f16]


@npu.jit
def add(a: Matrix, b: Matrix, out: Matrix, tile_rows: int, tile_columns: int):
    rows, columns = a.shape
    for i in npu.loop(0, rows, tile_rows, name="rows"):
        for j in npu.loop(0, columns, tile_columns, name="columns"):
            tile, valid = (
                [tile_rows, tile_columns],
                [min(tile_rows, rows - i), min(tile_columns, columns - j)],
            )
            total = npu.view(a, tile, [i, j], valid_shape=valid) + npu.view(
                b, tile, [i, j], valid_shape=valid
            )
            npu.assemble(total, [i, j], out)


# Each case runs a kernel, and gives its output and the expected one.


def drawn(count, shape, dtype):
    return np.random.default_rng(0).standard_normal((count, *shape)).astype(dtype)


def numpy_softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def run_times_two(batch, tile=8):
    x, out = drawn(2, (batch, 128), np.float16)
    times_two(x, out, tile)
    return out, x * 2.0


def run_softmax(batch):
    x, out = drawn(2, (batch, 32, 1, 256), np.float32)
    softmax(x, out)
    return out, numpy_softmax(x.astype(np.float64))


def run_attention(batch, length, tile=None):
    q, k, v, out = drawn(4, (batch, 8, length, 64), np.float32)
    attention(q, k, v, out, AttentionConfig(), tile or batch)
    return out, numpy_softmax(q.astype(np.float64) @ k.swapaxes(-1, -2) / 8) @ v


def run_add(rows, columns, tiles=(8, 64)):
    a, b, out = drawn(3, (rows, columns), np.float16)
    add(a, b, out, *tiles)
    return out, a.astype(np.float64) + b


CASES = {  # How to run it, its sizes, and its tolerance.
    "times_two": (run_times_two, [(8,), (16,)], 1e-3),
    "softmax": (run_softmax, [(8,), (32,)], 1e-3),
    "attention": (run_attention, [(2, 16), (4, 32), (8, 64)], 3e-3),
    "add": (run_add, [(8, 64), (16, 128)], 1e-3),
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("--list", action="store_true", help="list the cases")
    parser.add_argument("--device", choices=["sim", "xrt"])
    parser.add_argument("--target", choices=["npu1", "npu2"])
    options = parser.parse_args(arguments)
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case {min(unknown)!r}; the cases are {', '.join(CASES)}")
    if options.list:
        print("\n".join(f"{name}: {sizes}" for name, (_, sizes, _) in CASES.items()))
        return
    given = {name: value for name in ("device", "target") if (value := getattr(options, name))}
    for name in options.cases or CASES:
        run, all_sizes, tolerance = CASES[name]
        for sizes in all_sizes:
            with npu.options(**given), npu.profile() as profile:
                got, expected = run(*sizes)
            np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
            error = np.abs(got - expected).max()
            print(f"{name}{sizes}: off by at most {error:.1e}, {profile.compilations} compiled")


if __name__ == "__main__":
    main()
