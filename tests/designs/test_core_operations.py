"""The operations and patterns that mlir-aie fails on, leaves unlowered or gets wrong."""

import re

import pytest

from npuc.dialect.aie import DesignError, parse_design, verify_design
from npuc.dialect.target import TARGETS

ARGUMENTS = {
    "f": "<16xf32>", "w": "<32xf32>", "b": "<16xbf16>", "c": "<32xbf16>", "h": "<16xf16>",
    "i": "<16xi32>", "s": "<32xi16>", "y": "<64xi8>", "q": "<32xi8>", "m": "<16xi1>",
    "n": "i32", "r": "f32", "memory": "memref<64xi32>", "at": "index",
}  # fmt: skip
BOTH, NPU1, NPU2, NEITHER = ("npu1", "npu2"), ("npu1",), ("npu2",), ()
WIDE = "%e = arith.extf %b : <16xbf16> to <16xf32>;"
NARROW = "%t = arith.truncf %f : <16xf32> to <16xbf16>;"
NIBBLES = "%p = vector.bitcast %q : <32xi8> to <64xi4>;"


def contract(m: int, k: int, n: int, element: str, result: str) -> str:
    types = [f"<{m}x{k}x{element}>", f"<{k}x{n}x{element}>", f"<{m}x{n}x{result}>"]
    maps = ", ".join(f"affine_map<(m, n, k) -> ({axes})>" for axes in ("m, k", "k, n", "m, n"))
    kinds = 'iterator_types = ["parallel", "parallel", "reduction"]'
    operands = "".join(f"%o{n} = ub.poison : {kind};" for n, kind in enumerate(types))
    product = f"vector.contract {{indexing_maps = [{maps}], {kinds}}} %o0, %o1, %o2"
    return f"{operands}{product} : {types[0]}, {types[1]} into {types[2]}"


def call(name: str) -> str:
    return f'"func.call"(%n) {{callee = @{name}}} : (i32) -> i32'


