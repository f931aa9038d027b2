"""Views, valid extents, and the values that run-time loops carry."""

import numpy as np
import pytest
from written_kernels import python_kernel, ramp, text_kernel

import npuc as npu

TILE = "t = npu.view(x, [8, 6], [0, 0], valid_shape=[n, 6])\n"
ROWS = "x: npu.Tensor[[B, 6]]"


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("t + x[:8]", lambda t: t * 2),
        ("t + x[:n]", lambda t: t * 2),
        ("t * npu.arange(8)[:, None]", lambda t: t * np.arange(3)[:, None]),
        ("t + npu.view(x, [8, 6], [0, 0], valid_shape=[2, 5])", lambda t: t[:2, :5] * 2),
        ("npu.mean(t, axis=0)", lambda t: t.mean(axis=0)),
        ("npu.max(t)", np.max),
        ("npu.softmax(t * 0, axis=0)", lambda t: np.full_like(t, 1 / 3)),
        ("t.T @ x[:8]", lambda t: t.T @ t),
        ("t[1:, 2:]", lambda t: t[1:, 2:]),
        ("t[::2]", lambda t: t[::2]),
        ("t.reshape(8, 2, 3)", lambda t: t.reshape(3, 2, 3)),
        ("t.reshape(1, 16, 3)", lambda t: t.reshape(1, 6, 3)),
        ("t.T.reshape(2, 3, 8, 1)", lambda t: t.T.reshape(2, 3, 3, 1)),
        ("t.reshape(-1)", np.ravel),
        ("npu.repeat(t, 2, axis=0)", lambda t: t.repeat(2, axis=0)),
        ("npu.concatenate([t, x[:8]], axis=1)", lambda t: np.hstack([t, t])),
        ("npu.stack([t.shape[0], t.valid_shape[0]])", lambda t: [8, 3]),
    ],
)
def test_valid_extents_follow_a_value(expression: str, expected: object) -> None:
    x = ramp(9, 6)
    x[3:] = np.nan
    result = python_kernel("x, n: npu.Index", f"{TILE}return {expression}").reference(x, 3)
    assert callable(expected)
    assert result.shape == np.shape(expected(x[:3]))
    np.testing.assert_allclose(result, expected(x[:3]), rtol=1e-6)


TILED_PRODUCT = """
for i in npu.loop(0, a.shape[0], 4, name="rows"):
    rows = min(4, a.shape[0] - i)
    acc = npu.zeros([4, 5], npu.f32)
    for k in npu.loop((a.shape[1] + 2) // 3):
        depth = min(3, a.shape[1] - k * 3)
        left = npu.view(a, [4, 3], [i, k * 3], valid_shape=[rows, depth])
        acc += left @ npu.view(b, [3, 5], [k * 3, 0], valid_shape=[depth, 5])
    npu.assemble(acc, [i, 0], out)
"""


def test_a_tiled_product_needs_no_check_and_is_the_same_as_text() -> None:
    k = "npu.Dim('K')"
    types = f"a: npu.Tensor[[B, {k}]], b: npu.Tensor[[{k}, 5]], out: npu.Tensor[[B, 5]]"
    kernel = python_kernel(types, TILED_PRODUCT)
    for rows, depth in [(1, 1), (4, 3), (9, 7), (0, 2), (2, 0)]:
        a, b, out = ramp(rows, depth), ramp(depth, 5), np.full((rows, 5), np.nan, np.float32)
        kernel.reference(a, b, out)
        np.testing.assert_array_equal(out, a @ b)
    body = TILED_PRODUCT.replace("npu.", "").replace("\n", "\n    ")
    text = text_kernel(
        f"dim B, K\nkernel kernel(a: f32[B, K], b: f32[K, 5], out: f32[B, 5]):{body}"
    )
    assert text.ir(a, b, out) == kernel.ir(a, b, out)
    assert "npu.require" not in kernel.ir(a, b, out)


