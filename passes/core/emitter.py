"""Functions under construction: their symbols, constants, casts and loops."""

from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from typing import TypeVar

from npuc.dialect.mlir import arith, func, ir, scf, vector
from npuc.dialect.target import Target
from npuc.dialect.vector_unit import ASSUME

_Result = TypeVar("_Result")


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def vector_of(lanes: int, element: ir.Type) -> ir.Type:
    return ir.VectorType.get([lanes], element)


def _after(value: ir.Value) -> ir.InsertionPoint:
    if isinstance(value.owner, ir.Block):
        return ir.InsertionPoint.at_block_begin(value.owner)
    return ir.InsertionPoint.after(value.owner)


class Library:
    """The functions of one core program. Each is emitted once, before its first caller."""

    def __init__(self, target: Target, insertion_point: ir.InsertionPoint) -> None:
        self.target = target
        self._insertion_point = insertion_point
        self._results: dict[str, Sequence[ir.Type]] = {}
        self._open: list[func.FuncOp] = []

    def declare(self, name: str, inputs: Sequence[ir.Type], outputs: Sequence[ir.Type]) -> None:
        if name not in self._results:
            self._add(name, inputs, outputs)

    def define(
        self,
        name: str,
        inputs: Sequence[ir.Type],
        outputs: Sequence[ir.Type],
        body: Callable[["Code"], Sequence[ir.Value]],
        public: bool = False,
    ) -> None:
        """mlir-aie moves a constant into a function if all callers give it, unless it is public."""
        if name in self._results:
            return
        function = self._add(name, inputs, outputs)
        if public:
            del function.attributes["sym_visibility"]
        block = function.add_entry_block()
        self._open.append(function)
        with ir.InsertionPoint(block):
            func.ReturnOp(list(body(Code(self, block))))
        self._open.pop()

    def call(self, name: str, arguments: Sequence[ir.Value]) -> ir.Value:
        """Call a function that has one result."""
        return self.call_for_all(name, arguments)[0]

    def call_for_all(self, name: str, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        return list(func.CallOp(list(self._results[name]), name, list(arguments)).results)

    def _add(self, name: str, inputs: Sequence[ir.Type], outputs: Sequence[ir.Type]) -> func.FuncOp:
        self._results[name] = outputs
        with ir.InsertionPoint(self._open[-1]) if self._open else self._insertion_point:
            return func.FuncOp(name, (list(inputs), list(outputs)), visibility="private")


class Code:
    """The body of one function. It shares constants and bit casts, to keep the IR short."""

    def __init__(self, library: Library, entry: ir.Block) -> None:
        self.library = library
        self.target = library.target
        self.arguments = list(entry.arguments)
        self.inlines = False  # Whether subroutines are spelt out, so that their work can overlap.
        self._entry = entry
        self._constants: dict[ir.Attribute, ir.Value] = {}
        self._positive: set[ir.Value] = set()
        self._casts: dict[tuple[ir.Value, ir.Type], ir.Value] = {}

    def constant(self, type_: ir.Type, value: float) -> ir.Value:
        """A scalar, or a vector with the value in every lane."""
        is_vector = isinstance(type_, ir.VectorType)
        element = type_.element_type if is_vector else type_
        kind = ir.FloatAttr if isinstance(element, ir.FloatType) else ir.IntegerAttr
        attribute = kind.get(element, value)
        if is_vector:
            attribute = ir.DenseElementsAttr.get_splat(type_, attribute)
        if attribute not in self._constants:
            with ir.InsertionPoint.at_block_begin(self._entry):
                self._constants[attribute] = arith.ConstantOp(type_, attribute).result
        return self._constants[attribute]

    def is_zero(self, value: ir.Value) -> bool:
        """Whether it is this function's constant vector of zeros."""
        element = value.type.element_type
        kind = ir.FloatAttr if isinstance(element, ir.FloatType) else ir.IntegerAttr
        zeros = ir.DenseElementsAttr.get_splat(value.type, kind.get(element, 0))
        return zeros in self._constants and self._constants[zeros] == value

    def index(self, value: int) -> ir.Value:
        return self.constant(ir.IndexType.get(), value)

    def bitcast(self, value: ir.Value, type_: ir.Type) -> ir.Value:
        """The same bits as another vector type. The cast stands where the value is defined."""
        if value.type == type_:
            return value
        if (value, type_) not in self._casts:
            with _after(value):
                self._casts[value, type_] = vector.bitcast(type_, value)
        return self._casts[value, type_]

    def assume_positive(self, value: ir.Value) -> None:
        """Tells LLVM so, where the value is defined."""
        if value not in self._positive:
            self._positive.add(value)
            self.library.declare(ASSUME, [integer(1)], [])
            with _after(value):
                zero = arith.constant(value.type, 0)
                self.library.call_for_all(
                    ASSUME, [arith.cmpi(arith.CmpIPredicate.sgt, value, zero)]
                )

    def intrinsic(self, name: str, result: ir.Type, *operands: ir.Value | int) -> ir.Value:
        """Call one of the target's intrinsics. Python integers become i32 constants."""
        return self.intrinsic_results(name, [result], *operands)[0]

    def intrinsic_results(
        self, name: str, results: Sequence[ir.Type], *operands: ir.Value | int
    ) -> list[ir.Value]:
        symbol = f"llvm.{self.target.architecture}.{name}"
        values = [self.constant(integer(32), x) if isinstance(x, int) else x for x in operands]
        self.library.declare(symbol, [value.type for value in values], results)
        return self.library.call_for_all(symbol, values)

    def in_step(
        self, function: Callable[..., _Result], *operands: Sequence[object]
    ) -> list[_Result]:
        """Like `map`, but the calls' ops take turns, so they overlap and share each constant."""
        if len(operands[0]) == 1:
            return list(map(function, *operands))
        results, chains = [], []
        for arguments in zip(*operands, strict=True):
            mark = ir.Operation.create("ub.poison", [integer(1)])
            results.append(function(*arguments))
            block = mark.block
            ops = list(block.operations)
            chains.append(ops[ops.index(mark) + 1 :])
            mark.erase()
        for op in chain.from_iterable(zip_longest(*chains)):
            if op is not None:
                block.append(op)
        return results

    def fold(
        self,
        count: ir.Value,
        initial: Sequence[ir.Value],
        step: Callable[[ir.Value, list[ir.Value]], Sequence[ir.Value]],
    ) -> list[ir.Value]:
        """A loop in which `step` takes the counter and the carried values, and gives the next."""
        loop = scf.ForOp(self.index(0), count, self.index(1), list(initial))
        with ir.InsertionPoint(loop.body):
            scf.YieldOp(list(step(loop.induction_variable, list(loop.inner_iter_args))))
        return list(loop.results)
