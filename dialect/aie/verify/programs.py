"""Rules for the programs of cores: operations, calls, accesses and sizes."""

import math
from collections.abc import Iterator

from npuc.dialect.aie import ops, size
from npuc.dialect.aie.verify.design import Design, element_bits, size_in_bytes
from npuc.dialect.aie.verify.intrinsics import INTRINSICS
from npuc.dialect.aie.verify.layout import free_bytes
from npuc.dialect.aie.verify.locks import core_reaches
from npuc.dialect.aie.verify.operations import refusal
from npuc.dialect.generic.errors import DesignError
from npuc.dialect.mlir import ir
from npuc.dialect.target import NARROW_ALIGNMENT, PROGRAM_BYTES, VECTOR_BYTES, Target


def check_programs(design: Design) -> Iterator[str]:
    functions = {ops.symbol(op): op for op in design.named("func.func")}
    bodies = [(f"@{name}", ops.walk(op)[1:]) for name, op in functions.items()]
    bodies += [(str(core.tile), core.body) for core in design.cores]
    for place, body in bodies:
        for op in body:
            if op.name == ops.CALL:
                problem = _check_call(op, functions, design.target)
            elif op.name in ("vector.load", "vector.store"):
                problem = _check_access(op, design.target)
            else:
                problem = refusal(op, design.target)
            if problem:
                yield f"in {place}, {ops.DEFERRED.get(op.name, (op.name,))[0]} {problem}"
    for core in design.cores:
        used = {value for op in core.body if op.name != "arith.constant" for value in op.operands}
        for buffer in (design.buffers[value] for value in used & design.buffers.keys()):
            if not core_reaches(core.tile, buffer.tile):
                yield f"{core.tile} cannot reach {buffer}"


def _check_call(op: ir.Operation, functions: dict[str, ir.Operation], target: Target) -> str | None:
    name = ops.symbol(op, "callee")
    if name not in functions:
        return f"names @{name}, which the device does not hold"
    declared = functions[name].attributes["function_type"].value
    given = ir.FunctionType.get([v.type for v in op.operands], [v.type for v in op.results])
    if given != declared:
        return f"calls @{name} as {given}, but it is {declared}"
    if not len(functions[name].regions[0].blocks) and name not in INTRINSICS[target.architecture]:
        return f"names @{name}, which has no body and is no known intrinsic of {target.name}"
    return None


def _check_access(op: ir.Operation, target: Target) -> str | None:
    """Hardware drops the low bits of a vector's address. The simulator checks the dynamic ones."""
    value, memory, *indices = list(op.results) + list(op.operands)
    width = size_in_bytes(value.type)
    needed = target.vector_alignment if width >= VECTOR_BYTES else min(width, NARROW_ALIGNMENT)
    if len(indices) != 1:
        return None
    step = element_bits(memory.type) // 8
    known, start = _offset(indices[0])
    view = ops.producer(memory)
    base_known, base = _offset(view.operands[1]) if view and view.name == "memref.view" else (0, 0)
    if (start * step + base) % math.gcd(needed, known * step, base_known):
        return f"of {width} bytes is not aligned to {needed}"
    index = ops.constant_value(indices[0])
    if index is None or not memory.type.has_static_shape:
        return None
    if index < 0 or index * step + width > size_in_bytes(memory.type):
        return f"at element {index} lies outside {memory.type}"
    return None


def _offset(value: ir.Value) -> tuple[int, int]:
    """(m, r) such that the value is r plus a multiple of m. An m of 0 makes it a constant."""
    if (number := ops.constant_value(value)) is not None:
        return 0, number
    op = ops.producer(value)
    if op is None:
        loop = value.owner.owner.operation
        if loop.name == "scf.for" and value.arg_number == 0:
            (modulus, start), step = _offset(loop.operands[0]), _offset(loop.operands[2])
            return math.gcd(modulus, *step), start
    elif op.name in ("arith.index_cast", "arith.index_castui"):
        return _offset(op.operands[0])
    elif op.name in ("arith.addi", "arith.muli"):
        (m, r), (n, s) = _offset(op.operands[0]), _offset(op.operands[1])
        if op.name == "arith.addi":
            return math.gcd(m, n), r + s
        return math.gcd(m * n, m * s, n * r), r * s
    return 1, 0


def check_sizes(design: Design) -> Iterator[str]:
    try:
        needs = size.core_estimates(design.device, design.target)
    except DesignError as error:
        yield f"a core's size cannot be estimated: {error.message}"
        return
    for core in design.cores:
        need = needs[core.op]
        limits = (
            ("program memory", need.program_bytes, PROGRAM_BYTES),
            ("stack", need.stack_bytes, core.stack_bytes),
            (
                "free memory for constants",
                need.data_bytes,
                free_bytes(design, core.tile, core.stack_bytes),
            ),
        )
        problems = [
            f"{core.tile} needs an estimated {needed} bytes of {what}, and has {room}"
            for what, needed, room in limits
            if needed > room
        ]
        if problems:  # Cores mostly run the same code, so one of them tells it all.
            yield from problems
            return
