"""PyPTO's spellings mean what the language's own do."""

import numpy as np
import pytest

import npuc as npu


@npu.jit
def theirs(x: npu.Tensor([npu.DYNAMIC, 2, 4, 32], npu.f32), out: npu.Tensor([npu.DYNAMIC, ...])):
    npu.set_vec_tile_shapes(1, 2, 32, 32)
    for i in npu.loop(0, x.shape[0], 1, name="rows", idx_name="i"):
        tile = npu.view(x, [1, 2, 4, 32], [i, 0, 0, 0])
        tile = npu.add(npu.mul(tile, 2), npu.sub(1, npu.amax(tile, dim=-1, keepdim=True)))
        tile = npu.div(npu.softmax(tile, dim=-1), npu.amin(npu.exp(tile), dim=2, keepdim=True))
        npu.assemble(npu.transpose(tile, 2, 3), [i, 0, 0, 0], out)


def test_a_kernel_in_those_spellings():
    x, out = np.random.default_rng(0).random((3, 2, 4, 32), "f4"), np.zeros((3, 2, 32, 4), "f4")
    theirs.reference(x, out)
    powers = np.exp(2 * x + 1 - x.max(-1, keepdims=True))
    expected = powers / powers.sum(-1, keepdims=True) / powers.min(2, keepdims=True)
    np.testing.assert_allclose(out, expected.swapaxes(2, 3), rtol=1e-5)


def test_a_text_kernel_takes_them_too(tmp_path):
    path = tmp_path / "k.npu"
    path.write_text("kernel k(x: f32[2, 3]):\n    return sum(mul(transpose(x, 0, 1), 2), dim=0)\n")
    np.testing.assert_array_equal(npu.load(path).k.reference(np.ones((2, 3), "f4")), [6, 6])


def test_other_names_point_to_the_languages_own():
    for name, own in {
        "DT_FP16": "f16",
        "DT_INT8": "i8",
        "set_cube_tile_shapes": "tile_hint",
    }.items():
        with pytest.raises(AttributeError, match=f"use {own}"):
            getattr(npu, name)
    with pytest.raises(npu.NpuError, match=r"Tensor\[\[\.\.\.\], dtype\] for any shape"):
        npu.Tensor([], npu.f32)
