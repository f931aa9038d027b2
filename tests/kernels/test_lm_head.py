"""`npu.kernels.LMHead`. tests/examples runs it on the large meshes."""

import numpy as np
import pytest
from tensors import normal

import npuc as npu
from npuc.kernels import LMHead
from npuc.kernels.lm_head import round_to_bfloat8_b

W, X = normal((1027, 100), npu.bf16), normal((3, 100), npu.bf16, seed=1)


def product(x, w, format="bfloat8_b"):
    return x.astype(np.float64) @ npu.quantize(w, format).numpy().astype(np.float64).T


def test_every_piece_is_right_and_the_last_can_win():
    w = normal((1024, 64), npu.bf16)
    x = w[None, [1020, 3, 600]]
    head = LMHead(w, max_columns=256)
    assert (head.pieces, head.piece_columns) == (4, 256)
    with npu.profile() as profile:
        logits, tokens = head(x), head.argmax(x)
    np.testing.assert_allclose(logits, product(x, w, "bf16"), atol=1e-4)
    assert tokens.tolist() == [[1020, 3, 600]] and profile.dispatches == 2


@pytest.mark.parametrize(("shape", "max_columns"), [((1, 1), 7), ((3, 1), None), ((2, 2), 100)])
def test_padding_never_wins(shape, max_columns):
    """All true logits are negative. With 40 tokens, the third of three shards is only padding."""
    w, x = -abs(W[:40]), abs(X)
    head = LMHead(w, "bfloat8_b", npu.Mesh(*shape), max_columns)
    assert head.piece_columns <= (max_columns or 32)
    np.testing.assert_allclose(head(x), product(x, w), rtol=1e-6)
    np.testing.assert_array_equal(head.argmax(x), product(x, w).argmax(-1))


def test_a_tie_between_devices_goes_to_the_first_token():
    head = LMHead(np.tile(W[:64], (2, 1)), "bfloat8_b", npu.Mesh(1, 2))
    assert head.argmax(X[0]) == product(X[0], W[:64]).argmax()


def test_activations_are_rounded_as_weights_are(target):
    x = (normal((40, 64), np.float32) * 2.0 ** np.linspace(-100, 120, 40)[:, None]).astype(npu.bf16)
    x[0], x[1, :6] = 0, (64, 0.5, 1.5, -2.5, 127.5, -127.5)
    rounded = npu.jit(round_to_bfloat8_b, target=target)(x)
    np.testing.assert_array_equal(rounded.astype("f4"), npu.quantize(x, "bfloat8_b").numpy())


def test_prefetching_saves_modelled_time_and_changes_no_bit():
    logits, seconds = [], []
    for prefetch in (True, False):
        head = LMHead(W, "bfloat8_b", prefetch=prefetch, activations="bfloat8_b")
        with npu.profile() as profile:
            logits.append(head(X))
        seconds.append(profile.timing.total.seconds)
    np.testing.assert_array_equal(*logits)
    assert seconds[0] < seconds[1]


def test_the_cache_goes_by_content_format_and_sharding(tmp_path):
    def load(w, format="bfloat8_b", **settings):
        with npu.profile() as profile:
            head = LMHead(w, format, cache_dir=tmp_path, **settings)
        return head, profile.packed_bytes

    w = W.copy()
    assert load(w)[1] > w.size
    head, packed = load(np.asfortranarray(w))
    assert packed == 0
    np.testing.assert_allclose(head(X), product(X, w), atol=1e-4)
    assert load(w, "q8_0")[1] and load(w, max_columns=64)[1] and load(w, mesh=npu.Mesh(1, 2))[1]

    w[513, 50] = 100
    head, packed = load(w)
    assert packed > 0
    np.testing.assert_allclose(head(X), product(X, w), atol=1e-4)

    for entry in tmp_path.rglob("*.weights"):
        entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert load(w)[1] == packed and load(w)[1] == 0


def zero_head(monkeypatch, shape):
    """Packs one strip of zeros in place of the whole: the traffic does not depend on values."""
    strip = npu.bfloat8_b.pack(np.zeros((32, shape[1])))
    tiled = npu.bfloat8_b.tiled_shape
    monkeypatch.setattr(
        type(npu.bfloat8_b), "pack", lambda _, values: np.broadcast_to(strip, tiled(values.shape))
    )
    monkeypatch.setattr("npuc.device_tensors.weight_cache", lambda _: None)
    return LMHead(np.broadcast_to(np.float32(0), shape), "bfloat8_b", max_columns=40_000)


@pytest.mark.parametrize("shape", [(128256, 2048), (151936, 896)])
def test_large_heads_move_little_more_than_they_must(shape, target, monkeypatch):
    """The timing model walks the real stream, so it counts what the simulator would."""
    head = zero_head(monkeypatch, shape)
    for rows in (1, 32):
        x = np.zeros((rows, shape[1]), npu.bf16)
        with npu.options(target=target), npu.profile(run=False) as profile:
            logits = head(x)
        least = shape[0] * shape[1] * 17 / 16 + x.nbytes + logits.nbytes
        assert 1 <= profile.timing.total.ddr_bytes / least <= 1.05


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LMHead(W[0]), r"a matrix \[vocabulary, hidden\], not \[100\]"),
        (lambda: LMHead(W, "q3"), "unknown weight format 'q3'"),
        (lambda: LMHead(W, mesh=(1, 2)), "must be an npu.Mesh"),
        (lambda: LMHead(W, max_columns=0), "max_columns must be a positive integer"),
        (lambda: LMHead(W, activations="q4_0"), "activations is 'bf16' or 'bfloat8_b'"),
        (lambda: LMHead(W, cache_dir=__file__), "cannot keep packed weights in"),
        (lambda: LMHead(W * np.nan, "q8_0"), "non-finite"),
        (lambda: LMHead(W)(X[:, :99]), r"x must be a tensor \[\.\.\., 100\], not \[3, 99\]"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(npu.NpuError, match=message):
        make()
