"""Hand-written designs whose core applies one operation to the operands that it is sent."""

from typing import Any

import numpy as np
import pytest

from npuc.dialect.dtypes import Array
from npuc.runtime.execution.simulation import Simulation
from simulator.handmade import MAPS, Design, one_core

BYTES = "memref<1024xi8>"
NPU1, NPU2 = 4, 8


def contract_in_the_core() -> str:
    """What makes aiecc choose nearest-even rounding."""
    lines = [
        f'%{name} = "arith.constant"() <{{value = dense<0.0> : {type_}}}> : () -> {type_}\n'
        for name, type_ in (
            ("x", "vector<4x8xbf16>"),
            ("y", "vector<8x4xbf16>"),
            ("z", "vector<4x4xf32>"),
        )
    ]
    return (
        f'{"".join(lines)}%unused = "vector.contract"(%x, %y, %z) <{{{MAPS}}}> '
        ": (vector<4x8xbf16>, vector<8x4xbf16>, vector<4x4xf32>) -> vector<4x4xf32>\n"
    )


def design_of(
    body: str,
    inputs: list[str],
    result: str,
    declarations: str = "",
    cases: int = 1,
    **options: Any,
) -> Design:
    """`body` makes %r of %a, %b and %c. Types are flat vectors, written like 16xf32."""

    def view(name: str, memory: str, offset: int, type_: str) -> str:
        return (
            f"%{name}_at = arith.constant {offset} : index\n"
            f"%{name}_in = memref.view %{memory}[%{name}_at][] : {BYTES} to memref<{type_}>\n"
        )

    loads = "".join(
        view(name, "in", 256 * number, type_)
        + f"%{name} = vector.load %{name}_in[%c0] : memref<{type_}>, vector<{type_}>\n"
        for number, (name, type_) in enumerate(zip("abc", inputs, strict=False))
    )
    source = f"""{declarations}
    func.func @work(%in: {BYTES}, %out: {BYTES}) {{
      %c0 = arith.constant 0 : index
      {loads}{body}
      {view("r", "out", 0, result)}
      vector.store %r, %r_in[%c0] : memref<{result}>, vector<{result}>
      return
    }}"""
    host = f"memref<{1024 * cases}xi8>"
    design = one_core(source, types=(BYTES, BYTES), hosts=(host, host), **options)
    design.exchange(1024 * cases, 1024 * cases)
    return design


def compute(design: Design, operands: list[Array], dtype: Any, count: int) -> Array:
    return compute_each(design, [operand[None] for operand in operands], dtype, count)[0]


def compute_each(design: Design, operands: list[Array], dtype: Any, count: int) -> Array:
    """The first axis of the operands and of the result counts the design's cases."""
    cases = len(operands[0])
    memory, result = np.zeros((2, cases, 1024), np.uint8)
    for number, operand in enumerate(operands):
        data = np.ascontiguousarray(operand).reshape(cases, -1).view(np.uint8)
        memory[:, 256 * number :][:, : data.shape[1]] = data
    with pytest.warns(RuntimeWarning, match="unwritten"):  # The rest of the result's buffer.
        Simulation(str(design), strict=False)(memory.ravel(), result.ravel())
    return result.view(dtype)[:, :count]


def product(m: int, k: int, n: int, narrow: str, wide: str, **options: Any) -> Design:
    shapes = {"a": f"{m}x{k}x{narrow}", "b": f"{k}x{n}x{narrow}", "c": f"{m}x{n}x{wide}"}
    flat = {"a": f"{m * k}x{narrow}", "b": f"{k * n}x{narrow}", "c": f"{m * n}x{wide}"}
    body = "".join(
        f"%{x}2 = vector.shape_cast %{x} : vector<{flat[x]}> to vector<{shapes[x]}>\n"
        for x in "abc"
    )
    body += (
        f"%p = vector.contract {{{MAPS}}} %a2, %b2, %c2 : vector<{shapes['a']}>, "
        f"vector<{shapes['b']}> into vector<{shapes['c']}>\n"
        f"%r = vector.shape_cast %p : vector<{shapes['c']}> to vector<{flat['c']}>"
    )
    return design_of(body, list(flat.values()), flat["c"], **options)


def intrinsic(
    name: str, result: str, operands: list[str], numbers: list[int], **options: Any
) -> Design:
    types = [f"vector<{type_}>" for type_ in operands] + ["i32"] * len(numbers)
    names = [*(f"%{x}" for x in "abc"[: len(operands)]), *(f"%n{i}" for i in range(len(numbers)))]
    signature = f"({', '.join(types)}) -> vector<{result}>"
    body = "".join(f"%n{i} = arith.constant {number} : i32\n" for i, number in enumerate(numbers))
    body += f"%r = func.call @llvm.{name}({', '.join(names)}) : {signature}"
    return design_of(
        body, operands, result, f"func.func private @llvm.{name}{signature}", **options
    )
