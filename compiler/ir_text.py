"""Reads IR that a user wrote, refusing what would crash MLIR or send a pass round in circles."""

import re

from npuc.dialect import ops
from npuc.dialect.context import error_at, parse_module
from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import ir
from npuc.dialect.ops.base import NpuOp, ShapedOp, is_tensor
from npuc.dialect.tensors import producer
from npuc.passes.rewriting import blocks_of

MAX_NESTING = 200  # MLIR's parser and printer recurse, and have no limit but the native stack.

_TOKEN = re.compile(
    r"""
    "(?:\\.|[^"\\\n])*" | //.* | ->
    | (?P<alias>[#!][\w$.-]+) (?P<defined>\s*=)?
    | affine_map<\([\w, ]*\)\ ->\ \([\w, +*]{0,400}\)>  # A product's axes, or a tile's indexing.
    | (?P<affine>\baffine(?:_map|_set|\.\w+))
    | (?P<open>[(\[{<]) | (?P<close>[>}\])])
    """,
    re.VERBOSE,
)


def parse_ir(text: str) -> ir.Module:
    _check_nesting(text)
    module = parse_module(text)
    _check_operands(module.body, set())
    return module


def _check_nesting(text: str) -> None:
    """An alias counts as deep as what it stands for."""
    depth, aliases = 0, {"": 0}
    defining = ""
    for token in _TOKEN.finditer(text):
        if token["affine"]:  # Their expressions nest without brackets.
            raise NpuError(f"{token[0]} has no place in npuc's IR")
        if token["defined"]:
            defining = token["alias"]
            aliases.setdefault(defining, 0)
        elif token[0].startswith("affine_map") and depth == 0:
            defining = ""
        elif token["open"] or token["close"] or token["alias"]:
            depth = max(0, depth + bool(token["open"]) - bool(token["close"]))
            reached = depth + (aliases.get(token["alias"], 0) if token["alias"] else 0)
            aliases[defining] = max(aliases[defining], reached)
            defining = "" if token["close"] and depth == 0 else defining
            if reached > MAX_NESTING:
                raise NpuError(f"the IR is nested more than {MAX_NESTING} deep")


def _check_operands(block: ir.Block, defined: set[ir.Value]) -> None:
    """Rules that span ops. MLIR checks the order of definitions only inside functions."""
    defined.update(block.arguments)
    for op in block.operations:
        for value in op.operands if isinstance(op, NpuOp) else ():
            if value not in defined:
                raise error_at(op, "an operand is used before it is defined")
            needs_sizes = not isinstance(op, ops.SizedOp | ops.YieldOp | ops.LoopOp)
            has_sizes = isinstance(producer(value), ShapedOp)
            if (
                is_tensor(value)
                and not value.type.has_static_shape
                and needs_sizes
                and not has_sizes
            ):
                raise error_at(
                    op, f"an operand of type {value.type} needs its sizes from npu.sized"
                )
        for inner in blocks_of(op):
            _check_operands(inner, defined)
        defined.update(op.results)
