"""What `npu.loop` carries, and Python's containers and built-ins, mean what they do in Python."""

import functools

import numpy as np
import pytest
from language.written_kernels import python_kernel, ramp, run_cell

import npuc as npu

PROGRAMS = {
    "a dot product": "t = x @ x\nfor i in loop(4):\n    t += x[i]\nreturn t",
    "keys in another order": """
s = {"a": x[0], "b": x[3]}
for i in loop(3):
    s = {"b": s["b"] * 2, "a": s["a"] + 1}
return s["a"] * 100 + s["b"]""",
    "bits of the counter": "n = 2**24\nfor i in loop(2):\n    n = n + (i & 1)\nreturn n",
    "a hash": "h = 0\nfor i in loop(7):\n    h = h ^ i\nreturn h",
    "a slice of a sum": """
y = x * 1
v, out = y[:2], x * 0
for i in loop(2):
    y += 1
    out[i] = v[0]
return out + y""",
    "two names": "y = x + 1\nz = y\nfor i in loop(3):\n    y += z\nreturn y",
    "a condition": "ok = True\nfor i in loop(4):\n    ok = ok and i < 3\nreturn x + ok",
    "a condition that becomes a count": "n = True\nfor i in loop(4):\n    n = n + i\nreturn n",
    "a dict updated in place": 'd = {"a": 1}\ne = d\ne |= {"a": 2}\nreturn x + d["a"]',
    "a tuple as a key": "d = {}\nd[0, 1] = x\nreturn d[0, 1]",
    "attributes": 'return x + hasattr(x, "ndim") + 2 * hasattr(x, "storage")',
    "a union": "for i in loop(2):\n    x = x + isinstance(i, int | float)\nreturn x",
    "a partial lambda": "return functools.partial(lambda a, b: a - b, 1)(x)",
    "an abstract dtype": "return x + (x.dtype == np.floating) * 0",
}


@pytest.mark.parametrize("body", PROGRAMS.values(), ids=PROGRAMS)
def test_a_kernel_gives_what_python_does(body):
    source = "def k(x):\n" + "".join(f"    {line}\n" for line in body.strip().splitlines())
    kernel = npu.jit(run_cell(source, {"loop": npu.loop, "functools": functools})["k"])
    plain = source.replace("x.dtype == np.floating", "False")
    expected = run_cell(plain, {"loop": range, "functools": functools})["k"](ramp(4))
    for run in (kernel.reference, kernel):
        assert np.asarray(run(ramp(4))).tolist() == np.asarray(expected).tolist()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for i in npu.loop(3):\n    x[i] = {0: 2.0}.get(i, 1.0)", "integer i cannot be a dict's"),
        ("s = {'a': x}\nfor i in npu.loop(3):\n    s = {'b': x}\nreturn s", "keeps its keys"),
        ("return {(1, [2]): 3}", "cannot be a dict's key"),
        ("return npu.pad(x, 1, constant_values=10**400)", "does not fit in 64 bits"),
        ("return sorted([3, 1], key=lambda v: -v)", "cannot call the kernel's lambda"),
    ],
)
def test_what_has_no_such_meaning_is_refused(body, message):
    with pytest.raises(npu.NpuError, match=message):
        python_kernel("x", body).ir(ramp(4))


def test_the_sign_of_unsigned_integers():
    kernel = python_kernel("x", "return npu.sign(x)")
    assert kernel(np.array([0, 1, 200], np.uint8)).tolist() == [0, 1, 1]
