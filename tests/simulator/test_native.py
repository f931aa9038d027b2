"""The subset of Python that the engine is written in, and the cache of machine code."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuc.simulator.native import jit
from npuc.simulator.native.records import U8, Record
from npuc.simulator.native.translate import translate


class Tally(Record):
    total: int
    digits: U8


def _weight(digit: int) -> int:
    return -digit if digit % 3 == 0 or (digit > 200 and not digit & 1) else max(digit, 5) << 2


def add_up(tally: Tally, count: int) -> int:
    for i in range(1, count, 2):
        if tally.digits[i] == 7:
            continue
        if tally.digits.at(i)[-1] == 255:
            break
        tally.total += _weight(tally.digits[i])
        tally.digits[i] = i
    while tally.total > 100:
        tally.total //= 3
    return ~tally.total


def doubled(number: int) -> int:
    return 2 * number


def too_clever(number: int) -> int:
    return len([number])


@given(st.binary(min_size=1, max_size=40))
def test_native_code_agrees_with_python(data: bytes) -> None:
    address = jit.link("add_up", lambda: translate([add_up]), ["add_up"], {}, None)["add_up"]
    outcomes = []
    for run in (lambda at, count: add_up(Tally(at), count), jit.callable_at(address, 2)):
        digits = np.frombuffer(data, np.uint8).copy()
        fields = np.array([0, digits.ctypes.data])
        outcomes.append((run(fields.ctypes.data, len(data)), digits.tolist()))
    assert outcomes[0] == outcomes[1]


def test_what_lies_outside_the_subset_is_refused() -> None:
    with pytest.raises(SyntaxError, match=r"cannot hold `\[number\]`"):
        translate([too_clever])


class Store(dict[str, bytes]):
    def put(self, key: str, data: bytes) -> None:
        self[key] = data


def test_cached_code_is_used_unless_it_is_damaged(monkeypatch: pytest.MonkeyPatch) -> None:
    store, builds = Store(), []

    def build() -> object:
        builds.append(1)
        return translate([doubled])

    def as_a_new_process() -> int:
        libraries: dict[str, object] = {}
        linker = jit.llvm.create_lljit_compiler()
        monkeypatch.setattr(jit, "_libraries", libraries)
        monkeypatch.setattr(jit, "_linker", lambda: linker)
        return jit.callable_at(jit.link("doubled", build, ["doubled"], {}, store)["doubled"], 1)(21)

    assert (as_a_new_process(), as_a_new_process(), len(builds)) == (42, 42, 1)
    ((key, data),) = store.items()
    store[key] = data[:-1] + bytes([data[-1] ^ 1])
    assert (as_a_new_process(), len(builds), store[key]) == (42, 2, data)
