"""examples/grouped_matmul.py and examples/lm_head.py."""

import grouped_matmul
import lm_head
import numpy as np
import pytest

import npuc as npu

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("list_type", ["counts", "pairs"])
def test_a_grouped_case_round_trips(list_type, target, tmp_path, capsys):
    flags = ["--target", target, "--list-type", list_type]
    grouped_matmul.main([*flags, "--write", str(tmp_path)])
    assert (tmp_path / "shapes.txt").read_text() == "D=64\nI=32\nE=8\nTOTAL=16\n"
    counts = np.fromfile(tmp_path / "group_list.bin", "<i8").reshape(8, -1)[:, -1]
    assert counts.tolist() == [3, 2, 1, 2, 1, 3, 2, 2]
    grouped_matmul.main([*flags, "--check", str(tmp_path)])
    assert capsys.readouterr().out.count("1 dispatch") == 4


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("x.bin", lambda data: data[:-1], r"x\.bin is truncated: it has 2047 bytes"),
        ("group_list.bin", lambda data: data[:-8], r"group_list\.bin is truncated"),
        ("group_list.bin", lambda data: b"\xff" * 8 + data[8:], "negative count -1"),
        ("shapes.txt", lambda data: data[:-9], "has no line TOTAL="),
        ("shapes.txt", lambda data: data + b"D=32", "gives D as both 32 and 64"),
        ("shapes.txt", lambda data: data.replace(b"64", b"6 400"), "has no line D="),
        ("y_ref.bin", lambda data: data[:-2] + b"\x00\x47", r"differs from y_ref at \[15, 31\]"),
        ("w_hf_EID.bin", lambda data: data[::-1], "with EID weights"),
    ],
)
def test_a_damaged_grouped_case_is_named(name, damage, message, tmp_path):
    grouped_matmul.main(["--write", str(tmp_path)])
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(SystemExit, match=message):
        grouped_matmul.main(["--check", str(tmp_path)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n", "\r", " ", "\t# größe, not D=1\n\n"])
def test_shapes_as_people_save_them(encoding, end, tmp_path):
    path = tmp_path / "shapes.txt"
    path.write_bytes(end.join(["D=64", "TOTAL = 16", "I=32", "E=8"]).encode(encoding))
    assert list(grouped_matmul.read_sizes(path)) == [64, 32, 8, 16]


def test_an_odd_vocabulary_on_the_large_meshes(capsys):
    sizes = ["--vocabulary", "49155", "--hidden", "160", "--max-columns", "4000"]
    lm_head.main([*sizes, "--target", "npu1", "--mesh", "1x8", "8x4"])
    assert capsys.readouterr().out.count("correlation 0.9999") == 2


def test_the_real_head_of_smollm2(capsys):
    try:
        npu.models.Checkpoint(SMOLLM2)
    except npu.NpuError as error:
        if "download" not in error.message:
            raise
        pytest.skip(error.message)
    lm_head.main(["--model", SMOLLM2, "--mesh", "1x1", "1x2", "--max-columns", "16384"])
    assert "Mesh(1, 2): pieces 2 x 12288" in capsys.readouterr().out
