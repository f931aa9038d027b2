"""Which operations a core may hold.

mlir-aie passes on what it has no pattern for, and gets some patterns wrong. So this lists what is
known to become AIE intrinsics, or plain LLVM IR that Peano has a rule for, and refuses the rest.

What mlir-aie does with some of those:

- An `llvm` op in a core drops the whole core.
- f16 arithmetic and conversions are read as bf16.
- `extf(truncf(x))`, and chained bf16 sums, lose the rounding.
- Unsigned vector comparisons and `maxui` compare as signed, and a scalar `shrsi` rounds to nearest.
- `trunci` saturates on npu1, and `vector.transpose` on npu2 becomes npu1's intrinsic.
- `vector.transfer_read` loses its mask and its padding.
- Vector shifts, `xori` on npu1, a product whose only user is a sum, and f32 `exp`, `tanh` and
  `sqrt` stay plain LLVM IR that Peano has no rule for.
- f32 `fma`, maximum, comparison and select fail, as do f32 `mulf` and integer `muli` on npu2.
"""

from collections.abc import Callable

from npuc.dialect.aie import ops
from npuc.dialect.mlir import ir
from npuc.dialect.target import AIE2, AIE2P, Target

_ANY, _AIE2, _AIE2P = (AIE2, AIE2P), (AIE2,), (AIE2P,)
_BF16, _F32, _INTEGERS = "16xbf16 32xbf16", "16xf32 32xf32", "16xi32 32xi16 64xi8"

# Operations on vectors: their names, their operand (and result, for a cast) types, and where.
_KNOWN = (
    ("arith.addf arith.subf", f"{_BF16} {_F32}", _ANY),
    ("arith.mulf vector.fma", f"{_BF16} 16xf32", _ANY),
    ("arith.maximumf arith.minimumf arith.cmpf arith.select", _BF16, _ANY),
    ("arith.negf", "16xbf16 16xf32", _ANY),
    ("arith.extf", "16xbf16>16xf32 32xbf16>32xf32", _ANY),
    ("arith.truncf", "16xf32>16xbf16 32xf32>32xbf16", _ANY),
    ("arith.divf", "16xf32", _ANY),
    ("math.exp math.tanh", _BF16, _AIE2P),
    ("math.rsqrt", "16xf32", _AIE2P),
    ("arith.addi arith.subi arith.andi arith.ori arith.maxsi arith.minsi", _INTEGERS, _ANY),
    ("arith.xori", _INTEGERS, _AIE2P),
    ("arith.cmpi arith.select", "16xi32 32xi16", _ANY),
    ("arith.muli", "16xi32 32xi16 32xi8", _AIE2),
    ("arith.extsi", "32xi8>32xi16 32xi8>32xi32 32xi16>32xi32 16xi16>16xi32", _ANY),
    ("arith.trunci", "16xi32>16xi16 32xi32>32xi16 32xi32>32xi8 32xi16>32xi8", _AIE2P),
    ("arith.extui", "64xi4>64xi8", _AIE2P),
    ("arith.sitofp", "16xi32>16xf32 16xi8>16xbf16 32xi8>32xbf16", _ANY),
    ("arith.uitofp", "16xi32>16xf32", _ANY),
    ("arith.fptosi", "16xf32>16xi32", _ANY),
    ("arith.sitofp", "16xi16>16xbf16 32xi16>32xbf16", _AIE2P),
    ("vector.reduction.add", "16xf32 16xbf16 32xbf16", _ANY),
    ("vector.reduction.maximumf", _BF16, _ANY),
    ("vector.reduction.maxsi", _INTEGERS, _ANY),
    ("vector.contract", "4x8x4xbf16", _ANY),
    ("vector.contract", "4x8x8xi8 4x2x8xi16", _AIE2),
    ("vector.contract", "8x8x4xbf16 8x8x8xbf16 4x8x8xbf16 8x8x8xi8 8x2x8xi16", _AIE2P),
    ("vector.transpose", "8x4xbf16 4x8xbf16", _AIE2),
)
LOWERED = frozenset(
    (name, signature, architecture)
    for names, signatures, architectures in _KNOWN
    for name in names.split()
    for signature in signatures.split()
    for architecture in architectures
)

# These compute nothing, so they serve for any type.
_MOVES = {
    "aie.end",
    "aie.use_lock",
    "arith.constant",
    "ub.poison",
    *ops.DEFERRED,
    *("vector.load", "vector.store", "vector.bitcast", "vector.shape_cast", "vector.broadcast"),
    *("vector.extract", "vector.insert", "vector.shuffle", "vector.extract_strided_slice"),
}
_STRUCTURE = ("func", "scf", "cf", "memref")
_FIRST_UNSIGNED_PREDICATE = 6


