"""`explain`, and the hints with which a user steers the search."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npuc as npu
from npuc import cli
from npuc.dialect.schedule import DEPTHS, Schedule, Tiles

M, K, N = (npu.Dim(name) for name in "MKN")


@npu.jit
def linear(x: npu.Tensor[[M, K]], w: npu.Tensor[[N, K]], schedule=None):
    npu.schedule_hint(schedule)
    return x @ w.T


@npu.jit
def centred(x: npu.Tensor[[npu.DYNAMIC, M, K]], schedule=None):
    npu.schedule_hint(schedule)
    return x - npu.max(x, axis=-1, keepdims=True)


@npu.jit
def total(x: npu.Tensor[[M, K]], schedule=None):
    npu.schedule_hint(schedule)
    return npu.sum(x, axis=1)


def whole_numbers(*shape, dtype=npu.bf16):
    """Their sums are exact in any order."""
    return np.random.default_rng(shape).integers(-1, 2, shape).astype(dtype)


def schedules(text):
    return re.findall(r"#npu\.schedule<.*>", text)


def streams(kernel, *arguments):
    return [each.stream.tobytes() for each in kernel.compile(*arguments).dispatches(*arguments)]


@pytest.mark.parametrize(
    ("kernel", "shapes"),
    [(linear, [(200, 300), (520, 300)]), (centred, [(3, 50, 700)]), (total, [(2, 65_536)])],
)
def test_a_printed_schedule_gives_the_same_stream(kernel, shapes):
    arguments = [whole_numbers(*shape) for shape in shapes]
    printed = schedules(kernel.explain(*arguments))[0]
    assert streams(kernel, *arguments, printed) == streams(kernel, *arguments)


def test_an_edited_schedule_is_obeyed():
    x, w = whole_numbers(200, 300), whole_numbers(520, 300)
    (printed,) = schedules(linear.explain(x, w))
    edited = re.sub(
        r"tiles = .*down = \S+",
        'tiles = {m = 8, n = 32, k = 40}, across = "m", down = "none",',
        printed,
    )
    assert schedules(linear.explain(x, w, edited))[0].startswith(edited[:70])
    with npu.profile() as profile:
        got = linear(x, w, edited)
    np.testing.assert_array_equal(got, linear(x, w))
    assert profile.cores == 8


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('tiles = {m = 128, n = 128, k = 8}, across = "n", down = "m"', "need more than a core's"),
        (
            'tiles = {m = 8, n = 64, k = 256}, across = "n", down = "m"',
            "operand 1 takes 32,768 bytes",
        ),
        ('tiles = {m = 8, n = 40, k = 8}, across = "n", down = "m"', "n is a multiple of 32"),
        ('tiles = {m = 8, n = 32}, across = "n", down = "m"', "no tile size for k"),
        ('tiles = {m = 8, n = 32, k = 8}, across = "d2", down = "m"', "d2 is no parallel loop"),
        ('tiles = {m = 8, n = 32, k = 8}, across = "n", down = "m", piece = 64', "has no pieces"),
        ('tiles = {m = 8, n = 32, k = 8}, across = "k", down = "m"', "as across"),
        ('tiles = {m = 8, n = 32, k = 8}, acros = "n", down = "m"', "did you mean across"),
        ('tiles = {m = -8}, across = "n", down = "m"', "needs sizes from 0"),
        ('tiles = {m = 8}, across = "n", down = "m", row_depth = 5', "as row_depth"),
        ('tiles = 8, across = "n", down = "m"', "must be a dictionary"),
        ("tiles = {", "cannot read the schedule"),
        ("a = [[[[]]]]", "takes the text"),
    ],
)
def test_a_schedule_that_cannot_be_met_says_why(fields, message):
    with pytest.raises(npu.NpuError, match=message) as caught:
        linear(whole_numbers(200, 300), whole_numbers(520, 300), f"#npu.schedule<{{{fields}}}>")
    assert caught.value.location.file == __file__


def drawn_schedules(loops, **sizes):
    return st.builds(
        Schedule,
        st.builds(Tiles, **{role: st.sampled_from(choices) for role, choices in sizes.items()}),
        *[st.sampled_from(loops)] * 2,
        *[st.sampled_from(DEPTHS)] * 2,
        st.booleans(),
        st.booleans(),
        st.just(0),
    )


def right_or_refused(kernel, arguments, schedule):
    try:
        got = kernel(*arguments, str(schedule))
    except npu.NpuError as error:
        assert error.message.startswith("the schedule cannot be met"), error
    else:
        np.testing.assert_array_equal(got, kernel.reference(*arguments))


@settings(max_examples=12)
@given(drawn_schedules(["m", "n", "none"], m=[1, 3, 8, 20, 56], n=[32, 96], k=[2, 8, 12, 24, 32]))
def test_any_schedule_of_a_product_is_right_or_refused(schedule):
    right_or_refused(linear, [whole_numbers(70, 100), whole_numbers(130, 100)], schedule)


@settings(max_examples=8)
@given(drawn_schedules(["m", "d0", "none"], n=[0], m=[1, 2, 3, 7], k=[1, 6, 32, 50, 128]))
def test_any_schedule_of_a_reduction_is_right_or_refused(schedule):
    right_or_refused(centred, [whole_numbers(3, 21, 150, dtype=npu.f32)[:, :, ::-1]], schedule)


def test_a_schedule_holds_until_it_is_freed():
    pinned = '#npu.schedule<{tiles = {m = 8, n = 32, k = 16}, across = "n", down = "m"}>'

    @npu.jit
    def layers(x, w):
        npu.schedule_hint(pinned)
        y = x @ w
        npu.schedule_hint(None)
        return npu.maximum(y, 0) @ w

    first, second = schedules(layers.explain(whole_numbers(256, 256), whole_numbers(256, 256)))
    assert first.startswith(pinned[:-2]) and not second.startswith(pinned[:-2])


def test_a_tile_hint_that_is_dropped_warns():
    @npu.jit
    def doubled(x, rows):
        npu.tile_hint(vector=[rows, 128])
        return x + x[0]

    x = whole_numbers(300, 128, dtype=npu.f32)
    assert "tiles = {m = 2, n = 128}" in doubled.explain(x, 2)
    with pytest.warns(npu.HintWarning, match=r"tile_hint \[256, 128\] is dropped: .* takes"):
        np.testing.assert_array_equal(doubled(x, 256), x + x[0])


def test_explain_says_why_each_step_ends_and_runs_nothing():
    @npu.jit
    def block(x, w, out):
        y = x @ w
        z = npu.softmax(y)
        out[:] = z @ z.T

    out = npu.to_device(np.ones((64, 64), npu.bf16))
    text = block.explain(whole_numbers(64, 32), whole_numbers(32, 64), out)
    first, second, third, summary = text.split("\n\n")
    assert "y = x @ w" in first and "a reduction of a product's result needs a step" in first
    assert "z = npu.softmax(y)" in second and "loops     m = 64, k = 64" in second
    assert "it is written into a tensor" in third and "times its bound" in third
    assert "of a core's 33,024 bytes" in third and "in 1 dispatch" in summary
    assert (out.numpy() == 1).all()


def test_the_explain_command(tmp_path, capsys):
    path = tmp_path / "rows.npu"
    path.write_text("dim B\nkernel rows(x: f32[B, 64]):\n    return exp(x)\n")
    assert not cli.main(["explain", str(path), "--dim", "B=0"])
    assert "nothing to do" in capsys.readouterr().out
    assert not cli.main(["explain", str(path), "--dim", "B=5", "--machine", "krackan"])
    assert re.search(
        r"rows.npu:3: return exp\(x\).*n = 320.*krackan", capsys.readouterr().out, re.S
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('across = "none", down = "none", piece = 72', "it has no pieces"),
        ('across = "d7", down = "none"', "d7 is no parallel loop"),
    ],
)
def test_a_schedule_that_a_pool_of_three_axes_cannot_follow_is_refused(fields, message):
    @npu.jit
    def pool(x, schedule):
        npu.schedule_hint(schedule)
        return npu.max_pool3d(x, 6)

    schedule = f"#npu.schedule<{{tiles = {{m = 8, n = 32, k = 6}}, {fields}}}>"
    with pytest.raises(npu.NpuError, match=message):
        pool(np.ones((1, 16, 12, 12, 12), np.float32), schedule)


@pytest.mark.parametrize("length", [40, 64, 300])
def test_a_schedule_that_spreads_pieces_serves_a_size_within_one_piece(length):
    fields = 'tiles = {m = 8, n = 32, k = 32}, across = "d3", down = "none", piece = 64'
    sums = total(np.ones((4, length), np.float32), f"#npu.schedule<{{{fields}}}>")
    assert sums.tolist() == [length] * 4
