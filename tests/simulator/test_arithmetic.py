"""The cores' arithmetic, against NumPy statements of what the hardware does."""

from typing import Any

import numpy as np
import pytest
from ml_dtypes import bfloat16

from npuc.runtime.execution.simulation import Simulation
from npuc.runtime.profiling.profile import profile
from npuc.simulator.errors import DesignError
from simulator.handmade import Design, one_core
from simulator.one_operation import (
    NPU1,
    NPU2,
    compute,
    contract_in_the_core,
    design_of,
    intrinsic,
    product,
)

NARROW = "%r = arith.truncf %a : vector<16xf32> to vector<16xbf16>"
ULP = 2.0**-7
TIES = np.array([1 + ULP * 0.75, 1 + ULP / 2, 1 + ULP * 1.5, 1e-39] * 2, np.float32)


@pytest.mark.parametrize(
    ("first", "up", "down"),
    [
        ("", [1, 1, 1 + ULP, 0], [1 + ULP, 1 + ULP, 1 + 2 * ULP, 0]),
        (contract_in_the_core(), [1 + ULP, 1, 1 + 2 * ULP, 0], [1 + ULP, 1, 1 + 2 * ULP, 0]),
    ],
    ids=["floor", "nearest even"],
)
def test_rounding_follows_the_ops_in_the_core(
    first: str, up: list[float], down: list[float]
) -> None:
    design = design_of(NARROW, ["16xf32"], "16xbf16", first=first)
    result = compute(design, [np.concatenate([TIES, -TIES])], bfloat16, 16).astype(np.float32)
    assert result[:4].tolist() == up and (-result[8:12]).tolist() == down


def test_subnormals_are_flushed() -> None:
    design = design_of("%r = arith.addf %a, %b : vector<16xf32>", ["16xf32"] * 2, "16xf32")
    a, b = np.float32([1e-39, 2e-38, 2e-38]), np.float32([0, -1.5e-38, 2e-38])
    assert compute(design, [a, b], np.float32, 3).tolist() == [0, 0, float(a[2] + b[2])]


@pytest.mark.parametrize(
    ("device", "shape", "narrow"),
    [
        (NPU1, (4, 8, 4), "bf16"),
        (NPU2, (8, 8, 4), "bf16"),
        (NPU1, (4, 8, 8), "i8"),
        (NPU2, (8, 8, 8), "i8"),
        (NPU2, (8, 2, 8), "i16"),
    ],
)
def test_exact_products(device: int, shape: tuple[int, int, int], narrow: str) -> None:
    (m, k, n), rng = shape, np.random.default_rng(0)
    a, b, c = (rng.integers(-128, 128, size) for size in ((m, k), (k, n), (m, n)))
    dtype = {"bf16": bfloat16, "i8": np.int8, "i16": np.int16}[narrow]
    wide, total = ("f32", np.float32) if narrow == "bf16" else ("i32", np.int32)
    design = product(m, k, n, narrow, wide, device=device)
    with profile() as counts:
        result = compute(design, [a.astype(dtype), b.astype(dtype), c.astype(total)], total, m * n)
    assert np.array_equal(result.reshape(m, n), a @ b + c)
    assert counts.macs == m * k * n


def test_a_nan_spoils_its_block_of_the_largest_bf16_product() -> None:
    a, b = np.ones((2, 8, 8), bfloat16)
    a[7, 3] = np.nan
    design = product(8, 8, 8, "bf16", "f32", first=contract_in_the_core())
    result = compute(design, [a, b, np.zeros(64, np.float32)], np.float32, 64).reshape(8, 8)
    assert (result[:7] == 8).all() and np.isnan(result[7]).all()


