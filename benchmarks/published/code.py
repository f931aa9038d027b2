"""Writes functions directly as generic ops, for the loops that Peano is known to have built."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from npuc.dialect.generic.tree import Block, Operation, Value, parse_type
from npuc.simulator.foreign.building import Builder

MEMORY = "memref<65536xi8>"


def vector(lanes: int | str, element: str) -> str:
    return f"vector<{lanes}x{element}>"


class Code(Builder):
    """A function of `memories` pointers that do not overlap, unless `aliased`, and some numbers."""

    def __init__(self, memories: int, numbers: int = 1, aliased: bool = False) -> None:
        super().__init__([], 0)
        self.memories = [Value(parse_type(MEMORY)) for _ in range(memories)]
        self.numbers = [Value(parse_type("index")) for _ in range(numbers)]
        marks = {"arg_attrs": [] if aliased else ["llvm.noalias"] * memories}
        body = Block([*self.memories, *self.numbers], self.operations)
        self.function = Operation("func.func", 0, [], [], marks, "", [[body]], [])
        self.least_trips: dict[Operation, int] = {}

    def finished(self) -> "Code":
        self.add("func.return", [])
        return self

    def index(self, number: int) -> Value:
        return self.constant(number, "index")

    def splat(self, type_: str) -> Value:
        return self.value("arith.constant", [], type_)

    def at(self, memory: Value, turn: Value, stride: Value | int) -> Value:
        stride = self.index(stride) if isinstance(stride, int) else stride
        return self.value("memref.view", [memory, self.arith("muli", turn, stride)], MEMORY)

    def load(self, place: Value, offset: int, type_: str) -> Value:
        name = "vector.load" if type_.startswith("vector") else "memref.load"
        return self.value(name, [place, self.index(offset)], type_)

    def store(self, place: Value, offset: int, value: Value) -> None:
        name = "vector.store" if value.type.kind == "vector" else "memref.store"
        self.add(name, [value, place, self.index(offset)])

    def call(self, intrinsic: str, type_: str, *operands: Value | int) -> Value:
        values = [self.constant(x) if isinstance(x, int) else x for x in operands]
        return self.value("func.call", values, type_, callee=f"llvm.aie.{intrinsic}")

    def moved(self, *operands: Value | int) -> Value:
        """Any one instruction of the move slot: a shuffle, a shift, a mask or an extreme."""
        assert isinstance(operands[0], Value)
        return self.call("vshuffle", operands[0].type.text, *operands)

    def widened(self, x: Value) -> Value:
        return self.call("v32bf16.to.v32accfloat", vector(x.type.count, "f32"), x)

    def narrowed(self, x: Value) -> Value:
        return self.call("v32accfloat.to.v32bf16", vector(x.type.count, "bf16"), x)

    def joined(self, low: Value, high: Value) -> Value:
        count = 2 * low.type.count
        whole = vector(count, low.type.element)
        return self.value("vector.shuffle", [low, high], whole, mask=list(range(count)))

    def block_floats(self, x: Value) -> Value:
        return self.call("v64accfloat.to.v64bfp16ebs8", vector(64, "i8"), x)

    def contract(self, left: Value, right: Value, total: Value) -> Value:
        return self.value("vector.contract", [left, right, total], total.type.text)

    @contextmanager
    def loop(
        self, count: Value | int, carried: Sequence[Value] = (), least: int = 0
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Gives the counter and a list of the carried values. After the loop it holds the results.

        `least` is the number of turns that the source promises in the loop's metadata.
        """
        count = self.index(count) if isinstance(count, int) else count
        bounds = [self.constant(n, count.type.text) for n in (0, 1)]
        loop = self.add("scf.for", [bounds[0], count, bounds[1], *carried])
        body = Block([Value(value.type) for value in (count, *carried)])
        loop.regions, loop.results = [[body]], [Value(value.type, loop) for value in carried]
        outer, self.operations, values = self.operations, body.operations, body.arguments[1:]
        yield body.arguments[0], values
        self.add("scf.yield", values)
        self.operations, values[:] = outer, loop.results
        self.least_trips.update({loop: least} if least else {})
