"""The instructions that straight-line ops become, through mlir-aie's lowering and then Peano."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from npuc.dialect.core import instructions as core
from npuc.dialect.core.instructions import LONG, A, B, File, Instruction, M, Register, S, V, X
from npuc.dialect.generic.errors import DesignError
from npuc.dialect.generic.tree import Operation, Type, Value
from npuc.dialect.machines import Generation, Product
from npuc.dialect.rounding import ceil_div
from npuc.dialect.target import VECTOR_BYTES

LOADS = ("memref.load", "vector.load", "vector.transfer_read")
STORES = ("memref.store", "vector.store", "vector.transfer_write")
VIEWS = ("memref.view", "memref.subview", "memref.reinterpret_cast")
_RENAMINGS = """arith.bitcast arith.index_cast arith.index_castui vector.bitcast vector.shape_cast
    memref.cast memref.assume_alignment memref.collapse_shape memref.expand_shape"""
RENAMINGS = frozenset(_RENAMINGS.split())
STATIC = ("arith.constant", "ub.poison", "memref.alloca", "memref.get_global", "memref.dim")
_WIDENINGS = ("arith.extf", "arith.extsi", "arith.extui")
_NARROWINGS = ("arith.truncf", "arith.trunci")
_SUMS, _PRODUCTS = ("arith.addf", "arith.subf", "arith.negf"), ("arith.mulf", "arith.muli")
_EMULATED = re.compile(r"arith\.(div|rem|ceildiv|floordiv|[su]itofp|fpto)\w*|math\.\w+")
_CHOOSING = re.compile(r"arith\.(select|(min|max)[su]i)")
_PRODUCT = re.compile(r"\.(mac|msc|mul)\d*\.conf")
_SUM = re.compile(r"accfloat\.(add|sub|neg)|(add|sub)\.acc")
_WIDENING = re.compile(r"(\.ups|to\.v\d+accfloat)$")
_F32_PRODUCT_STEPS = 9  # Three bf16 parts of each operand.
_SHORT_IMMEDIATE = 512
_VECTOR_BITS = 8 * VECTOR_BYTES
ANYWHERE = "anywhere"  # The memory of an access that may overlap any other.


def is_intrinsic(op: Operation) -> bool:
    return op.name == "func.call" and op.attributes["callee"].startswith("llvm.")


def origin(value: Value) -> Value:
    """The value of which this one is only another name."""
    while (op := value.owner) and (
        op.name in RENAMINGS
        or (value.type.kind == "scalar" and op.name in (*_WIDENINGS[1:], "arith.trunci"))
    ):
        value = op.operands[0]
    return value


def is_static(value: Value) -> bool:
    """Whether it can be made again anywhere: a constant, or the address of a buffer."""
    op = value.owner
    return op is not None and (op.name in STATIC or op.name in ("aie.buffer", "aie.lock"))


def bits_of(type_: Type) -> int:
    if type_.kind != "vector" or type_.bits == 1:  # A mask lies in a scalar register.
        return 64 if type_.kind == "scalar" and type_.element == "i64" else 32
    return type_.count * type_.bits


@dataclass
class Context:
    """What selection needs to know of the whole function."""

    generation: Generation
    uses: Counter[Value]
    yielded: dict[Value, Value]  # For a value that a loop carries, what each turn makes of it.
    unaliased: Collection[Value] = ()

    def register(self, file: File, bits: int) -> Register:
        if file == File.SCALAR or bits <= 64:
            return Register(File.SCALAR, bits, ceil_div(bits, 32))
        unit = 256 if file == File.VECTOR else self.generation.accumulator_bits
        return Register(file, bits, ceil_div(bits, unit))

    def home(self, value: Value) -> File:
        """Where a value lies between blocks."""
        value = origin(self.yielded.get(origin(value), value))
        op = value.owner
        if bits_of(value.type) <= 64:
            return File.SCALAR
        callee = op.attributes["callee"] if op and is_intrinsic(op) else ""
        named = op is not None and op.name in ("vector.contract", "vector.fma", *_WIDENINGS)
        summed = op is not None and op.name in _SUMS + _PRODUCTS and value.type.bits > 16
        called = any(pattern.search(callee) for pattern in (_PRODUCT, _SUM, _WIDENING))
        return File.ACCUMULATOR if named or summed or called else File.VECTOR

    def memory_of(self, access: Operation) -> object:
        memref = access.operands[access.name in STORES]
        while memref.owner is not None and memref.owner.operands and not is_static(memref):
            memref = memref.owner.operands[0]
        return memref if memref in self.unaliased else ANYWHERE

    def load_slots(self, register: Register) -> tuple[int, ...]:
        return (B, A) if register.file == File.VECTOR else (A,)

    def pieces(self, bits: int) -> int:
        return ceil_div(bits, self.generation.memory_port_bits)

    def reload(self, register: Register) -> tuple[Instruction, ...]:
        slots = self.load_slots(register)
        load = Instruction("reload", slots, core.LOAD_LATENCY, output=register)
        return (load,) * self.pieces(register.bits)

    def spill(self, register: Register) -> list[Instruction]:
        return [Instruction("spill", (S,), inputs=[register])] * self.pieces(register.bits)


@dataclass
class Selection:
    """The instructions of one block, in the order of its ops."""

    context: Context
    free: Collection[Value] = ()  # Addresses that the loads and stores step themselves.
    code: list[Instruction] = field(default_factory=list)
    incoming: dict[tuple[Value, File], Register] = field(default_factory=dict)
    defined: dict[Value, Register] = field(default_factory=dict)
    _makers: dict[Register, list[Instruction]] = field(default_factory=dict)
    _undecided: set[Register] = field(default_factory=set)  # Loads that may go to either file.
    _copies: dict[tuple[Register, object], Register] = field(default_factory=dict)

    def add(self, op: Operation) -> None:
        if op.name in STATIC or op.name == "cf.assert":
            return
        if op.results and (origin(op.result) is not op.result or op.result in self.free):
            return
        if op.name in STORES:
            self._store(op)
            return
        if op.name in LOADS:
            result = self._load(op)
        elif op.name in VIEWS:
            result = self.scalar("pointer", self.use_all(op.operands), slots=(M,))
        elif op.name == "vector.contract":
            result = self._contract(op)
        elif is_intrinsic(op):
            result = self._intrinsic(op)
        elif op.name.partition(".")[0] not in ("arith", "math", "vector", "index"):
            raise DesignError(f"the timing model does not support {op.name}", op.line)
        elif any(value.type.kind == "vector" for value in (*op.operands, *op.results)):
            result = self._vector(op)
        else:
            result = self._scalar(op)
        self.defined.update(dict.fromkeys(op.results, result))

    def sink_loads(self) -> None:
        """Puts each load off until it is needed or a store comes, which saves registers."""
        waiting: dict[Register, list[Instruction]] = {}
        code: list[Instruction] = []
        for each in self.code:
            due = list(waiting) if each.stores else each.inputs
            code += [load for register in due for load in waiting.pop(register, ())]
            if each.memory is not None and each.output is not None:
                waiting.setdefault(each.output, []).append(each)
            else:
                code.append(each)
        self.code = code + [load for loads in waiting.values() for load in loads]

    def use(self, value: Value, file: File | None = None) -> Register:
        """The value in that file, or wherever it is."""
        context, value = self.context, origin(value)
        if (register := self.defined.get(value)) is None:
            static = is_static(value)
            home = file if static and file is not None else context.home(value)
            if (value, home) not in self.incoming:
                register = self.incoming[value, home] = context.register(home, bits_of(value.type))
                register.remake = self._making(value, register) if static else ()
            register = self.incoming[value, home]
        if file is None or File.SCALAR in (file, register.file):
            return register
        if register in self._undecided:
            self._decide(register, file, register.bits)
        if register.file != file and (register, file) not in self._copies:
            self._copies[register, file] = self.move("vmov", [register], bits_of(value.type), file)
        return register if register.file == file else self._copies[register, file]

    def use_all(self, values: Sequence[Value], file: File | None = None) -> list[Register]:
        return [self.use(value, file) for value in values if value not in self.free]

    def emit(self, instruction: Instruction, count: int = 1) -> Register:
        assert instruction.output is not None
        self.code += [instruction] * count
        self._makers[instruction.output] = [instruction]
        return instruction.output

    def scalar(
        self, name: str, inputs: list[Register], latency: int = 1, slots: tuple[int, ...] = (X,)
    ) -> Register:
        return self.emit(Instruction(name, slots, latency, inputs, Register(File.SCALAR, 32, 1)))

    def move(
        self, name: str, inputs: list[Register], bits: int, file: File = File.VECTOR
    ) -> Register:
        output = self.context.register(file, bits)
        instruction = Instruction(name, (M,), core.MOVE_LATENCY, inputs, output)
        return self.emit(instruction, ceil_div(bits, _VECTOR_BITS))

    def _making(self, value: Value, register: Register) -> tuple[Instruction, ...]:
        short = value.constant is not None and abs(value.constant) < _SHORT_IMMEDIATE
        first = Instruction("mov", (A, X, M) if short else (LONG,), output=register)
        spread = Instruction("vbcst", (M,), core.MOVE_LATENCY, output=register)
        return (first, *[spread] * register.file)  # An accumulator takes a second move.

    def _decide(self, register: Register, file: File, bits: int) -> None:
        self._undecided.remove(register)
        made = self.context.register(file, bits)
        register.file, register.bits, register.room = made.file, made.bits, made.room
        self._makers[register][0].slots = self.context.load_slots(register)

    def _is_last_use(self, value: Value) -> bool:
        return self.context.uses[origin(value)] == 1 and origin(value) in self.defined

    def _address(self, access: Operation) -> list[Register]:
        memref, *rest = access.operands[access.name in STORES :]
        inputs, indices = self.use_all([memref]), rest[: len(memref.type.shape)]
        if varying := self.use_all([index for index in indices if index.constant is None]):
            inputs.append(self.scalar("offset", [self.scalar("scale", varying)], slots=(M,)))
        return inputs

    def _load(self, op: Operation) -> Register:
        context, inputs = self.context, self._address(op)
        output = context.register(File.VECTOR, bits_of(op.result.type))
        load = Instruction("load", context.load_slots(output), core.LOAD_LATENCY, inputs, output)
        load.memory = context.memory_of(op)
        if output.file == File.VECTOR:
            self._undecided.add(output)
        return self.emit(load, context.pieces(output.bits))

    def _store(self, op: Operation) -> None:
        value, inputs, memory = op.operands[0], self._address(op), self.context.memory_of(op)
        data = self.use(value)
        store = Instruction("store", (S,), 1, [data, *inputs], memory=memory)
        maker = self._makers.get(data, [store])[0]
        if maker.name == "narrow" and self._is_last_use(value):
            self.code = [each for each in self.code if each is not maker]
            store.name, store.latency, store.inputs = "store.narrow", 3, maker.inputs + inputs
        elif value.type.bytes < 4:  # It reads the word, and writes it back.
            store.slots, store.latency = (A,), core.LOAD_LATENCY
        self.code += [store] * self.context.pieces(bits_of(value.type))

    def _scalar(self, op: Operation) -> Register:
        has_immediate = op.name in ("arith.addi", "arith.subi")
        operands = [x for x in op.operands if not has_immediate or abs(x.constant or 64) >= 64]
        inputs, name = self.use_all(operands), op.name.partition(".")[2]
        on_floats = name != "select" and any(value.type.is_float for value in op.operands)
        if on_floats or _EMULATED.fullmatch(op.name):
            return self.scalar(name, inputs, core.EMULATED_CYCLES)
        steps = (2 if _CHOOSING.fullmatch(op.name) else 1) * (
            3 if op.operands[-1].type.element == "i64" else 1
        )
        for _ in range(steps):
            inputs = [self.scalar(name, inputs, 2 if name == "muli" else 1)]
        return inputs[0]

    def _vector(self, op: Operation) -> Register:
        result, name = op.result.type, op.name.partition(".")[2]
        if op.name in _WIDENINGS:
            return self._widen(op.operands[0], bits_of(result))
        if op.name in _NARROWINGS:
            return self._narrow(self.use(op.operands[0], File.ACCUMULATOR), bits_of(result))
        if op.name in (*_SUMS, *_PRODUCTS, "vector.fma"):
            return self._lane_by_lane(op)
        if op.name == "vector.shuffle" and (joined := self._rearranged(op)):
            return joined
        inputs = self.use_all(op.operands, File.VECTOR)
        if _EMULATED.fullmatch(op.name):
            output = self.context.register(File.VECTOR, bits_of(result))
            lane = Instruction(name, (X,), 1, inputs, output)
            return self.emit(lane, result.count * core.EMULATED_CYCLES)
        if op.name == "vector.reduction":  # A shift and a sum for each halving.
            for _ in range((op.operands[0].type.count - 1).bit_length()):
                inputs = [self.move("vshift", inputs, _VECTOR_BITS)]
                inputs = [self._accumulate(name, inputs, None, _VECTOR_BITS, result.is_float)]
        return self.move(name, inputs, bits_of(result))

    def _rearranged(self, op: Operation) -> Register | None:
        """A part of a register costs nothing, and neither do two values made side by side."""
        mask, count = list(op.attributes["mask"]), op.operands[0].type.count
        if mask != list(range(mask[0], mask[0] + len(mask))) or mask[0] % len(mask):
            return None
        if len(mask) <= count:
            return self.use(op.operands[mask[0] // count])
        first, second = self.use_all(op.operands)
        if first.file != second.file or not all(map(self._is_last_use, op.operands)):
            return None
        whole = self.context.register(first.file, bits_of(op.result.type))
        self._makers[whole] = [Instruction("join", ())]
        for maker in self._makers[first] + self._makers[second]:
            maker.output = whole
        self._undecided -= {first, second}
        return whole

    def _widen(self, value: Value, bits: int) -> Register:
        source = self.use(value)
        if source in self._undecided and self._is_last_use(value):
            self._makers[source][0].name = "load.widen"
            self._decide(source, File.ACCUMULATOR, bits)
            return source
        return self._converted(self.use(value, File.VECTOR), bits)

    def _converted(self, source: Register, bits: int) -> Register:
        output = self.context.register(File.ACCUMULATOR, bits)
        widen = Instruction("widen", (M,), core.MOVE_LATENCY, [source], output)
        return self.emit(widen, self.context.pieces(bits // 2))

    def _narrow(self, source: Register, bits: int, latency: int = core.MOVE_LATENCY) -> Register:
        output = self.context.register(File.VECTOR, bits)
        narrow = Instruction("narrow", (S,), latency, [source], output)
        return self.emit(narrow, self.context.pieces(bits))

    def _accumulate(
        self,
        name: str,
        inputs: list[Register],
        total: Register | None,
        bits: int,
        is_float: bool = True,
        macs: int = 0,
    ) -> Register:
        latency = core.FLOAT_LATENCY if is_float else core.INTEGER_LATENCY
        again = self.context.generation.accumulate_cycles if is_float else 2
        output = self.context.register(File.ACCUMULATOR, bits)
        inputs = inputs if total is None else [total, *inputs]
        return self.emit(
            Instruction(name, (V,), latency, inputs, output, latency - again, None, macs)
        )

    def _lane_by_lane(self, op: Operation) -> Register:
        """Arithmetic on bf16 is done in f32: what is added is widened, and the result narrowed."""
        result, lanes = op.result.type, self.context.generation.lanes_multiplied
        factors = [] if op.name in _SUMS else op.operands[:2]
        whole = any(
            x.type.element == "f32" and self.context.home(x) == File.VECTOR for x in factors
        )
        bits, is_narrow = 32 * min(lanes, result.count), result.element == "bf16"
        parts = []
        for _ in range(ceil_div(result.count, lanes)):
            terms = [
                self._converted(self.use(x, File.VECTOR), bits)
                if is_narrow
                else self.use(x, File.ACCUMULATOR)
                for x in op.operands[len(factors) :]
            ]
            inputs, total = self.use_all(factors, File.VECTOR) + terms[1:], next(iter(terms), None)
            for step in range(_F32_PRODUCT_STEPS if whole else 1):
                macs = bits // 32 * (bool(factors) and not step)
                name = "vmac" if factors else "vadd"
                total = self._accumulate(name, inputs, total, bits, result.is_float, macs)
            assert total is not None
            parts.append(self._narrow(total, bits // 2) if is_narrow else total)
        whole_result = self.context.register(parts[0].file, bits_of(result))
        self._makers[whole_result] = [maker for part in parts for maker in self._makers[part]]
        for maker in self._makers[whole_result]:
            maker.output = whole_result
        return whole_result

    def _contract(self, op: Operation) -> Register:
        left, right, total = op.operands
        while left.owner and left.owner.name in _WIDENINGS:
            left = left.owner.operands[0]
        generation = self.context.generation
        rows, columns = total.type.sizes if len(total.type.sizes) == 2 else (0, 0)
        depth = left.type.count // max(rows, 1)
        product = generation.products.get((left.type.bits, rows, depth, columns))
        if product is None:
            name = generation.target.name
            raise DesignError(f"{name} has no product of {left.type} and {right.type}", op.line)
        result, sides = self.use(total, File.ACCUMULATOR), (product.left_moves, product.right_moves)
        for step in range(product.steps):
            inputs = [
                self._prepared(self.use(value, File.VECTOR), (side, step), moves, product)
                for side, (value, moves) in enumerate(zip((left, right), sides, strict=True))
            ]
            macs, bits = rows * depth * columns // product.steps, bits_of(total.type)
            result = self._accumulate("vmac", inputs, result, bits, total.type.is_float, macs)
        return result

    def _prepared(
        self, source: Register, key: tuple[int, int], moves: int, product: Product
    ) -> Register:
        """An operand for one step of a product. One that is shared is prepared once."""
        if (source, key) not in self._copies:
            made, steps = source, product.steps
            for _ in range(moves * (key[1] + 1) // steps - moves * key[1] // steps):
                made = self.move("vshuffle", [made], _VECTOR_BITS)
            if product.in_block_floats:
                wide = self._converted(made, 4 * _VECTOR_BITS)
                made = self._narrow(wide, _VECTOR_BITS, core.BLOCK_FLOAT_LATENCY)
            self._copies[source, key] = made
        return self._copies[source, key]

    def _intrinsic(self, op: Operation) -> Register:
        name = op.attributes["callee"]
        bits = bits_of(op.result.type) if op.results else 32
        vectors = [value for value in op.operands if value.type.kind == "vector"]
        scalars = self.use_all([value for value in op.operands if value.type.kind != "vector"])
        if product := _PRODUCT.search(name):
            total = None if product[1] == "mul" else self.use(vectors.pop(), File.ACCUMULATOR)
            largest = max(m * k * n for _, m, k, n in self.context.generation.products)
            inputs = self.use_all(vectors, File.VECTOR) + scalars
            is_float, macs = ".bf." in name or "BFP" in name, bits // 32
            return self._accumulate(
                "vmac", inputs, total, bits, is_float, macs if ".bf." in name else largest
            )
        if _SUM.search(name):
            total, *others = self.use_all(vectors, File.ACCUMULATOR)
            return self._accumulate("vadd", others + scalars, total, bits, "float" in name)
        if name.endswith(".srs") or "accfloat.to." in name:
            slow = name.endswith((".srs", "bfp16ebs8"))
            latency = core.BLOCK_FLOAT_LATENCY if slow else core.MOVE_LATENCY
            return self._narrow(self.use(vectors[0], File.ACCUMULATOR), bits, latency)
        if _WIDENING.search(name):
            return self._widen(vectors[0], bits)
        if re.search(r"\.(concat|ext|set)\.", name) and vectors:
            return self.use(vectors[0])  # These only name a part of a register.
        return self.move(name.split(".")[2], self.use_all(vectors, File.VECTOR) + scalars, bits)
