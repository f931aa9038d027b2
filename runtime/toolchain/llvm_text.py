"""Reads the functions of a core's LLVM IR, with the masks and constants that llvmlite hides."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from npuc.dialect.generic.attributes import split_list
from npuc.runtime.toolchain.sizes import function_bodies

_TYPE = r"(?:<\d+ x \w+>|\{[^}]*\}|\[[^\]]*\]|\w+)"
_MARKS = re.compile(
    r"\b(?:tail|nuw|nsw|nusw|nneg|exact|disjoint|samesign|inbounds|noundef|nonnull|readonly|"
    r"readnone|writeonly|align \d+|returned|fastcc|noalias|"
    r"(?:range|captures|initializes|dereferenceable)"
    r"\((?:[^()]|\([^()]*\))*\)) |, align \d+|, !\w[\w.]* !\d+| #\d+$"
)
_TYPED = re.compile(rf"({_TYPE}) (.*)")
_CALL = re.compile(rf'({_TYPE}) @"?([^"(]+)"?\((.*)\)')


class Typed(NamedTuple):
    type: str
    text: str  # A name with its % or @, or a constant.


@dataclass
class Instruction:
    result: str
    opcode: str
    type: str = "void"  # Of the result, where the text states it.
    operands: list[Typed] = field(default_factory=list)
    callee: str = ""
    labels: list[str] = field(default_factory=list)  # Successors, or for a phi its predecessors.
    mask: list[int | None] = field(default_factory=list)  # Lanes; or a switch's cases.
    detail: str = ""  # A predicate, a field's number, or the type that an address steps over.


class Function(NamedTuple):
    parameters: list[Typed]
    result: str
    blocks: dict[str, list[Instruction]]


@lru_cache(maxsize=4)
def functions_of(llvm_ir: str) -> dict[str, Function]:
    return {name: _function(body) for name, body in function_bodies(llvm_ir).items()}


def typed(text: str) -> Typed:
    match = _TYPED.fullmatch(text)
    return Typed(match[1], match[2]) if match else Typed(text, "")


def _function(body: str) -> Function:
    head, *lines = re.sub(r"\n(    | {2}(?=\]))", " ", body).splitlines()[:-1]
    head = _MARKS.sub("", head)
    result, listed = re.findall(rf"({_TYPE}) @[^(]+\(([^)]*)\)", head)[0]
    parameters = [typed(each) for each in split_list(listed)]
    block: list[Instruction] = []
    blocks = {f"%{len(parameters)}": block}
    for line in filter(None, (line.partition(";")[0].strip() for line in lines)):
        if line.endswith(":"):
            block = blocks[f"%{line[:-1]}"] = []
        else:
            block.append(_instruction(_MARKS.sub("", line)))
    return Function(parameters, result, {label: code for label, code in blocks.items() if code})


def _instruction(line: str) -> Instruction:
    result, _, rest = line.partition(" = ") if line.startswith("%") else ("", "", line)
    opcode, _, rest = rest.partition(" ")
    made = Instruction(result, opcode, labels=re.findall(r"label (%[\w.$-]+)", rest))
    if opcode == "call" and (call := _CALL.fullmatch(rest)):
        made.type, made.callee = call[1], call[2]
        made.operands = [typed(each) for each in split_list(call[3])]
    elif opcode == "phi":
        made.type, pairs = typed(rest)
        for pair in split_list(pairs):
            text, label = split_list(pair[1:-1])
            made.operands.append(Typed(made.type, text))
            made.labels.append(label)
    elif opcode == "switch":
        made.operands = [typed(rest.partition(",")[0])]
        made.mask = [int(case) for case in re.findall(r"i\d+ (-?\d+), label", rest)]
    elif " to " in rest:
        source, made.type = rest.rsplit(" to ", 1)
        made.operands = [typed(source)]
    else:
        _read_operands(made, rest)
    return made


def _read_operands(made: Instruction, rest: str) -> None:
    if made.opcode in ("icmp", "fcmp"):
        made.detail, _, rest = rest.partition(" ")
    parts = [part for part in split_list(rest) if not part.startswith("label") and part != "void"]
    if made.opcode == "load":
        made.type = parts.pop(0)
    elif made.opcode in ("getelementptr", "extractvalue"):
        made.detail = parts.pop(0 if made.opcode == "getelementptr" else -1)
    elif made.opcode == "shufflevector":
        shape, mask = typed(parts.pop())
        count, lanes = int(shape[1:].split()[0]), re.findall(r"i32 (\w+)", mask)
        lanes = lanes if len(lanes) == count else (lanes or ["0"]) * count
        made.mask = [int(lane) if lane.isdigit() else None for lane in lanes]
    for part in parts:  # The second operand of arithmetic has the type of the first.
        is_bare = made.operands and made.opcode not in _ALL_TYPED
        made.operands.append(Typed(made.operands[0].type, part) if is_bare else typed(part))
    if made.type == "void" and made.result:
        made.type = made.operands[made.opcode == "select"].type


_ALL_TYPED = (
    "store",
    "select",
    "getelementptr",
    "shufflevector",
    "insertelement",
    "extractelement",
)