# Code, whose last op is the one in question, and the targets that take it.
CASES = {
    contract(4, 8, 4, "bf16", "f32"): BOTH,
    contract(8, 8, 4, "bf16", "f32"): NPU2,
    contract(8, 8, 8, "bf16", "f32"): NPU2,
    contract(8, 1, 8, "bf16", "f32"): NEITHER,
    contract(4, 8, 8, "i8", "i32"): NPU1,
    contract(8, 8, 8, "i8", "i32"): NPU2,
    contract(4, 8, 4, "f32", "f32"): NEITHER,
    contract(4, 8, 4, "f16", "f32"): NEITHER,
    "arith.addf %w, %w : <32xf32>": BOTH,
    "vector.fma %c, %c, %c : <32xbf16>": BOTH,
    "arith.negf %c : <32xbf16>": NEITHER,
    f"{WIDE}arith.mulf %e, %e : <16xf32>": BOTH,
    f"{WIDE}vector.fma %e, %e, %f : <16xf32>": BOTH,
    f"{WIDE}%k = arith.constant dense<2.0> : <16xf32>;vector.fma %e, %k, %f : <16xf32>": NEITHER,
    "%e = arith.extf %c : <32xbf16> to <32xf32>;vector.fma %e, %e, %w : <32xf32>": NEITHER,
    "arith.mulf %f, %f : <16xf32>": NPU1,
    "arith.mulf %w, %w : <32xf32>": NEITHER,
    f"{WIDE}%p = arith.mulf %e, %e : <16xf32>;arith.addf %p, %f : <16xf32>": NEITHER,
    "vector.fma %f, %f, %f : <16xf32>": NEITHER,
    "arith.maximumf %f, %f : <16xf32>": NEITHER,
    "arith.maximumf %b, %b : <16xbf16>": BOTH,
    "arith.cmpf olt, %f, %f : <16xf32>": NEITHER,
    "arith.select %m, %f, %f : <16xi1>, <16xf32>": NEITHER,
    "arith.select %m, %i, %i : <16xi1>, <16xi32>": BOTH,
    **{f"math.{fn} %b : <16xbf16>": NEITHER for fn in ("absf", "sqrt", "floor", "erf", "log")},
    **{f"math.{fn} %b : <16xbf16>": NEITHER for fn in ("exp2", "rsqrt")},
    **{f"math.{fn} %b : <16xbf16>": NPU2 for fn in ("exp", "tanh")},
    **{f"math.{fn} %f : <16xf32>": NEITHER for fn in ("exp", "tanh", "sqrt", "absf")},
    **{f"math.{fn} %r : f32": NEITHER for fn in ("exp", "tanh", "sqrt")},
    "math.rsqrt %f : <16xf32>": NPU2,
    "arith.divf %b, %b : <16xbf16>": NEITHER,
    "vector.reduction <add>, %f : <16xf32> into f32": BOTH,
    "vector.reduction <maximumf>, %f : <16xf32> into f32": NEITHER,
    "vector.reduction <maxsi>, %i : <16xi32> into i32": BOTH,
    "vector.reduction <add>, %i : <16xi32> into i32": NEITHER,
    "arith.addf %h, %h : <16xf16>": NEITHER,
    "arith.extf %h : <16xf16> to <16xf32>": NEITHER,
    "arith.truncf %f : <16xf32> to <16xf16>": NEITHER,
    f"{NARROW}arith.extf %t : <16xbf16> to <16xf32>": NEITHER,
    f"{NARROW}%e = arith.extf %t : <16xbf16> to <16xf32>;vector.fma %e, %e, %f : <16xf32>": BOTH,
    "%t = arith.addf %b, %b : <16xbf16>;arith.addf %t, %b : <16xbf16>": NEITHER,
    "arith.xori %i, %i : <16xi32>": NPU2,
    "arith.cmpi slt, %s, %s : <32xi16>": BOTH,
    "arith.cmpi slt, %y, %y : <64xi8>": NEITHER,
    "arith.cmpi ult, %i, %i : <16xi32>": NEITHER,
    "arith.cmpi ult, %n, %n : i32": BOTH,
    **{f"arith.{fn} %i, %i : <16xi32>": NEITHER for fn in ("maxui", "shli", "shrui", "shrsi")},
    "arith.shrsi %n, %n : i32": NEITHER,
    "arith.shrui %n, %n : i32": BOTH,
    "math.absi %i : <16xi32>": NEITHER,
    "arith.muli %i, %i : <16xi32>": NPU1,
    "%p = arith.muli %i, %i : <16xi32>;arith.addi %p, %i : <16xi32>": NEITHER,
    "arith.extui %q : <32xi8> to <32xi16>": NEITHER,
    "arith.extsi %q : <32xi8> to <32xi16>": BOTH,
    "arith.trunci %s : <32xi16> to <32xi8>": NPU2,
    "arith.sitofp %s : <32xi16> to <32xbf16>": NPU2,
    f"{NIBBLES}arith.extui %p : <64xi4> to <64xi8>": NPU2,
    f"{NIBBLES}arith.extsi %p : <64xi4> to <64xi8>": NEITHER,
    "%t = vector.shape_cast %c : <32xbf16> to <8x4xbf16>;"
    "vector.transpose %t, [1, 0] : <8x4xbf16> to <4x8xbf16>": NPU1,
    "vector.extract_strided_slice %c {offsets = [16], sizes = [16], strides = [1]}"
    " : <32xbf16> to <16xbf16>": NEITHER,
    "vector.transfer_read %memory[%at], %n : memref<64xi32>, <16xi32>": NEITHER,
    "memref.alloc() : memref<4xi32>": NEITHER,
    "llvm.add %n, %n : i32": NEITHER,
    call("llvm.aie2.vshuffle"): NPU1,
    call("llvm.aie2p.vshuffle"): NPU2,
    call("llvm.aie2p.made.up"): NEITHER,
    call("llvm.aie2p.set.ctrl.reg"): NEITHER,
    call("handwritten_kernel"): NEITHER,
}


def design(code: str, target: str) -> str:
    *before, last = code.split(";")
    parameters = ", ".join(f"%{name}: {kind}" for name, kind in ARGUMENTS.items())
    declared = "".join(f"func.func private {f}(i32) -> i32\n" for f in re.findall(r"@[\w.]+", code))
    body = "\n".join([*before, f"%result = {last}", "func.return"])
    functions = re.sub(r"(?<![\w])<(?=\d)", "vector<", f"func.func @f({parameters}) {{{body}}}")
    attributes = f"{{device = {TARGETS[target].device_code} : i32}}"
    contents = f'{declared}{functions}\n"aie.end"() : () -> ()'
    return f'"aie.device"() ({{{contents}}}) {attributes} : () -> ()'


@pytest.mark.parametrize("code", CASES, ids=lambda code: code[-60:])
def test_only_what_is_known_to_lower_passes(code: str, target: str) -> None:
    module = parse_design(design(code, target))
    if target in CASES[code]:
        verify_design(module.operation, TARGETS[target])
    else:
        with pytest.raises(DesignError, match=r"in @f, (arith|math|vector|memref|llvm|func)\."):
            verify_design(module.operation, TARGETS[target])
