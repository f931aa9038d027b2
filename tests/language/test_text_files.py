"""`.npu` files as people save them, and as nobody should."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from written_kernels import ramp

import npuc as npu
from npuc.compiler.source_file import SourceFile

CLEAN = """dim B
SCALE = 2.0

def twice(t):
    return t * SCALE

kernel first(x: f32[B, 4], out: f32[B, 4], tile: int = 2):
    total = 0.0
    for i in loop(0, x.shape[0], tile, name="rows"):
        part = view(x, [tile, 4], [i, 0],
                    valid_shape=[min(tile, x.shape[0] - i), 4])
        if tile > 1:
            out[i:, ...] = twice(part)
        total += sum(part, axis=0)
    return total, [softmax(x)[:, j] ** 2 for j in range(2)]
"""

VARIANTS = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "tabs": CLEAN.replace("    ", "\t").encode(),
    "two spaces": CLEAN.replace("    ", "  ").encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "blanks at the end": (CLEAN + "  \n\t \n   ").encode(),
    "trailing blanks": CLEAN.replace("\n", " \t\n").encode(),
    "empty lines": ("\n \n" + CLEAN.replace("\n", "\n\n  \n")).encode(),
    "comments": ("  # größe\n" + CLEAN.replace("\n", "  # 行列 ✓\n # \t é\n") + "# end").encode(),
    "continued line": CLEAN.replace("t * SCALE", "t \\\n  * SCALE").encode(),
    "docstring": CLEAN.replace("(t):\n", '(t):\n    """Doubles.\n\n  # Or so."""\n').encode(),
    "non-ascii names": CLEAN.replace("part", "größe").encode(),
    "keywords as names": CLEAN.replace("part", "dim").replace("total", "kernel").encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_clean_files_ir(variant: str, tmp_path: Path) -> None:
    path = tmp_path / 'größe "1".npu'
    path.write_bytes(VARIANTS[variant])
    clean = str(SourceFile.parse(CLEAN, "clean.npu").module())
    assert str(SourceFile.read(path).module()) == clean
    assert npu.load(path).first.reference(ramp(3, 4), ramp(3, 4))[0].tolist() == [12, 15, 18, 21]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("# größe\n".encode("latin-1"), ":1: this is not UTF-8 text"),
        (b"kernel k(x):\n\ty = x\n        return y\n", ":3:9: this line's indentation"),
        (b"kernel k(x):\n    return x\0\n", ":2: this is not UTF-8 text, since it holds NUL"),
        ("A =\u00a01".encode(), "a NO-BREAK SPACE"),
        (b"#" * (2**20 + 1), "larger than the limit"),
        (b"A = " + b"-" * 5000 + b"1", "nested more than 200 deep"),
        (b"A = " + b"[" * 5000 + b"]" * 5000, "nested more than 200 deep"),
        (b"A = " + b"9" * 5000, "number is malformed"),
        (b"A = 1 order", "found `order`"),
        (b"A = 1)", "found `)`"),
        (b"A = exp.build", "has no attribute 'build'"),
        (b"A = math.__loader__", "has no attribute '__loader__'"),
        (b"A = 'a'.format", "has no attribute 'format'"),
        (b"A = open('a')", "unknown name 'open'"),
        (b"A = list(range(10**12))", "cannot unroll more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_its_cause(data: bytes, message: str, tmp_path: Path) -> None:
    (tmp_path / "bad.npu").write_bytes(data)
    with pytest.raises(npu.NpuError, match=re.escape(message)):
        npu.load(tmp_path / "bad.npu")


def test_a_missing_file_or_kernel_is_named(tmp_path: Path) -> None:
    with pytest.raises(npu.NpuError, match=r"cannot read .*none\.npu: No such file"):
        npu.load(tmp_path / "none.npu")
    (tmp_path / "one.npu").write_text(CLEAN)
    with pytest.raises(npu.NpuError, match="has no kernel 'twice'; it has first"):
        _ = npu.load(tmp_path / "one.npu").twice


TOKENS = re.findall(r"\w+|\s+|.", CLEAN)
OTHERS = "None True ... ? -1 0 1e999 'a' () [] {} * ** @ // ~ & lambda not if is bf16 i8 bool \\ é"
EDITS = st.tuples(
    st.integers(0, len(TOKENS) - 1), st.sampled_from(["", *sorted(set(TOKENS)), *OTHERS.split()])
)


@settings(max_examples=150)
@given(st.lists(EDITS, min_size=1, max_size=2))
def test_a_damaged_file_gives_valid_ir_or_a_located_error(edits: list[tuple[int, str]]) -> None:
    tokens = list(TOKENS)
    for position, token in edits:
        tokens[position] = token
    try:
        source = SourceFile.parse("".join(tokens), "damaged.npu")
        outcome = all(source.module(name).operation.verify() for name in source.kernels)
    except npu.NpuError as error:
        outcome = error.location is not None and "' op " not in error.message
    assert outcome
