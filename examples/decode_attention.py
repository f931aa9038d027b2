"""Decode attention for one query position over an int8 or f16 cache, with case files.

    python examples/decode_attention.py                   a seeded case, in memory
    python examples/decode_attention.py --write FOLDER    also saves it
    python examples/decode_attention.py --check FOLDER    runs a saved case, whose sizes are flags
    python examples/decode_attention.py --dump FOLDER     saves the running state after each tile

A case is two raw little-endian files, and `case.json`, which gives its sizes if the flags do not.
`data.bin` holds K and V, each [batch, KV heads, length, d]; then f16 [batch, beam, q heads + 2 * KV
heads, d] with the query heads first; then the f16 output [batch, beam, q heads, d]. `ref_cpp.bin`
holds a reference output as f32 [batch, KV heads, beam, group, d].
"""

import argparse
import json
import math
import sys
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import numpy as np

import npuc as npu

TOLERANCE = 0.01
TILE = 64  # Keys, in the dump.
FORMAT_VERSION = 1


@dataclass
class Sizes:
    batch: int = 1
    beam: int = 1
    q_heads: int = 32
    kv_heads: int = 1
    length: int = 256
    head_size: int = 256
    cache: str = "int8"

    def __post_init__(self):
        *numbers, cache = asdict(self).values()
        if not all(isinstance(n, int) and n > 0 for n in numbers) or cache not in ("int8", "f16"):
            raise npu.NpuError(f"sizes must be positive, and the cache int8 or f16: {self}")
        if self.q_heads % self.kv_heads:
            raise npu.NpuError(f"{self.q_heads} query heads are no multiple of {self.kv_heads}")

    @property
    def kv_scale(self):
        return 0.25 if self.cache == "int8" else 1.0

    @property
    def parts(self):
        """The shape and type of each part of `data.bin`."""
        cache = (self.batch, self.kv_heads, self.length, self.head_size)
        kind = np.dtype("i1" if self.cache == "int8" else "<f2")
        heads = [self.q_heads + 2 * self.kv_heads, self.q_heads]
        rows = [((self.batch, self.beam, n, self.head_size), np.dtype("<f2")) for n in heads]
        return [(cache, kind), (cache, kind), *rows]

    @property
    def grouped(self):
        group = self.q_heads // self.kv_heads
        return self.batch, self.kv_heads, self.beam, group, self.head_size


@npu.jit
def attend(q, k, v, kv_scale: float):
    """The beams stand where query positions would, so all of a KV head's queries are rows."""
    return npu.kernels.attention(q.swapaxes(1, 2), k, v, kv_scale=kv_scale).swapaxes(1, 2)


@npu.jit
def attend_by_tiles(q, k, v, scores, peaks, sums, outputs, kv_scale: float):
    """The recurrence that the compiler makes of `attend`, spelt out so that it can be watched."""
    peak = npu.full([*q.shape[:3], 1], -math.inf, npu.f32)
    total, output = npu.zeros(peak.shape, npu.f32), npu.zeros(q.shape, npu.f32)
    for start in npu.loop(0, k.shape[2], TILE, name="keys"):
        keys, values = k[:, :, start : start + TILE], v[:, :, start : start + TILE]
        score = npu.matmul(q, keys.swapaxes(2, 3), out_dtype=npu.f32)
        score = score * (kv_scale / math.sqrt(q.shape[3]))
        new_peak = npu.maximum(peak, npu.max(score, axis=-1, keepdims=True))
        decay, weights = npu.exp(peak - new_peak), npu.exp(score - new_peak)
        peak, total = new_peak, total * decay + npu.sum(weights, axis=-1, keepdims=True)
        output = output * decay + npu.matmul(weights, values) * kv_scale
        scores[..., start:] = score
        peaks[start // TILE], sums[start // TILE], outputs[start // TILE] = peak, total, output


def by_kv_head(rows, sizes):
    """[batch, beam, q heads, d] as [batch, KV heads, beam, group, d]."""
    return rows.reshape(sizes.batch, sizes.beam, sizes.kv_heads, -1, sizes.head_size).swapaxes(1, 2)


def reference(q, k, v, sizes):
    keys, values = (x[:, :, None].astype(np.float32) * sizes.kv_scale for x in (k, v))
    scores = by_kv_head(q, sizes).astype(np.float32) @ keys.swapaxes(-1, -2)
    weights = np.exp((scores - scores.max(axis=-1, keepdims=True)) / math.sqrt(sizes.head_size))
    return weights / weights.sum(axis=-1, keepdims=True) @ values


def drawn_case(sizes):
    rng = np.random.default_rng(0)
    (cache, kind), _, (rows, _), _ = sizes.parts
    k, v = (rng.integers(-8, 8, (2, *cache)) * 0.25 / sizes.kv_scale).astype(kind)
    return k, v, rng.standard_normal(rows).astype(np.float16)


def read_parts(path, parts):
    data = path.read_bytes()
    lengths = [math.prod(shape) * dtype.itemsize for shape, dtype in parts]
    if len(data) != sum(lengths):
        raise npu.NpuError(f"{path} has {len(data)} bytes, but these sizes need {sum(lengths)}")
    starts = np.cumsum([0, *lengths])
    return [
        np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape)
        for (shape, dtype), start in zip(parts, starts, strict=False)
    ]


