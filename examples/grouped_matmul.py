"""The grouped product of a mixture of experts, with case folders.

    python examples/grouped_matmul.py                   a seeded case, in memory
    python examples/grouped_matmul.py --write FOLDER    also saves it
    python examples/grouped_matmul.py --check FOLDER    runs a saved case

A case is a folder of raw little-endian files. In bf16: `x.bin` [TOTAL, D], `w_hf_EID.bin`
[E, I, D], `w_ref_EDI.bin` [E, D, I] and `y_ref.bin` [TOTAL, I]. In int64: `group_list.bin`, whose
type is a flag. `shapes.txt` has the lines `D=`, `I=`, `E=` and `TOTAL=`.
"""

import argparse
import codecs
import math
import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import npuc as npu

COUNTS = [3, 2, 1, 2, 1, 3, 2, 2]
SIZES = ("D", "I", "E", "TOTAL")
ROUNDING = 2.0**-7  # One place of bf16: two right results may round to neighbours.
SUMMING = 2.0**-18  # Of the terms' magnitudes, for sums in f32 in any order.


class Case(NamedTuple):
    """Each field is the file of that name."""

    x: np.ndarray
    w_hf_EID: np.ndarray
    w_ref_EDI: np.ndarray
    y_ref: np.ndarray
    group_list: np.ndarray


def listed(counts, list_type):
    counts = np.array(counts, np.int64)
    if list_type == "pairs":
        return np.stack([np.flatnonzero(counts), counts[counts != 0]], axis=1)
    return np.cumsum(counts) if list_type == "cumulative" else counts


def reference(x, w, group_list, list_type):
    """In f64, for weights [E, D, I]."""
    counts = np.diff(group_list, prepend=0) if list_type == "cumulative" else group_list
    y, start = np.zeros((len(x), w.shape[2])), 0
    for expert, count in group_list if list_type == "pairs" else enumerate(counts):
        rows = slice(start, start + count)
        y[rows] = x[rows].astype(np.float64) @ w[expert].astype(np.float64)
        start += count
    return y


def drawn_case(options):
    rng, counts = np.random.default_rng(0), options.counts
    rows = sum(counts) if options.rows is None else options.rows
    x = rng.standard_normal((rows, options.depth), np.float32).astype(npu.bf16)
    w = rng.standard_normal((len(counts), options.depth, options.width), np.float32)
    w, group_list = w.astype(npu.bf16), listed(counts, options.list_type)
    y = reference(x, w, group_list, options.list_type).astype(npu.bf16)
    return Case(x, np.ascontiguousarray(w.swapaxes(1, 2)), w, y, group_list)


def write_case(folder, case):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in case._asdict().items():
        bits = array.view(f"u{array.itemsize}")
        (folder / f"{name}.bin").write_bytes(bits.astype(f"<u{array.itemsize}").tobytes())
    experts, depth, width = case.w_ref_EDI.shape
    sizes = zip(SIZES, (depth, width, experts, len(case.x)), strict=True)
    (folder / "shapes.txt").write_text("".join(f"{name}={size}\n" for name, size in sizes))


def read_array(path, shape, dtype):
    data, dtype = path.read_bytes(), np.dtype(dtype)
    needed = math.prod(shape) * dtype.itemsize
    if len(data) != needed:
        fault = "is truncated" if len(data) < needed else "is too long"
        raise npu.NpuError(f"{path} {fault}: it has {len(data)} bytes, and {shape} needs {needed}")
    bits = np.frombuffer(data, f"<u{dtype.itemsize}").astype(f"u{dtype.itemsize}")
    return bits.view(dtype).reshape(shape)


def read_sizes(path):
    data = path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = re.sub(r"#[^\r\n]*", "", data.decode("utf-16" if is_wide else "utf-8-sig", "replace"))
    found = re.findall(
        r"(?a)(\w+)[ \t]*=[ \t]*(\d{1,9})(?=[ \t]*(?:[\r\n]|$)|[ \t]+\w+[ \t]*=)", text
    )
    for name in SIZES:
        values = sorted({int(value) for key, value in found if key == name})
        if not values:
            raise npu.NpuError(f"{path} has no line {name}=<number>")
        if values[1:]:
            raise npu.NpuError(f"{path} gives {name} as both {values[0]} and {values[1]}")
        yield values[0]


def read_case(folder, list_type):
    depth, width, experts, rows = read_sizes(folder / "shapes.txt")
    pairs = math.ceil((folder / "group_list.bin").stat().st_size / 16)
    return Case(
        read_array(folder / "x.bin", [rows, depth], npu.bf16),
        read_array(folder / "w_hf_EID.bin", [experts, width, depth], npu.bf16),
        read_array(folder / "w_ref_EDI.bin", [experts, depth, width], npu.bf16),
        read_array(folder / "y_ref.bin", [rows, width], npu.bf16),
        read_array(
            folder / "group_list.bin", [pairs, 2] if list_type == "pairs" else [experts], np.int64
        ),
    )


def check_case(case, list_type):
    expected = case.y_ref.astype(np.float64)
    for layout, w in (("EDI", case.w_ref_EDI), ("EID", case.w_hf_EID)):
        with npu.profile() as profile:
            y = npu.kernels.grouped_matmul(case.x, w, case.group_list, list_type, layout)
        terms = reference(abs(case.x), abs(case.w_ref_EDI), case.group_list, list_type)
        difference = np.abs(y.astype(np.float64) - expected)
        print(
            f"{layout}: {profile.dispatches} dispatch, {profile.ddr_bytes:,} DDR bytes, "
            f"largest difference from y_ref {difference.max(initial=0):.3g}"
        )
        wrong = np.argwhere(~(difference <= ROUNDING * np.abs(expected) + SUMMING * terms))
        if len(wrong):
            raise npu.NpuError(
                f"with {layout} weights, y differs from y_ref at {wrong[0].tolist()}"
            )


def size(text):
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"{text} is negative")
    return int(text)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--counts", type=size, nargs="+", default=COUNTS, help="of each expert")
    parser.add_argument("--rows", type=size, help="TOTAL; default: the sum of the counts")
    parser.add_argument("--depth", type=size, default=64, help="D")
    parser.add_argument("--width", type=size, default=32, help="I")
    parser.add_argument("--list-type", choices=["counts", "cumulative", "pairs"], default="counts")
    for flag in ("--write", "--check"):
        parser.add_argument(flag, type=Path, metavar="FOLDER")
    parser.add_argument("--device", choices=["sim", "xrt"])
    parser.add_argument("--target", choices=["npu1", "npu2"])
    options = parser.parse_args(arguments)
    given = {name: value for name in ("device", "target") if (value := getattr(options, name))}
    try:
        case = read_case(options.check, options.list_type) if options.check else drawn_case(options)
        with npu.options(**given):
            check_case(case, options.list_type)
        if options.write:
            write_case(options.write, case)
    except (npu.NpuError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
