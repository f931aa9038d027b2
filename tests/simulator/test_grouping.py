"""Ops that are translated together give the results and the faults that they would alone."""

import numpy as np
import pytest
from aligned_adder import matrix_product
from ml_dtypes import bfloat16

from npuc import Simulation
from npuc.dialect.dtypes import Array
from simulator.handmade import CORE, MAPS, MM2S, S2MM, SHIM, Design, one_core
from simulator.running import fault_of

BYTES = "memref<2048xi8>"
LEFTS, RIGHTS, SUMS = 0, 512, 1024  # Where each kind of operand starts.


class Products:
    """Writes a function of products, and works out in NumPy what it must give."""

    def __init__(self, rows: int) -> None:
        self.rows, self.lines, self.stored = rows, ["%c0 = arith.constant 0 : index"], []
        self.sum_type = f"vector<{rows}x4xf32>"
        random = np.random.default_rng(rows)
        scales = 2.0 ** random.integers(-12, 12, 512)  # So that the order of a sum shows.
        factors = (random.standard_normal(512) * scales).astype(bfloat16)
        totals = random.standard_normal(256, np.float32)
        self.memory = np.concatenate([factors.view(np.uint8), totals.view(np.uint8)])
        self.given = self.memory.copy()
        self.values: dict[str, Array] = {}

    def define(self, value: Array, text: str) -> str:
        name = f"%v{len(self.values)}"
        self.values[name] = value
        self.lines.append(f"{name} = {text}")
        return name

    def view(self, buffer: str, offset: int, flat: str) -> str:
        name = f"%view{len(self.lines)}"
        self.lines.append(f"{name}_at = arith.constant {offset} : index")
        self.lines.append(f"{name} = memref.view {buffer}[{name}_at][] : {BYTES} to memref<{flat}>")
        return f"{name}[%c0] : memref<{flat}>, vector<{flat}>"

    def load(self, offset: int, rows: int, columns: int, element: str) -> str:
        dtype, flat = bfloat16 if element == "bf16" else np.float32, f"{rows * columns}x{element}"
        value = self.memory[offset:].view(dtype)[: rows * columns].astype(np.float32)
        loaded = self.define(value, f"vector.load {self.view('%in', offset, flat)}")
        cast = f"vector.shape_cast {loaded} : vector<{flat}> to vector<{rows}x{columns}x{element}>"
        return self.define(value.reshape(rows, columns), cast)

    def left(self, number: int) -> str:
        return self.load(LEFTS + 128 * number, self.rows, 8, "bf16")

    def right(self, number: int) -> str:
        return self.load(RIGHTS + 64 * number, 8, 4, "bf16")

    def total(self, number: int) -> str:
        return self.load(SUMS + 128 * number, self.rows, 4, "f32")

    def added(self, left: str, right: str, total: Array) -> Array:
        return matrix_product(total, self.values[left], self.values[right], "npu2")

    def contract(self, left: str, right: str, total: str) -> str:
        types = f"vector<{self.rows}x8xbf16>, vector<8x4xbf16> into {self.sum_type}"
        return f"vector.contract {{{MAPS}}} {left}, {right}, {total} : {types}"

    def add(self, left: str, right: str, total: str) -> str:
        value = self.added(left, right, self.values[total])
        return self.define(value, self.contract(left, right, total))

    def clear_factors(self) -> None:
        self.lines.append("%zeros = arith.constant dense<0> : vector<1024xi8>")
        self.lines.append(f"vector.store %zeros, {self.view('%in', 0, '1024xi8')}")
        self.memory[:SUMS] = 0

    def check(self, *results: str) -> None:
        flat = f"{4 * self.rows}xf32"
        for number, result in enumerate(results):
            cast = f"vector.shape_cast {result} : {self.sum_type} to vector<{flat}>"
            value = self.define(self.values[result], cast)
            self.lines.append(
                f"vector.store {value}, {self.view('%out', 16 * self.rows * number, flat)}"
            )
        body = "\n".join(self.lines)
        source = f"func.func @work(%in: {BYTES}, %out: {BYTES}) {{\n{body}\nreturn\n}}"
        design = one_core(source, types=(BYTES, BYTES), hosts=(BYTES, BYTES))
        design.exchange(2048, 2048)
        output = np.zeros(2048, np.uint8)
        with pytest.warns(RuntimeWarning, match="unwritten"):
            Simulation(str(design), strict=False)(self.given, output)
        expected = np.stack([self.values[result] for result in results]).tobytes()
        assert output[: len(expected)].tobytes() == expected


@pytest.fixture(params=[4, 8])
def p(request: pytest.FixtureRequest) -> Products:
    return Products(request.param)


