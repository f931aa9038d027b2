"""examples/decode_attention.py: its reference case, its files and its dump."""

import decode_attention as example
import numpy as np
import pytest

SMALL = ["--q-heads", "6", "--kv-heads", "2", "--beam", "2", "--length", "150", "--head-size", "64"]


def test_the_reference_case_round_trips(target, tmp_path, capsys):
    example.main(["--target", target, "--write", str(tmp_path)])
    assert (tmp_path / "data.bin").stat().st_size == 2 * 256 * 256 + 2 * 256 * (34 + 32)
    (tmp_path / "case.json").unlink()
    example.main(["--target", target, "--check", str(tmp_path)])
    assert "from ref_cpp.bin: 0.000" in capsys.readouterr().out


def test_a_wrong_or_truncated_file_is_named(tmp_path):
    example.main([*SMALL, "--cache", "f16", "--write", str(tmp_path)])
    reference = tmp_path / "ref_cpp.bin"
    (np.fromfile(reference, "<f4") + 0.02).astype("<f4").tofile(reference)
    with pytest.raises(SystemExit, match=r"differs from ref_cpp\.bin"):
        example.main(["--check", str(tmp_path)])
    (tmp_path / "data.bin").write_bytes(b"short")
    with pytest.raises(SystemExit, match=r"data\.bin has 5 bytes, but these sizes need 80896"):
        example.main(["--check", str(tmp_path)])


def test_the_dump_follows_the_online_softmax(tmp_path):
    example.main([*SMALL, "--dump", str(tmp_path)])
    sizes = example.Sizes(1, 2, 6, 2, 150, 64)
    k, v, qkv = example.drawn_case(sizes)
    tiles = [np.load(tmp_path / f"tile{number}.npz") for number in range(3)]
    for number, tile in enumerate(tiles):
        seen = np.concatenate([earlier["scores"] for earlier in tiles[: number + 1]], axis=-1)
        assert np.array_equal(tile["row_max"], seen.max(-1, keepdims=True))
        total = np.exp(seen - tile["row_max"]).sum(-1, keepdims=True)
        np.testing.assert_allclose(tile["row_sum"], total, rtol=1e-5)
    out = (tiles[-1]["accumulator"] / tiles[-1]["row_sum"]).reshape(sizes.grouped)
    np.testing.assert_allclose(out, example.reference(qkv[:, :, :6], k, v, sizes), atol=1e-5)
