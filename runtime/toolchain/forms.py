"""The forms that may stand in a core's LLVM IR when Peano's code generator gets it.

Each has the rule that selects it, or a test of Peano's that holds it. Paths are under
llvm/lib/Target/AIE in Xilinx/llvm-aie. mlir-aie checks none of this, and `llc` aborts on the rest.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from npuc.dialect.target import AIE2, AIE2P, Target
from npuc.runtime.toolchain.llvm_text import Instruction, Typed, functions_of

_ANY, _AIE2, _AIE2P = (AIE2, AIE2P), (AIE2,), (AIE2P,)
_SCALAR = "(i1|i8|i16|i20|i32|ptr)"
_V256, _V512 = "(32xi8|16xi16|8xi32|16xbfloat)", "(64xi8|32xi16|16xi32|32xbfloat)"
_V1024 = "(32xi32|64xbfloat)"
_ACC = "(8xi64|16xi64)"
_ACC_2P = "(8xi64|16xi64|32xi64|16xfloat|32xfloat|64xfloat|64xi32)"
_VECTOR = f"({_V256}|{_V512}|{_V1024})"
_LEGALIZER = "AIE2LegalizerInfo.cpp and AIE2PLegalizerInfo.cpp:"
_PATTERNS = "AIE2InstrPatterns.td and AIE2PInstrPatterns.td:"
_SELECTOR = "AIE2InstructionSelector.cpp and AIE2PInstructionSelector.cpp:"
_UNSEEN_WORD = f"{_PATTERNS} VMAC; the word is worked out from its fields, and is in no listing"


class Rule(NamedTuple):
    architectures: tuple[str, ...]
    form: str  # A pattern of what `form_of` gives.
    selected_by: str


RULES = (
    Rule(_ANY, f"br|ret void|unreachable|switch {_SCALAR}", f"{_LEGALIZER} G_BRCOND, G_JUMP_TABLE"),
    Rule(_ANY, f"(ret|phi|freeze) ({_SCALAR}|{_VECTOR}|{_ACC})", f"{_LEGALIZER} G_PHI, G_FREEZE"),
    Rule(_AIE2P, f"phi {_ACC_2P}", f"{_LEGALIZER} G_PHI"),
    Rule(
        _ANY, f"(add|sub|mul|and|or|xor|shl|lshr|ashr|icmp|select) {_SCALAR}", f"{_LEGALIZER} s32"
    ),
    Rule(_ANY, f"(trunc|zext|sext) {_SCALAR}>{_SCALAR}", f"{_LEGALIZER} G_TRUNC, G_SEXT, G_ZEXT"),
    Rule(_ANY, "getelementptr", f"{_LEGALIZER} G_PTR_ADD"),
    Rule(_ANY, f"(load|store) ({_SCALAR}|{_VECTOR}|{_ACC})", f"{_LEGALIZER} G_LOAD, G_STORE"),
    Rule(_AIE2P, f"(load|store) ({_ACC_2P}|8xi8)", f"{_LEGALIZER} G_LOAD, G_STORE"),
    Rule(_ANY, "(add|sub|and|or) 16xi32", f"{_LEGALIZER} G_ADD, G_SUB, G_AND, G_OR of 512 bits"),
    Rule(_ANY, f"bitcast ({_VECTOR}|{_ACC})>({_VECTOR}|{_ACC})", f"{_LEGALIZER} G_BITCAST"),
    Rule(_AIE2P, f"bitcast ({_VECTOR}|{_ACC_2P})>({_VECTOR}|{_ACC_2P})", f"{_LEGALIZER} G_BITCAST"),
    Rule(_ANY, r"llvm\.memset\.p0\.i(20|32|64)", "AIELegalizerHelper.cpp: legalizeMemCalls"),
    Rule(_ANY, "extractvalue", "LLVM's IRTranslator: a further result of an intrinsic"),
    Rule(_ANY, f"part {_VECTOR}", "AIECombine.td: combine_vector_shuffle_extract_subvec"),
    Rule(_AIE2P, f"part {_ACC_2P}", "AIECombine.td: combine_vector_shuffle_extract_subvec"),
    Rule(_ANY, "join 16xbfloat", f"{_LEGALIZER} G_CONCAT_VECTORS, from combine_shuffle_vector"),
    Rule(_AIE2P, "join 16x(i32|float)", f"{_PATTERNS} concat_vectors, in both register banks"),
    Rule(_AIE2P, r"v32accfloat\.to\.v32bf16", f"{_PATTERNS} VCONV_bf16_fp32_mv_x_srs_bf"),
    Rule(
        _AIE2,
        "phi 16xfloat|bitcast (16xfloat>(16xi32|8xi64)|(16xi32|8xi64)>16xfloat)",
        f"{_LEGALIZER} G_PHI, G_BITCAST; LLVM's IRTranslator gives it the type of 16xi32",
    ),
    Rule(_AIE2P, "join 32xfloat", "the tests' gemm-bfp16.ll"),
    Rule(_AIE2P, f"pad ({_ACC_2P}|{_V512})", "the tests' add-att-broadcasting.ll"),
    Rule(_AIE2P, f"spread {_V512}", "AIECombine.td: combine_vector_shuffle_broadcast"),
    Rule(_AIE2P, f"insertelement {_V512}", "AIECombine.td: combine_vector_broadcast"),
    Rule(
        _ANY, r"llvm\.(assume|[su](min|max)\.i32)", f"{_LEGALIZER} G_SMIN and its like are lowered"
    ),
    Rule(_ANY, r"(acquire|release|set\.ctrl\.reg)", f"{_SELECTOR} locks and control registers"),
    Rule(
        _ANY,
        r"vshuffle|vsel32|vmax\.lt32|vmin\.ge32",
        f"{_PATTERNS} VSHUFFLE, VSEL, VMAX_LT, VMIN_GE",
    ),
    Rule(_ANY, "select 16xi32", f"{_PATTERNS} VSEL_32, by a scalar condition"),
    Rule(_ANY, r"vshift\.I512\.I512", f"{_PATTERNS} VSHIFT, with a step of 0"),
    Rule(_ANY, r"acc32\.v(16|32)\.I256\.ups|acc64\.v16\.I512\.ups", f"{_SELECTOR} VUPS"),
    Rule(_ANY, r"I512\.v16\.acc64\.srs", f"{_SELECTOR} VSRS"),
    Rule(_ANY, r"v16accfloat\.to\.v16bf16|v16bf16\.to\.v16accfloat", f"{_PATTERNS} VCONV"),
    # With a control word. All but 776 stand in Peano's listings.
    Rule(_AIE2, r"bf\.mac16\.conf (60|28)", "the tests' TanhTemplated-swp.ll; 28 is 4x8 by 8x4"),
    Rule(_AIE2, r"(add|sub)\.accfloat (0|28)", "the tests' TanhTemplated-swp.ll"),
    Rule(_AIE2, r"I512\.I512\.ACC1024\.acc32\.mac\.conf 776", _UNSEEN_WORD),
    Rule(_AIE2, r"(concat|set)\.I512\.I256|ext\.I256\.I512", "the tests' Mul2D.ll"),
    Rule(_AIE2, r"vbroadcast(16|32)\.I512", "the tests' TanhTemplated-swp.ll"),
    Rule(_AIE2P, r"I512\.I512\.ACC(512|1024)\.bf\.mac\.conf 60", "the tests' conv2d-dw-bf16.ll"),
    Rule(_AIE2P, r"ACC2048\.accfloat\.(add|sub)\.conf 60", "the tests' add-att-broadcasting.ll"),
    Rule(_AIE2P, r"I512\.I512\.ACC2048\.mac\.conf 776", _UNSEEN_WORD),
    Rule(_AIE2P, r"BFP576\.BFP576\.ACC2048\.mac\.conf 780", "the tests' gemm-bfp16.ll"),
    Rule(
        _AIE2P,
        r"v32bf16\.to\.v32accfloat|v64accfloat\.to\.v64bfp16ebs8",
        "the tests' gemm-bfp16.ll",
    ),
)


def refused_forms(llvm_ir: str, target: Target) -> Iterator[str]:
    """For each function, each form in it that has no rule."""
    rules = [rule.form for rule in RULES if target.architecture in rule.architectures]
    allowed, functions = (
        re.compile("|".join(f"(?:{rule})" for rule in rules)),
        functions_of(llvm_ir),
    )
    for name, function in functions.items():
        code = [each for block in function.blocks.values() for each in block]
        forms = {form_of(each, target) for each in code if each.callee not in functions}
        forms.update(form for each in code for form in map(_constant_form, each.operands) if form)
        for form in sorted(form for form in forms if not allowed.fullmatch(form)):
            yield f"{name} has `{form}`, for which Peano is not known to have a rule"


def form_of(instruction: Instruction, target: Target) -> str:
    """The opcode with the types that decide its rule, or an intrinsic with its control word."""
    opcode, operands = instruction.opcode, instruction.operands
    if opcode == "call":
        name = instruction.callee.removeprefix(f"llvm.{target.architecture}.")
        has_word = name.endswith((".conf", "add.accfloat", "sub.accfloat"))
        return f"{name} {operands[-1].text}" if has_word else name
    if opcode in ("br", "unreachable", "getelementptr", "extractvalue"):
        return opcode
    if opcode == "shufflevector":
        return f"{_shuffle_kind(instruction)} {_short(operands[0].type)}"
    if opcode in ("trunc", "zext", "sext", "bitcast"):
        return f"{opcode} {_short(operands[0].type)}>{_short(instruction.type)}"
    if opcode == "select" and operands[0].type != "i1":
        return f"select by lanes {_short(instruction.type)}"
    by_result = opcode in ("load", "select") or not operands
    return f"{opcode} {_short(instruction.type if by_result else operands[0].type)}"


def _short(type_: str) -> str:
    return type_.strip("<>").replace(" ", "")


def _constant_form(operand: Typed) -> str | None:
    """Peano spreads one scalar of up to 32 bits, over undefined lanes too: see matchSplatVector."""
    if not operand.text.startswith(("splat", "<")):
        return None
    lanes = {lane.split()[-1] for lane in operand.text[:-1].split(",")} - {"undef", "poison"}
    return f"constant {_short(operand.type)}" if len(lanes) > 1 or "i64" in operand.type else None


def _shuffle_kind(instruction: Instruction) -> str:
    mask, count = instruction.mask, int(_short(instruction.operands[0].type).partition("x")[0])
    known = [lane for lane in mask if lane is not None]
    run = list(range(known[0], known[0] + len(known)))
    if mask[: len(known)] == run and known[0] % len(known) == 0:
        if len(known) < len(mask):
            return "pad" if known[0] == 0 else "shuffle"
        return "join" if len(mask) == 2 * count else "part"
    period = len(set(known))
    return "spread" if mask == run[:period] * (len(mask) // period) else "shuffle"