LOOP = "for i in npu.loop(x.shape[0]):\n    "


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"s = 0\n{LOOP}s = s + x[i]\nreturn s", lambda x: x.sum(0)),
        (f"m = -math.inf\n{LOOP}m = npu.maximum(m, -x[i])\nreturn m", lambda x: -x[0]),
        (f"s = 1\n{LOOP}s *= 0.5\nreturn s", lambda x: 0.5**4),
        (f"a, b = 0, 1\n{LOOP}a, b = b, a + b\nreturn a", lambda x: 3),
        (
            f"s = [x[0], 0]\n{LOOP}s[0] = s[0] + x[i]\n    s[1] += i\nreturn s[0] + s[1]",
            lambda x: x.sum(0) + x[0] + 6,
        ),
        (
            f"s = x[0] * 0, 1\n{LOOP}s = s[0] + x[i], s[1]\nreturn s[0][s[1]]",
            lambda x: x[:, 1].sum(),
        ),
        (f"last = x[0]\n{LOOP}last = x[i]\nreturn last", lambda x: x[3]),
        (
            f"y = x + 0\n{LOOP}y[i] = y[max(i - 1, 0)] + 1\nreturn y",
            lambda x: x[0] + [[1], [2], [3], [4]],
        ),
        (
            f"y = x[0] * 0\ndef add(t, u):\n    t += u\n{LOOP}add(y, x[i])\nreturn y",
            lambda x: x.sum(0),
        ),
        (f"{LOOP}x += 1\nreturn x", lambda x: x + 4),
        (f"{LOOP}x = x * 2\nreturn x", lambda x: x * 16),
        (
            f"n = 0\n{LOOP}for j in npu.loop(i, 9, 2):\n        n += j\nreturn n",
            lambda x: 20 + 16 + 20 + 15,
        ),
        (f"t = x\n{LOOP}t = x[i, :2]\n    x[i, 2:4] = t\nreturn x[:, 2]", lambda x: x[:, 0]),
        ("s = x[1]\nfor i in npu.loop(3, 3):\n    s = x[99]\nreturn s", lambda x: x[1]),
    ],
)
def test_a_loop_carries_values(body: str, expected: object) -> None:
    assert callable(expected)
    result = python_kernel(ROWS, body).reference(ramp(4, 6))
    np.testing.assert_array_equal(result, expected(ramp(4, 6)))


@pytest.mark.parametrize(
    "body",
    [
        f"def put(t, i):\n    t[i] = i\n    return t\n{LOOP}x = put(x, i)",
        f"state = {{'x': x, 'n': 0}}\n{LOOP}state['x'][i] = state['n']\n    state['n'] += 1",
        "def add(t):\n    for _ in npu.loop(x.shape[0]):\n        t += 0.25\n"
        f"y = x[0] * 0\n{LOOP}x[i] = y\n    add(y)",
    ],
)
def test_a_write_through_a_carried_name_is_not_lost(body: str) -> None:
    x = ramp(4, 6)
    python_kernel(ROWS, body).reference(x)
    assert x.tolist() == [[row] * 6 for row in range(4)]


def test_a_loop_carries_only_what_is_read_again() -> None:
    body = f"t, n = x[0], 2\n{LOOP}t = x[i] * n\n    x[i] = t\n    if False:\n        n = 3"
    assert '"npu.yield"() ' in python_kernel(ROWS, body).ir(ramp(4, 6))


def test_a_narrow_first_value_is_widened_and_not_the_sum_narrowed() -> None:
    body = f"s = npu.zeros([6], npu.bf16)\n{LOOP}s = s + x[i]\nreturn s"
    x = ramp(4, 6) + 1001
    np.testing.assert_array_equal(python_kernel(ROWS, body).reference(x), x.sum(0), strict=True)


def test_elements_serve_as_bounds_offsets_and_extents() -> None:
    kernel = python_kernel(
        "x, table",
        """
        total = 0.0
        for j in npu.loop(table[0, 0]):
            total += npu.sum(npu.view(x, [4], [table[1, j]], valid_shape=[table[2, j]]))
        return total + x[npu.argmax(x) - 1]
        """,
    )
    assert kernel.reference(ramp(9), np.array([[2, 0], [1, 6], [3, 2]])) == 6 + 13 + 7
    with pytest.raises(npu.NpuError, match=r"valid shape \[2\] at offsets \[-1\] lies outside"):
        kernel.reference(ramp(9), np.array([[2, 0], [1, -1], [3, 2]]))
    with pytest.raises(npu.NpuError, match="index 2 is out of range for axis 1, of size 2"):
        kernel.reference(ramp(9), np.array([[3, 0], [1, 6], [3, 2]]))


def test_an_endless_loop_is_refused_at_once():
    @npu.jit
    def count(x, times: npu.Index):
        for _ in npu.loop(times):
            x = x + 1
        return x

    for run in (count, count.reference):
        with pytest.raises(npu.NpuError, match=r"2,?000,?000,?000 iterations, and the limit is"):
            run(np.zeros(4, np.int32), 2 * 10**9)
        assert run(np.zeros(4, np.int32), 3).tolist() == [3] * 4
