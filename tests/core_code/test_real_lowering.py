"""What mlir-aie makes of every tile function. It accepts much that Peano cannot select, and it
folds some patterns wrongly, so these tests read the LLVM IR."""

import re
import shutil
from collections import Counter
from contextlib import nullcontext

import pytest
from core_code.one_core import Bench, call_each, configuration, function_names

from npuc.dialect.aie import ops
from npuc.dialect.context import new_context
from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import PassManager, arith, ir
from npuc.dialect.target import NPU1, TARGETS, Target
from npuc.passes.core import elementwise
from npuc.passes.core.lanes import Floats
from npuc.passes.core.library import emit_functions, tile_functions
from npuc.runtime.devices.twin import TwinDevice
from npuc.runtime.installed.tools import find_aiecc
from npuc.runtime.toolchain.acceptance import core_problems, find_opt, optimised, real_outputs
from npuc.runtime.toolchain.forms import refused_forms
from npuc.runtime.toolchain.sizes import function_bodies

pytestmark = pytest.mark.skipif(
    not (shutil.which("aiecc") and find_opt()), reason="aiecc or LLVM's opt is not on PATH"
)

# What each op that rounds, selects or multiplies must become, once for each time that it stands.
_LOWERS_TO = {
    "arith.addf": r"add\.accfloat|accfloat\.add",
    "arith.subf": r"sub\.accfloat|accfloat\.sub",
    "arith.truncf": r"v\d+accfloat\.to\.v\d+bf16",
    "arith.extf": r"v16bf16\.to\.v16accfloat",
    "arith.extsi": r"acc32\.v\d+\.I256\.ups",
    "arith.select": r"vsel32",
}


@pytest.fixture
def llvm_ir(target: str) -> str:
    return real_outputs(configuration(target).text, find_aiecc())[0]


@pytest.fixture
def optimised_ir(llvm_ir: str) -> str:
    return optimised(llvm_ir, find_opt())


def problems(llvm_ir: str, target: str) -> list[str]:
    """The design has one core, so it is right that the others are missing."""
    assert function_bodies(llvm_ir).keys() >= {"core_0_2", *tile_functions(TARGETS[target])}
    found = core_problems(llvm_ir, TARGETS[target])
    return [problem for problem in found if not problem.endswith("is missing")]


def test_every_form_has_a_rule(optimised_ir: str, target: str) -> None:
    assert problems(optimised_ir, target) == []


@pytest.mark.parametrize("name", ["unary.reciprocal_f32", "unary.rsqrt_f32"])
def test_a_subroutine_that_always_gets_one_constant_keeps_its_forms(name) -> None:
    llvm_ir = real_outputs(configuration("npu1", (name,)).text, find_aiecc())[0]
    assert list(refused_forms(optimised(llvm_ir, find_opt()), NPU1)) == []


def test_the_optimiser_sees_that_counts_are_positive(optimised_ir: str) -> None:
    """A loop is then entered without a test, which Peano's hardware loops need."""
    body = function_bodies(optimised_ir)["binary.add_i32"]
    assert body.count("@llvm.assume") == body.count("br i1") == 2


def test_the_allow_list_refuses_logic_on_an_accumulators_lanes(monkeypatch) -> None:
    monkeypatch.setattr(Floats, "term", property(lambda value: value))
    text = configuration.__wrapped__("npu1", ("load.f16",)).text
    found = core_problems(optimised(real_outputs(text, find_aiecc())[0], find_opt()), NPU1)
    assert any(re.match(r"load\.f16 has `(and|or) 8xi64`", problem) for problem in found)


@pytest.mark.parametrize("is_folded", [False, True])
def test_the_second_run_finds_a_rounding_that_is_folded_away(monkeypatch, is_folded) -> None:
    def round_trip(x):
        narrow = x.floats.narrow()
        return Floats(x.code, arith.extf(x.floats.f32.type, narrow))

    if is_folded:
        monkeypatch.setitem(elementwise.UNARY, "round_bf16", round_trip)
    device = TwinDevice(find_aiecc(), find_opt())
    bench = Bench(configuration.__wrapped__("npu2", ("unary.round_bf16",)), device)
    with pytest.raises(NpuError, match="from mlir-aie's code") if is_folded else nullcontext():
        call_each(bench)
    assert device.compared == (0 if is_folded else 3)


def test_rounding_is_set_to_nearest_even(llvm_ir: str) -> None:
    bodies = function_bodies(llvm_ir)
    writers = [name for name, body in bodies.items() if "set.ctrl.reg" in body]
    assert writers == ["core_0_2"]
    assert re.search(r"set\.ctrl\.reg\(i32 \d+, i32 12\)", bodies["core_0_2"])


def test_no_operation_is_folded_away(llvm_ir: str, target: str) -> None:
    bodies = function_bodies(llvm_ir)
    for name, counts in _operation_counts(TARGETS[target]).items():
        callees = re.findall(r"call [^@]*@([\w.]+)", bodies[name])
        for op, pattern in _LOWERS_TO.items():
            assert sum(bool(re.search(pattern, c)) for c in callees) == counts[op], (name, op)
        for callee in (key for key in counts if key.startswith(("llvm.", "shared."))):
            assert callees.count(callee) == counts[callee], (name, callee)


def _is_sum(op: ir.Operation) -> bool:
    return op.name in ("arith.addf", "arith.subf")


def _is_bf16_sum(op: ir.Operation) -> bool:
    return _is_sum(op) and str(op.results[0].type.element_type) == "bf16"


def _instructions(op: ir.Operation, target: Target) -> int:
    """npu1 adds 16 lanes at a time, and so does npu2 in bf16."""
    if op.name == "arith.select" and not isinstance(op.results[0].type, ir.VectorType):
        return 0
    is_split = _is_bf16_sum(op) or (_is_sum(op) and target.name == "npu1")
    return op.results[0].type.shape[0] // 16 if is_split else 1


def _conversions(function: ir.Operation, target: Target) -> Counter[str]:
    """A sum in bf16 widens each operand and rounds its result. npu2 widens a splat only once."""
    sums = [op for op in ops.walk(function) if _is_bf16_sum(op)]
    counts = Counter({"arith.truncf": sum(_instructions(op, target) for op in sums)})
    for value in {operand for op in sums for operand in op.operands}:
        is_splat = value.owner.name == "arith.constant" and target.name == "npu2"
        counts["arith.extf"] += 1 if is_splat else value.type.shape[0] // 16
    return counts


def _operation_counts(target: Target) -> dict[str, Counter[str]]:
    """For each generated function, how often each op and each callee stands in it."""
    with new_context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            emit_functions(function_names(target), target)
        PassManager.parse("builtin.module(cse)").run(module.operation)
        return {
            ops.symbol(function): Counter(
                ops.symbol(op, "callee") if op.name == "func.call" else op.name
                for op in ops.walk(function)
                for _ in range(_instructions(op, target))
            )
            + _conversions(function, target)
            for function in ops.children(module.operation)
            if len(function.regions[0].blocks)
        }
