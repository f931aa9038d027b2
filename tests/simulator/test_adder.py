"""Sums, MACs and products in hand-written designs give the bits of the aligned adder."""

import aligned_adder as reference
import numpy as np
import pytest
from aligned_adder import bits
from ml_dtypes import bfloat16

from simulator.one_operation import (
    NPU1,
    NPU2,
    compute_each,
    contract_in_the_core,
    design_of,
    intrinsic,
    product,
)

DEVICES = {"npu1": NPU1, "npu2": NPU2}
CASES = 1024
SPECIAL = np.uint32([0, 0, 0, 0x7F800000, 0x7FC00000, 0x7F800001, 0x7F7FFFFF, 0x800000, 0x520000])


def drawn(seed, *shape, dtype=np.float32):
    """Case by case, the values spread over more binades, and further from 1. Many are ties.

    The first cases are ordinary, so both the quick and the general code get their share.
    """
    rng, size = np.random.default_rng(seed), (CASES, *shape)
    kinds = np.arange(CASES).reshape(-1, *[1] * len(shape)) * 16 // CASES
    centre = np.array([127] * 8 + [100, 154, 64, 64, 190, 2, 253, 127])[kinds]
    spread = np.array([1, 3, 8, 14, 25, 1, 3, 12, 14, 14, 3, 30, 2, 2, 1, 127])[kinds]
    exponent = np.clip(centre + rng.integers(-spread, spread + 1, size), 0, 254)
    kept = rng.choice([0, 0, 0, 3, 16, 20, 23], size)
    fraction = rng.integers(0, 1 << 23, size) >> kept << kept
    fraction = np.where(rng.random(size) < 0.1, fraction ^ 0x7FFFFF, fraction)
    words = (exponent << 23 | fraction).astype(np.uint32)
    words[rng.random(size) < (kinds % 3 == 1) * 0.2] = 0
    words = np.where(
        rng.random(size) < (kinds % 5 == 0) * (kinds > 0) * 0.03, rng.choice(SPECIAL, size), words
    )
    words |= rng.integers(0, 2, size, np.uint32) << 31
    return words.view(dtype) if dtype == np.float32 else (words >> 16).astype(np.uint16).view(dtype)


def assert_same_bits(result, expected):
    np.testing.assert_array_equal(bits(result), bits(expected))


@pytest.mark.parametrize(
    ("x", "y", "on_npu1", "on_npu2"),
    [
        (0x3F800000, 0xBF7FFFFF, 0, 0),  # 1 - (1 - 2^-24): the smaller term first rounds to 1.
        (0x3F800001, 0x33800000, 0x3F800001, 0x3F800001),  # IEEE would round the tie up.
        (0x80000000, 0x80000000, 0, 0),
        (0x7F800000, 0xFF800000, 0x7F800001, 0x7F800001),
        (0x7FC00000, 0x3F800000, 0x7F800001, 0x7F800001),
        (0xFF7FFFFF, 0xFF7FFFFF, 0xFF800000, 0xFF800000),
        (0x00800000, 0x80C00000, 0, 0),
        (0x80520000, 0x807E0000, 0x80D00000, 0),  # As xdna-emu reports it from an npu1.
    ],
)
def test_the_reference_on_sums_worked_by_hand(x, y, on_npu1, on_npu2):
    x, y = np.uint32([[x], [y]]).view(np.float32)
    assert [bits(reference.add(x, y, name))[0] for name in DEVICES] == [on_npu1, on_npu2]


@pytest.mark.parametrize("op", ["addf", "subf"])
def test_a_bare_sum(op, target):
    body = f"%r = arith.{op} %a, %b : vector<16xf32>"
    design = design_of(body, ["16xf32"] * 2, "16xf32", cases=CASES, device=DEVICES[target])
    x, y = drawn(0, 16), drawn(1, 16)
    result = compute_each(design, [x, y], np.float32, 16)
    assert_same_bits(result, {"addf": reference.add, "subf": reference.subtract}[op](x, y, target))
    assert 0.03 < np.mean(result[:256] != (x[:256] + y[:256] * (1 if op == "addf" else -1))) < 0.3


def test_a_multiply_accumulate(target):
    name, total = {
        "npu1": ("aie2.bf.mac16.conf", "8xi64"),
        "npu2": ("aie2p.I512.I512.ACC512.bf.mac.conf", "16xf32"),
    }[target]
    operands = ["32xbf16", "32xbf16", total]
    design = intrinsic(name, total, operands, [60], cases=CASES, device=DEVICES[target])
    x, y, z = drawn(2, 32, dtype=bfloat16), drawn(3, 32, dtype=bfloat16), drawn(4, 16)
    x[::2, 16:] = 0
    z[1::4] = 0
    pairs = [(x[:, :16], y[:, :16]), (x[:, 16:], y[:, 16:])][: 2 if target == "npu1" else 1]
    result = compute_each(design, [x, y, z], np.float32, 16)
    assert_same_bits(result, reference.multiply_add(z, *pairs, target=target))


@pytest.mark.parametrize(("target", "rows"), [("npu1", 4), ("npu2", 4), ("npu2", 8)])
def test_a_matrix_product(target, rows):
    design = product(rows, 8, 4, "bf16", "f32", cases=CASES, device=DEVICES[target])
    a, b = drawn(5, rows, 8, dtype=bfloat16), drawn(6, 8, 4, dtype=bfloat16)
    total = drawn(7, rows, 4)
    result = compute_each(design, [a, b, total], np.float32, rows * 4)
    expected = [reference.matrix_product(*case, target) for case in zip(total, a, b, strict=True)]
    assert_same_bits(result.reshape(total.shape), np.stack(expected))


def test_a_product_in_blocks_raises_the_exponent_where_a_mantissa_rounds_to_128():
    cases, rng = 64, np.random.default_rng(8)
    a, b = rng.standard_normal((2, cases, 8, 8)).astype(bfloat16)
    a[0, 0], b[0] = [255 / 128, *[2**-6] * 7], np.eye(8)
    total = rng.standard_normal((cases, 8, 8), np.float32) * (np.arange(cases) > 0)[:, None, None]
    design = product(8, 8, 8, "bf16", "f32", cases=cases, first=contract_in_the_core())
    result = compute_each(design, [a, b, total], np.float32, 64).reshape(total.shape)
    assert result[0, 0].tolist() == [2, *[0] * 7]
    expected = [reference.block_product(*case) for case in zip(total, a, b, strict=True)]
    assert_same_bits(result, np.stack(expected))
