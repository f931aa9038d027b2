"""`npu.kernels.grouped_matmul`."""

import numpy as np
import pytest
from grouped_matmul import listed, reference
from tensors import normal

import npuc as npu
from npuc.kernels import grouped_matmul

X, W = normal((16, 64), npu.bf16), normal((8, 64, 32), npu.bf16, seed=1)
COUNTS = [
    [3, 2, 1, 2, 1, 3, 2, 2],
    [0, 5, 1, 2, 1, 3, 2, 2],
    [3, 2, 1, 0, 0, 6, 2, 2],
    [3, 2, 1, 2, 1, 3, 4, 0],
    [0, 0, 16, 0, 0, 0, 0, 0],
    [1, 0, 0, 7, 0, 0, 1, 0],
    [0] * 8,
]


def assert_rounded(y, expected):
    assert y.dtype == npu.bf16.numpy
    np.testing.assert_allclose(y.astype(np.float64), expected, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize(
    ("list_type", "layout"), [("counts", "EDI"), ("cumulative", "EID"), ("pairs", "EID")]
)
def test_any_new_list_is_one_dispatch_and_no_compilation(list_type, layout, target):
    w = W if layout == "EDI" else W.swapaxes(1, 2)
    with npu.options(target=target):
        grouped_matmul(X, w, listed([2] * 8, list_type), list_type, layout)
        for counts in COUNTS:
            with npu.profile() as profile:
                y = grouped_matmul(X, w, listed(counts, list_type), list_type, layout)
            assert (profile.dispatches, profile.compilations) == (1, 0)
            assert_rounded(y, reference(X, W, counts, "counts"))


def test_pairs_may_come_in_any_order_and_sizes_be_ragged():
    x, w = normal((45, 101), npu.bf16), normal((5, 101, 37), npu.bf16, seed=1)
    pairs = np.array([[4, 33], [0, 1], [2, 0], [4, 9]])
    y = grouped_matmul(x, w.swapaxes(1, 2), pairs, "pairs", "EID")
    assert_rounded(y, reference(x, w, pairs, "pairs"))


@pytest.mark.parametrize(("format", "bits"), [("bf16", 16), ("q4_0", 4.5)])
def test_only_the_active_experts_cross_ddr(format, bits, target):
    """The experts have their real size, but there are 16 and not 128: the others are never read."""
    one = normal((768, 2048), npu.bf16)
    w = npu.quantize(np.broadcast_to(one, (16, 768, 2048)), format)
    x, counts = normal((8, 2048), npu.bf16), np.zeros(16, np.int64)
    counts[[0, 1, 4, 6, 7, 11, 12, 15]] = 1
    with npu.options(target=target), npu.profile() as profile:
        y = grouped_matmul(x, w, counts, layout="EID")
    assert 1 <= profile.ddr_bytes / (8 * one.size * bits / 8) <= 1.1
    assert_rounded(y, x.astype(np.float64) @ npu.quantize(one, format).numpy().astype("f8").T)


def test_a_kernel_can_compute_the_list():
    @npu.jit
    def routed(x, w, experts):
        counts = npu.sum(npu.where(experts[:, None] == npu.arange(8), 1, 0), axis=0)
        return grouped_matmul(x, w, counts)

    with npu.profile() as profile:
        y = routed(X, W, np.repeat(np.arange(8), COUNTS[2]))
    assert profile.dispatches == 2
    assert_rounded(y, reference(X, W, COUNTS[2], "counts"))


@pytest.mark.parametrize(
    ("group_list", "settings", "message"),
    [
        ([3, 2, -1, 2, 1, 3, 2, 2], {}, "group 2 has the negative count -1"),
        ([3, 2, 1, 2, 1, 3, 2, 3], {}, "the counts sum past the 16 rows"),
        ([3, 2, 1], {}, "wrong length: 3 entries for 8 experts"),
        ([[0, 1]], {}, "has one axis"),
        ([3, 5, 4, 6, 7, 8, 9, 9], {"list_type": "cumulative"}, "falls from 5 to 4 at entry 2"),
        ([[8, 1]], {"list_type": "pairs"}, "expert 8, which is out of range"),
        ([[-1, 1]], {"list_type": "pairs"}, "expert -1, which is out of range"),
        ([1, 2], {"list_type": "pairs"}, r"the shape \[n, 2\]"),
        ([2] * 8, {"list_type": "sizes"}, "the list_type is 'counts'"),
        ([2] * 8, {"layout": "DEI"}, "the layout is 'EDI' or 'EID'"),
        ([2] * 8, {"layout": "EID"}, "x has 64 columns, but the EID weights"),
    ],
)
def test_bad_input_is_named(group_list, settings, message):
    w = W.swapaxes(1, 2) if "list_type" in settings else W
    settings = {"layout": "EID" if "list_type" in settings else "EDI"} | settings
    for run in (grouped_matmul, grouped_matmul.reference):
        with pytest.raises(npu.NpuError, match=message):
            run(X, w, np.array(group_list), **settings)
