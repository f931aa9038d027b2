"""Puts the cores' code, as mlir-aie and LLVM made it, back into a design, for the simulator to run.

Each LLVM instruction becomes the op that means the same, and intrinsics stay as they are. A pointer
becomes an offset into the core's one buffer, which each function takes as a further argument.
"""

import re
import struct
from itertools import count

from npuc.dialect.errors import NpuError
from npuc.dialect.generic.attributes import split_list
from npuc.dialect.isa import VECTOR_BYTES
from npuc.dialect.target import OWN_LOCKS
from npuc.runtime.toolchain.llvm_text import Function, Instruction, Typed, functions_of, typed

_ELEMENTS = {"float": "f32", "bfloat": "bf16", "ptr": "i32"}
_ARITHMETIC = {
    **{name: f"{name}i" for name in ("add", "sub", "mul", "and", "or", "xor", "shl", "trunc")},
    "lshr": "shrui",
    "zext": "extui",
    "sext": "extsi",
    "select": "select",
}
_EXTREMES = {f"llvm.{s}{kind}.i32": f"{kind}{s}i" for s in "su" for kind in ("min", "max")}
_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_POISON = 0xA5  # In each byte, so that a result which depends on it differs.
_TOP_LEVEL = r'(?ms)^    (?:%\w+ = )?"{}"\(([^)]*)\) (?:<[^\n]*> )?\(\{{\n.*?^    \}}\)'


def with_built_cores(design: str, llvm_ir: str) -> str:
    """`design` is in generic form as npuc prints it, and `llvm_ir` holds all its cores."""
    functions = functions_of(llvm_ir)
    tiles = {
        name: f"core_{column}_{row}"
        for name, column, row in re.findall(
            r'(%\w+) = "aie.tile"\(\) \{.*col = (\d+) : i32, row = (\d+)', design
        )
    }
    buffers = re.findall(r'(%\w+) = "aie.buffer"\((%\w+)\).* -> (memref<\d+xi8>)', design)
    memories = {tile: Typed(type_, name) for name, tile, type_ in buffers}
    locks = re.findall(r'(%\w+) = "aie.lock"\((%\w+)\).*lockID = (\d+)', design)
    memory = Typed(next(iter(memories.values())).type, "%memory")

    def core(match: re.Match[str]) -> str:
        own = {OWN_LOCKS + int(number): name for name, tile, number in locks if tile == match[1]}
        body = _Translation(functions[tiles[match[1]]], memories[match[1]], own).text
        return f"{match[0].splitlines()[0]}\n{body}\n    }})"

    shared = []
    for name, function in functions.items():
        if name not in tiles.values():
            inputs = ", ".join([memory.type, *(_type(each.type) for each in function.parameters)])
            signature = f'({inputs}) -> ({_type(function.result)}), sym_name = "{name}"'
            body = _Translation(function, memory, None).text
            shared.append(
                f'"func.func"() <{{function_type = {signature}}}> ({{\n{body}\n}}) : () -> ()'
            )
    design = re.sub(_TOP_LEVEL.format("func.func") + r" : \(\) -> \(\)\n", "", design)
    design = re.sub(_TOP_LEVEL.format("aie.core"), core, design)
    return design.replace('"aie.device"() ({\n', "\n".join(['"aie.device"() ({', *shared, ""]), 1)


def _type(llvm: str) -> str:
    if llvm.startswith("{"):
        return ", ".join(map(_type, split_list(llvm[1:-1])))
    if llvm.startswith("<"):
        lanes, element = llvm[1:-1].split(" x ")
        return f"vector<{lanes}x{_type(element)}>"
    return "" if llvm == "void" else _ELEMENTS.get(llvm, llvm)


def _name(llvm: str) -> str:
    return "%v" + llvm[1:].replace("-", "_")


def _bytes(llvm: str) -> int:
    *counts, element = re.findall(r"\w+", llvm.replace(" x ", " "))
    size = {"float": 4, "bfloat": 2}.get(element) or int(element[1:]) // 8
    for each in counts:
        size *= int(each)
    return size


def _literal(element: str, text: str) -> str:
    """A number as MLIR writes it. A float is given by its bits."""
    if text in ("poison", "undef"):
        size = 4 if element == "ptr" else max(1, _bytes(element))
        bits = int.from_bytes(bytes([_POISON]) * size, "little")
        return hex(bits) if "float" in element else str(bits >> 1)
    if element == "bfloat":
        return f"0x{text[3:]}" if text.startswith("0xR") else "0x0"
    if element == "float":
        number = struct.unpack(">d", bytes.fromhex(text[2:]))[0] if "x" in text else float(text)
        return f"0x{struct.pack('>f', number).hex()}"
    return {"true": "1", "false": "0"}.get(text, text)