def refusal(op: ir.Operation, target: Target) -> str | None:
    """Why the op must not stand in a core, or None if it may."""
    name = op.name
    if name in _PATTERNS and (reason := _PATTERNS[name](op, target)):
        return reason
    dialect = name.partition(".")[0]
    if name in _MOVES or dialect in _STRUCTURE:
        return None
    if dialect == "llvm":
        return "makes mlir-aie drop the whole core"
    types = [value.type for value in (*op.operands, *op.results)]
    vectors = [kind for kind in types if isinstance(kind, ir.VectorType)]
    if any(isinstance(kind, ir.F16Type) for kind in types + [v.element_type for v in vectors]):
        return "works on f16, which mlir-aie reads as bf16"
    if dialect == "arith" and not vectors:
        return None
    if name == "arith.extui" and set(_users(op)) == {"vector.contract"}:
        return None
    if name == "vector.reduction":
        name += "." + str(op.attributes["kind"]).partition("<")[2].rstrip(">")
    signature = _signature(op) if vectors else "scalars"
    if (name, signature, target.architecture) not in LOWERED:
        return f"on {signature.replace('>', ' to ')} is not known to lower for {target.name}"
    return None


def _signature(op: ir.Operation) -> str:
    def brief(value: ir.Value) -> str:
        return str(value.type).removeprefix("vector<").removesuffix(">")

    if op.name == "vector.contract":
        left, result = op.operands[0].type, op.result.type
        return "x".join(map(str, (*left.shape, *result.shape[-1:], left.element_type)))
    if op.name.startswith(("arith.ext", "arith.trunc")) or op.name.endswith(("tofp", "tosi")):
        return f"{brief(op.operands[0])}>{brief(op.result)}"
    return brief(op.result if op.name == "arith.select" or not op.operands else op.operands[0])


def _source(value: ir.Value) -> ir.Operation | None:
    """What computes the value, past the casts that only change its shape."""
    op = ops.producer(value)
    return _source(op.operands[0]) if op is not None and op.name == "vector.shape_cast" else op


def _comes_from(value: ir.Value, *names: str) -> bool:
    source = _source(value)
    return source is not None and source.name in names


def _users(op: ir.Operation) -> list[str]:
    return [use.owner.operation.name for use in op.result.uses]


def _holds(value: ir.Value, element: type) -> bool:
    return isinstance(value.type, ir.VectorType) and isinstance(value.type.element_type, element)


def _widened(value: ir.Value) -> bool:
    """Whether it is a bf16 vector made f32. A constant one folds, and so is not."""
    source = _source(value)
    if source is None or source.name != "arith.extf":
        return False
    return not _comes_from(source.operands[0], "arith.constant")


def _product(op: ir.Operation, target: Target) -> str | None:
    if not _holds(op.result, ir.F32Type):
        return _chained(op, target)
    if op.name == "arith.mulf" and _users(op) == ["arith.addf"]:
        return "whose only user is an add is left unlowered; use vector.fma"
    emulated = op.name == "arith.mulf" and target.architecture == AIE2
    if not emulated and not (_widened(op.operands[0]) and _widened(op.operands[1])):
        return "on f32 lowers only when both factors are widened bf16 and no constants"
    return None


def _chained(op: ir.Operation, _: Target) -> str | None:
    rounds = ("arith.truncf", "arith.addf", "arith.subf")
    adds = op.name in ("arith.addf", "arith.subf", "arith.extf")
    if not adds or not any(_holds(v, ir.BF16Type) and _comes_from(v, *rounds) for v in op.operands):
        return None
    if op.name == "arith.extf" and set(_users(op)) == {"vector.fma"}:
        return None
    return "of a value just rounded to bf16 loses that rounding in mlir-aie"


def _shift(op: ir.Operation, _: Target) -> str | None:
    if isinstance(op.result.type, ir.IntegerType):
        return "on a scalar rounds to nearest in mlir-aie"
    return None


def _compare(op: ir.Operation, _: Target) -> str | None:
    unsigned = op.attributes["predicate"].value >= _FIRST_UNSIGNED_PREDICATE
    if unsigned and isinstance(op.result.type, ir.VectorType):
        return "of unsigned vectors is lowered as signed"
    return None


def _integer_product(op: ir.Operation, _: Target) -> str | None:
    if isinstance(op.result.type, ir.VectorType) and _users(op) == ["arith.addi"]:
        return "whose only user is an add is left unlowered"
    return None


def _unpack(op: ir.Operation, _: Target) -> str | None:
    if isinstance(op.result.type, ir.VectorType) and "arith.extsi" in _users(op):
        return "followed by arith.extsi is left unlowered"
    return None


def _slice(op: ir.Operation, _: Target) -> str | None:
    if _holds(op.result, ir.BF16Type) and any(offset.value for offset in op.attributes["offsets"]):
        return "of bf16 fails in mlir-aie unless it starts at 0"
    return None


def _masks_nothing(op: ir.Operation, _: Target) -> str | None:
    return "loses its mask and its padding in mlir-aie; use vector.load or vector.store"


def _allocates(op: ir.Operation, _: Target) -> str | None:
    return "needs a heap, which a core does not have"


_PATTERNS: dict[str, Callable[[ir.Operation, Target], str | None]] = {
    "arith.mulf": _product,
    "vector.fma": _product,
    "arith.addf": _chained,
    "arith.subf": _chained,
    "arith.extf": _chained,
    "arith.shrsi": _shift,
    "arith.cmpi": _compare,
    "arith.muli": _integer_product,
    "arith.extui": _unpack,
    "vector.extract_strided_slice": _slice,
    "vector.transfer_read": _masks_nothing,
    "vector.transfer_write": _masks_nothing,
    "memref.alloc": _allocates,
}
