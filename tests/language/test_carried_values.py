"""What `npu.loop` carries, and Python's containers and built-ins, mean what they do in Python."""

import functools
from collections import Counter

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
    "an update that is skipped": """
y, out = x * 2, x * 0
for i in loop(2):
    if x.ndim > 1:
        y += 1
    out = out + y
return out + y""",
    "two names updated": "z = y = x + 1\nfor i in loop(2):\n    y += 1\n    z += 10\nreturn y + z",
    "an item and its name": "y = x + 1\ns = [y]\nfor i in loop(3):\n    s[0] += y\nreturn s[0]",
    "an item updated": "y = x + 1\ns = [y]\nfor i in loop(3):\n    s[0] += 1\nreturn y",
    "an item in two loops": """
y = x + 1
s = [y, 0]
for i in loop(2):
    for j in loop(3):
        s[0] += 1
        s[1] += j
return y + s[0] + s[1]""",
    "a dict with two names": """
d = e = {"a": 1}
t = 0
for i in loop(3):
    e |= {"a": e["a"] + i}
    t += d["a"]
return x * t + d["a"]""",
    "a list in a dict": """
s = [0]
d, t = {"s": s}, 0
for i in loop(3):
    s[0] += 1
    t += d["s"][0]
return x + t + d["s"][0]""",
    "a list as a parameter and in a closure": """
s = [0]
def f(q):
    t = 0
    for i in loop(3):
        q[0] += 1
        t += s[0]
    return t
return x + f(s) + s[0]""",
    "a list changed by two names": """
s = t = [0, x * 1]
for i in loop(3):
    for j in loop(2):
        s[0] += t[0] + 1
    t[1] += s[0]
return s[1] + t[0]""",
    "an inner dict that stays": """
s = {"n": 0, "inner": {"k": 1}}
inner = s["inner"]
for i in loop(3):
    s["n"] += inner["k"]
inner["k"] = 5
return x * s["inner"]["k"] + s["n"]""",
    "an inner list that is replaced": """
first = [1]
s = [first]
for i in loop(3):
    s[0] = [s[0][0] + first[0]]
return x * s[0][0] + first[0]""",
    "a Counter": 'c = Counter(a=2)\nc += Counter(a=1)\nreturn x + c["a"]',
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
    names = {"functools": functools, "Counter": Counter}
    kernel = npu.jit(run_cell(source, {"loop": npu.loop, **names})["k"])
    plain = source.replace("x.dtype == np.floating", "False")
    expected = run_cell(plain, {"loop": range, **names})["k"](ramp(4))
    for run in (kernel.reference, kernel):
        assert np.asarray(run(ramp(4))).tolist() == np.asarray(expected).tolist()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for i in npu.loop(3):\n    x[i] = {0: 2.0}.get(i, 1.0)", "integer i cannot be a dict's"),
        ("s = {'a': x}\nfor i in npu.loop(3):\n    s = {'b': x}\nreturn s", "keeps its keys"),
        ("for i in npu.loop(3):\n    x[i] = dict([(i, 2)])[0]", "integer i cannot be a dict's"),
        ("for i in npu.loop(3):\n    x[i] = (i, 0) in {(1, 0): 2}", "cannot look for"),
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


def test_a_sum_that_grows_by_broadcasting_leaves_its_first_value_alone():
    body = "a = z = npu.full([1], 2.0)\nfor i in npu.loop(3):\n    a += x + z\nreturn a"
    assert python_kernel("x", body)(ramp(4)).tolist() == (2 + 3 * (ramp(4) + 2)).tolist()


@pytest.mark.parametrize(
    "body",
    [
        "a = x * 1\nb = a{}\nfor i in npu.loop(3):\n    a += 1\n    b = b * 2",
        "a, b = x * 1, x * 2\nfor i in npu.loop(3):\n    a += 1\n    x += b\n    b = a{}",
    ],
)
def test_a_second_name_that_is_carried_apart_is_warned_of(body, recwarn):
    python_kernel("x", body.format(".copy()") + "\nreturn a + b").ir(ramp(4))
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="writes into a and rebinds b, which shares its memory"):
        python_kernel("x", body.format("") + "\nreturn a + b").ir(ramp(4))


@pytest.mark.parametrize("update", ["n[:] += 0.5", "n[1:3] /= 2", "n[n[:2]] *= 0.5"])
def test_an_update_that_drops_fractions_is_warned_of(update, recwarn):
    python_kernel("n", "n[:] += 1\nn[0] += 0.5\nn[1:3] //= 2").ir(np.arange(4, dtype=np.int32))
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="f32 result is cut to the i32"):
        python_kernel("n", update).ir(np.arange(4, dtype=np.int32))