class _Translation:
    """The blocks of a function, or with `locks` of a core."""

    def __init__(self, function: Function, memory: Typed, locks: dict[int, str] | None) -> None:
        self._function, self._memory, self._locks = function, memory, locks
        self._lines: list[str] = []
        self._fresh = (f"%t{number}" for number in count())
        self._aliases: dict[str, str] = {}
        for each in (each for block in function.blocks.values() for each in block):
            if each.opcode == "extractvalue":
                self._aliases[each.result] = f"{_name(each.operands[0].text)}#{each.detail}"
        for number, (label, block) in enumerate(self._in_order()):
            given = [Typed(each.type, each.result) for each in block if each.opcode == "phi"]
            given = given if number else function.parameters
            arguments = [f"{_name(each.text)}: {_type(each.type)}" for each in given]
            if not number and locks is None:
                arguments.insert(0, f"{memory.text}: {memory.type}")
            self._lines.append(f"^b{_name(label)[1:]}({', '.join(arguments)}):")
            for each in block:
                self._translate(each, label)

    @property
    def text(self) -> str:
        return "\n".join(self._lines)

    def _in_order(self) -> list[tuple[str, list[Instruction]]]:
        """So that each block follows those that dominate it."""
        blocks, finished, seen = self._function.blocks, [], set()

        def visit(label: str) -> None:
            seen.add(label)
            for successor in blocks[label][-1].labels:
                if successor not in seen:
                    visit(successor)
            finished.append(label)

        visit(next(iter(blocks)))
        return [(label, blocks[label]) for label in reversed(finished)]

    def _op(
        self, name: str, operands: list[Typed], type_: str = "", more: str = "", result: str = ""
    ) -> Typed:
        """Its operands and its result are in MLIR's terms."""
        result = result or next(self._fresh)
        several = f":{len(split_list(type_))}" if "," in type_ else ""
        texts, types = (", ".join(each[n] for each in operands) for n in (1, 0))
        head = f"{result}{several} = " if type_ else ""
        self._lines.append(f'{head}"{name}"({texts}){more} : ({types}) -> ({type_})')
        return Typed(type_, result)

    def _number(self, number: int | str, type_: str = "i32") -> Typed:
        return self._op("arith.constant", [], type_, f" <{{value = {number} : {type_}}}>")

    def _value(self, operand: Typed) -> Typed:
        type_, text = _type(operand.type), operand.text
        if text.startswith("%"):
            return Typed(type_, self._aliases.get(text, _name(text)))
        if text.startswith("@"):
            return self._number(0)
        if text.startswith("getelementptr"):
            step, *parts = split_list(text.partition("(")[2][:-1])
            return self._address(step, [typed(part) for part in parts])
        element = operand.type.strip("<>").split()[-1]
        if not type_.startswith("vector"):
            return self._number(_literal(element, text), type_)
        listed = re.findall(rf"{element} ([^,)>]+)", text) or [text.replace("zeroinitializer", "0")]
        lanes = ", ".join(_literal(element, each) for each in listed)
        return self._number(f"dense<{f'[{lanes}]' if listed[1:] else lanes}>", type_)

    def _address(self, step: str, operands: list[Typed], result: str = "") -> Typed:
        base, *indices = map(self._value, operands)
        for index in indices:
            wide = index if index.type == "i32" else self._op("arith.extsi", [index], "i32")
            offset = self._op("arith.muli", [wide, self._number(_bytes(step))], "i32")
            base, step = (
                self._op("arith.addi", [base, offset], "i32"),
                step.partition(" x ")[2][:-1],
            )
        return self._op("arith.addi", [base, self._number(0)], "i32", result=result)

    def _place(self, pointer: Typed, type_: str) -> list[Typed]:
        shape = type_[7:-1] if type_.startswith("vector") else f"1x{type_}"
        start = self._op("arith.index_cast", [pointer], "index")
        return [
            self._op("memref.view", [self._memory, start], f"memref<{shape}>"),
            self._number(0, "index"),
        ]

    def _translate(self, each: Instruction, label: str) -> None:
        opcode, type_, result = each.opcode, _type(each.type), each.result and _name(each.result)
        if opcode in ("phi", "extractvalue"):
            return
        if opcode == "getelementptr":
            self._address(each.detail, each.operands, result)
            return
        if opcode == "call" and re.search(r"\.(acquire|release)$", each.callee):
            self._use_lock(each)
            return
        if each.callee.startswith("llvm.memset"):
            self._set_bytes(*each.operands[:3])
            return
        operands = [self._value(operand) for operand in each.operands]
        if opcode in _ARITHMETIC or each.callee in _EXTREMES:
            self._op(
                f"arith.{_EXTREMES.get(each.callee) or _ARITHMETIC[opcode]}",
                operands,
                type_,
                result=result,
            )
        elif opcode in ("bitcast", "freeze"):
            self._op("vector.bitcast", operands, type_, result=result)
        elif opcode == "icmp":
            predicate = f" <{{predicate = {_PREDICATES.index(each.detail)} : i64}}>"
            self._op("arith.cmpi", operands, "i1", predicate, result)
        elif opcode in ("load", "store"):
            *stored, pointer = operands
            element = stored[0].type if stored else type_
            name = f"{'vector' if element.startswith('vector') else 'memref'}.{opcode}"
            self._op(name, stored + self._place(pointer, element), type_, result=result)
        elif opcode == "shufflevector":
            self._shuffle(each, operands, result)
        elif opcode == "insertelement":
            position = f" <{{static_position = array<i64: {each.operands[2].text}>}}>"
            self._op("vector.insert", [operands[1], operands[0]], type_, position, result)
        elif opcode == "call":
            memory = [] if each.callee.startswith("llvm.") else [self._memory]
            callee = f' <{{callee = @"{each.callee}"}}>'
            self._op("func.call", memory + operands, type_, callee, result)
        elif opcode in ("br", "switch"):
            self._branch(each, operands, label)
        elif opcode in ("ret", "unreachable"):
            self._op("func.return" if self._locks is None else "aie.end", operands)
        else:
            raise NpuError(f"LLVM's {opcode} cannot be given to the simulator")

    def _shuffle(self, each: Instruction, operands: list[Typed], result: str) -> None:
        """A lane that LLVM leaves open takes a wrong one."""
        last = 2 * int(operands[0].type[7:].partition("x")[0]) - 1
        mask = ", ".join(str(last if lane is None else lane) for lane in each.mask)
        type_ = f"vector<{len(each.mask)}x{operands[0].type.partition('x')[2]}"
        self._op("vector.shuffle", operands, type_, f" <{{mask = array<i64: {mask}>}}>", result)

    def _set_bytes(self, start: Typed, byte: Typed, size: Typed) -> None:
        if "%" in byte.text + size.text or int(size.text) % VECTOR_BYTES:
            raise NpuError(f"a memset of {size.text} bytes cannot be given to the simulator")
        stored = self._number(f"dense<{byte.text}>", f"vector<{VECTOR_BYTES}xi8>")
        for offset in range(0, int(size.text), VECTOR_BYTES):
            pointer = self._address("i8", [start, Typed("i32", str(offset))])
            self._op("vector.store", [stored, *self._place(pointer, stored.type)])

    def _use_lock(self, each: Instruction) -> None:
        number, amount = (operand.text for operand in each.operands)
        if not self._locks or not number.isdigit() or amount.startswith("%"):
            raise NpuError(f"{each.callee} of {number} cannot be given to the simulator")
        action = 1 if each.callee.endswith("release") else 2 if int(amount) < 0 else 0
        operands = [Typed("index", self._locks[int(number)]), self._number(abs(int(amount)))]
        self._op("aie.use_lock", operands, more=f" {{action = {action} : i32}}")

    def _branch(self, each: Instruction, operands: list[Typed], label: str) -> None:
        for successor in each.labels:
            phis = [phi for phi in self._function.blocks[successor] if phi.opcode == "phi"]
            operands += [self._value(phi.operands[phi.labels.index(label)]) for phi in phis]
        name = (
            "cf.switch" if each.opcode == "switch" else "cf.cond_br" if each.operands else "cf.br"
        )
        more = f"[{', '.join(f'^b{_name(successor)[1:]}' for successor in each.labels)}]"
        if each.mask:
            cases = f"dense<{each.mask}> : vector<{len(each.mask)}x{operands[0].type}>"
            more += f" <{{case_values = {cases}}}>"
        self._op(name, operands, more=more)