def read_sizes(folder, given):
    path, saved = folder / "case.json", {}
    if path.exists():
        try:
            saved = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise npu.NpuError(f"{path} is not a JSON object: {error}") from None
        if saved.pop("version", 1) != FORMAT_VERSION:
            raise npu.NpuError(f"{path} is not of version {FORMAT_VERSION}")
        if unknown := set(saved) - {field.name for field in fields(Sizes)}:
            raise npu.NpuError(f"{path} has the unknown key {min(unknown)!r}")
    return Sizes(**saved | given)


def write_case(folder, sizes, parts, expected):
    folder.mkdir(parents=True, exist_ok=True)
    typed = (part.astype(dtype) for part, (_, dtype) in zip(parts, sizes.parts, strict=True))
    (folder / "data.bin").write_bytes(b"".join(part.tobytes() for part in typed))
    (folder / "ref_cpp.bin").write_bytes(expected.astype("<f4").tobytes())
    (folder / "case.json").write_text(json.dumps({"version": FORMAT_VERSION, **asdict(sizes)}))


def dump_tiles(folder, q, k, v, sizes):
    rows = by_kv_head(q, sizes).reshape(sizes.batch, sizes.kv_heads, -1, sizes.head_size)
    tiles = math.ceil(sizes.length / TILE)
    scores = np.zeros((*rows.shape[:3], sizes.length), np.float32)
    peaks, sums = np.zeros((2, tiles, *rows.shape[:3], 1), np.float32)
    outputs = np.zeros((tiles, *rows.shape), np.float32)
    attend_by_tiles(rows, k, v, scores, peaks, sums, outputs, sizes.kv_scale)
    folder.mkdir(parents=True, exist_ok=True)
    for tile in range(tiles):
        state = {"row_max": peaks[tile], "row_sum": sums[tile], "accumulator": outputs[tile]}
        np.savez(folder / f"tile{tile}.npz", scores=scores[..., tile * TILE :][..., :TILE], **state)


def run(options):
    given = {f.name: v for f in fields(Sizes) if (v := getattr(options, f.name)) is not None}
    sizes = read_sizes(options.check, given) if options.check else Sizes(**given)
    if options.check:
        k, v, qkv, saved = read_parts(options.check / "data.bin", sizes.parts)
        (theirs,) = read_parts(options.check / "ref_cpp.bin", [(sizes.grouped, np.dtype("<f4"))])
        others = {"ref_cpp.bin": theirs, "data.bin's output": by_kv_head(saved, sizes)}
    else:
        (k, v, qkv), others = drawn_case(sizes), {}
    q = qkv[:, :, : sizes.q_heads]
    expected = reference(q, k, v, sizes)
    with npu.profile() as profile:
        out = attend(q, k, v, sizes.kv_scale)
    print(profile)
    if options.write:
        write_case(options.write, sizes, (k, v, qkv, out), expected)
    if options.dump:
        dump_tiles(options.dump, q, k, v, sizes)
    for name, other in {"an f32 evaluation": expected, **others}.items():
        difference = np.abs(by_kv_head(out, sizes).astype(np.float32) - other).max()
        print(f"largest difference from {name}: {difference:.5f}")
        if not difference < TOLERANCE:
            raise npu.NpuError(f"the output differs from {name} by more than {TOLERANCE}")


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for field in fields(Sizes):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=field.type, help=f"default: {field.default}")
    for flag in ("--write", "--check", "--dump"):
        parser.add_argument(flag, type=Path, metavar="FOLDER")
    parser.add_argument("--device", choices=["sim", "xrt"])
    parser.add_argument("--target", choices=["npu1", "npu2"])
    options = parser.parse_args(arguments)
    given = {name: value for name in ("device", "target") if (value := getattr(options, name))}
    try:
        with npu.options(**given):
            run(options)
    except (npu.NpuError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