@pytest.mark.parametrize(
    ("mode", "dtype", "start"),
    [
        (32, np.int32, [0, 8, 16, 24, 1, 9]),  # The example in mlir-aie's description of the op.
        (33, np.int32, [4, 12, 20, 28, 5, 13]),
        (38, np.int16, [1, 0, 3, 2]),
        (18, np.int16, [0, 32, 1, 33]),
        (53, np.int16, [4, 12, 20, 28, 36, 44, 52, 60, 5]),
        (9, np.int32, [4, 5, 6, 7, 12, 13]),
    ],
)
def test_shuffle_modes(mode: int, dtype: Any, start: list[int]) -> None:
    design = intrinsic("aie2p.vshuffle", "16xi32", ["16xi32"] * 2, [mode])
    operands = np.split(np.arange(128 // np.dtype(dtype).itemsize, dtype=dtype), 2)
    assert compute(design, operands, dtype, len(start)).tolist() == start


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("aie2p", {}, [0, 1, 2, -2, -3, 0]),
        ("aie2p", {"first": contract_in_the_core()}, [1, 2, 2, -2, -2, 0]),
        ("aie2", {"first": contract_in_the_core(), "device": NPU1}, [1, 2, 2, -2, -2, 2**31 - 1]),
    ],
    ids=["floor", "nearest even", "saturating"],
)
def test_the_way_out_of_an_accumulator(name: str, options: Any, expected: list[int]) -> None:
    design = intrinsic(f"{name}.I512.v16.acc64.srs", "16xi32", ["16xi64"], [2, 1], **options)
    assert compute(design, [np.int64([3, 6, 10, -6, -10, 2**40])], np.int32, 6).tolist() == expected


def test_npu1_adds_two_products_to_each_lane() -> None:
    design = intrinsic(
        "aie2.bf.mac16.conf", "8xi64", ["32xbf16"] * 2 + ["8xi64"], [60], device=NPU1
    )
    x, total = np.arange(32.0), np.full(16, 0.5, np.float32)
    result = compute(design, [x.astype(bfloat16)] * 2 + [total], np.float32, 16)
    assert np.array_equal(result, x[:16] ** 2 + x[16:] ** 2 + 0.5)


def test_lanes_are_rearranged_and_reduced() -> None:
    body = """%m = vector.shape_cast %a : vector<16xi32> to vector<2x8xi32>
    %t = vector.transpose %m, [1, 0] : vector<2x8xi32> to vector<8x2xi32>
    %f = vector.shape_cast %t : vector<8x2xi32> to vector<16xi32>
    %top = vector.reduction <maxsi>, %a : vector<16xi32> into i32
    %row = vector.extract %m[1] : vector<8xi32> from vector<2x8xi32>
    %s = vector.shuffle %f, %row [0, 1, 2, 3, 4, 5, 6, 7, 23, 22, 21, 20, 19, 18, 17, 16]
        : vector<16xi32>, vector<8xi32>
    %r = vector.insert %top, %s[2] : i32 into vector<16xi32>"""
    result = compute(design_of(body, ["16xi32"], "16xi32"), [np.arange(16, dtype="i4")], "i4", 16)
    assert result.tolist() == [0, 8, 15, 9, 2, 10, 3, 11, *range(15, 7, -1)]


def test_scalar_work_on_data_counts_against_the_vector_share() -> None:
    design = one_core()
    design.exchange(128, 128)
    with profile() as counts:
        Simulation(str(design))(np.zeros(256, np.int32), np.zeros(256, np.int32))
    assert (counts.scalar_elements, counts.vector_share, counts.cores) == (128, 0.0, 1)


@pytest.mark.parametrize(
    ("design", "message"),
    [
        (design_of("%r = math.erf %a : vector<16xf32>", ["16xf32"], "16xf32"), "math.erf"),
        (design_of("%r = arith.addf %a, %a : vector<16xf16>", ["16xf16"], "16xf16"), "f16"),
        (design_of("%r = arith.maxui %a, %a : vector<16xi32>", ["16xi32"], "16xi32"), "maxui"),
        (product(8, 8, 4, "bf16", "f32", device=NPU1), "the product of .* on npu1"),
        (intrinsic("aie2.vshuffle", "16xi32", ["16xi32"] * 2, [0]), "llvm.aie2.vshuffle on npu2"),
        (intrinsic("aie2p.exp2", "16xbf16", ["16xf32"], []), "llvm.aie2p.exp2"),
    ],
    ids=["unknown", "f16", "unsigned", "shape", "other target", "approximation"],
)
def test_what_cannot_be_reproduced_is_refused_by_name(design: Design, message: str) -> None:
    with pytest.raises(DesignError, match=rf"line \d+: .*{message}"):
        Simulation(str(design))(np.zeros(1024, np.uint8), np.zeros(1024, np.uint8))