@pytest.mark.parametrize(("lefts", "rights"), [(1, 1), (2, 2), (3, 2), (2, 3), (1, 5)])
def test_a_grid_of_products_adds_in_the_order_of_k(p: Products, lefts: int, rights: int) -> None:
    sums = [p.total(n) for n in range(lefts * rights)]
    for step in range(2):
        a, b = [p.left(n + step) for n in range(lefts)], [p.right(n + step) for n in range(rights)]
        sums = [p.add(a[n // rights], b[n % rights], total) for n, total in enumerate(sums)]
    p.check(*sums)


def test_a_sum_with_two_users_is_kept(p: Products) -> None:
    start, a, b = p.total(0), p.left(0), p.right(0)
    first = p.add(a, b, start)
    p.check(start, first, p.add(a, p.right(1), first), p.add(p.left(1), b, p.add(a, b, first)))


def test_operands_are_those_of_their_load(p: Products) -> None:
    a, b = p.left(0), p.right(0)
    before = p.add(a, b, p.total(0))
    p.clear_factors()
    p.check(before, p.add(a, b, p.total(1)), p.add(p.left(0), b, p.total(2)))


@pytest.mark.parametrize("yielded", ["%x2, %y2", "%y2, %x2", "%x2, %x", "%y2, %y2"])
def test_sums_that_a_loop_carries(p: Products, yielded: str) -> None:
    a, b, c, x, y = p.left(0), p.right(0), p.right(1), p.total(0), p.total(1)
    p.lines.append(f"""%c1 = arith.constant 1 : index
        %c3 = arith.constant 3 : index
        %r:2 = scf.for %i = %c0 to %c3 step %c1 iter_args(%x = {x}, %y = {y})
            -> ({p.sum_type}, {p.sum_type}) {{
          %x2 = {p.contract(a, b, "%x")}
          %y2 = {p.contract(a, c, "%y")}
          scf.yield {yielded} : {p.sum_type}, {p.sum_type}
        }}""")
    sums = [p.values[x], p.values[y]]
    for _ in range(3):
        inside = {"%x": sums[0], "%x2": p.added(a, b, sums[0]), "%y2": p.added(a, c, sums[1])}
        sums = [inside[name] for name in yielded.split(", ")]
    p.values["%r#0"], p.values["%r#1"] = sums
    p.check("%r#0", "%r#1", x)


def run_of(access: str, buffer: str, byte: int, count: int) -> Design:
    """Accesses `count` adjacent halves of words, from that byte of the buffer on."""
    lines = "".join(
        f"%i{n} = arith.constant {n} : index\n"
        + (f"%x{n} = memref.load" if access == "load" else "memref.store %zero,")
        + f" %view[%i{n}] : memref<{count}xi16>\n"
        for n in range(count)
    )
    raw = "memref<256xi8>"
    source = f"""func.func @work(%in: {raw}, %out: {raw}, %spare: {raw}) {{
      %zero = arith.constant 0 : i16
      %at = arith.constant {byte} : index
      %view = memref.view %{buffer}[%at][] : {raw} to memref<{count}xi16>
      {lines} return
    }}"""
    return one_core(source, types=(raw, raw), spare=raw)


@pytest.mark.parametrize("access", ["load", "store"])
def test_a_run_that_leaves_its_buffer_names_the_first_access_outside(access: str) -> None:
    design = run_of(access, "in", 250, 6)
    design.exchange(64, 64)
    lines = [n for n, line in enumerate(str(design).splitlines(), 1) if f"memref.{access}" in line]
    fault_of(design, "out of bounds", f"memref.{access} of aie.mlir line {lines[3]} ", "0x500")


def test_a_misaligned_run_names_its_first_access() -> None:
    design = run_of("load", "in", 3, 4)
    design.exchange(64, 64)
    fault_of(design, "misaligned access", "byte 3 of buffer src")


@pytest.mark.parametrize(("byte", "count"), [(30, 2), (2, 31), (252, 2)])
def test_a_run_of_stores_marks_just_its_words(byte: int, count: int) -> None:
    design = run_of("store", "out", byte, count)
    design.exchange(64, 64)
    words = (byte + 2 * count - 1) // 4 - byte // 4 + 1
    fault_of(design, "unwritten memory in a result", f"{256 - 4 * words} bytes of argument 1")


@pytest.mark.parametrize(("byte", "kind"), [(120, "unwritten memory in a result"), (122, "race")])
def test_a_run_races_even_by_its_last_word(byte: int, kind: str) -> None:
    design = run_of("load", "spare", byte, 4)
    design.ring(CORE, S2MM, design.move("spare", 128, offset=128), channel=1)
    design.flow(SHIM, CORE, out=1, into=1)
    design.start(MM2S, design.move("arg0", 32), channel=1)
    design.exchange(64, 64)
    fault_of(design, kind)
