"""Translates a subset of Python to LLVM IR.

The subset: annotated module-level functions; assignment, `if`, `while`, `for` over a `range` or a
`Chain`, `break`, `continue` and `return`; arithmetic, comparisons, `and`, `or`, `not`, `min` and
`max`; fields and elements of the classes in `records`; calls of other such functions and of
primitives; and global integers, which are constants. Every value is a signed 64-bit integer, and
`//` and `%` are for operands that are not negative. mypy checks the types; here they only say how
memory is laid out.
"""

import ast
import ctypes
import inspect
import sys
import typing
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir

from npuc.simulator.native.primitives import I1, I64, POINTER, Primitive
from npuc.simulator.native.records import FIELD_BYTES, Pointer, Table, field_offset, field_types

Function = Callable[..., Any]

_INLINED_STATEMENTS = 5
_ARITHMETIC = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "udiv",
    ast.Mod: "urem",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.BitXor: "xor",
    ast.LShift: "shl",
    ast.RShift: "ashr",
}
_COMPARISONS = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}


class _Typed(NamedTuple):
    value: Any
    type: Any = int


class _Place(NamedTuple):
    """Something that can be assigned to."""

    pointer: Any
    type: Any
    storage: Any = I64


@cache
def _definitions(module: str) -> dict[str, ast.FunctionDef]:
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


def translate(entries: Iterable[Function]) -> Any:
    """A module that exports `entries` by their names, and holds all that they call."""
    module = ir.Module()
    declared: dict[Function, Any] = {}
    pending: list[Function] = []

    def declare(function: Function, exported: bool = False) -> Any:
        if function not in declared:
            signature = ir.FunctionType(I64, [I64] * function.__code__.co_argcount)
            name = function.__name__ if exported else f"{function.__module__}.{function.__name__}"
            declared[function] = ir.Function(module, signature, name)
            declared[function].linkage = "" if exported else "internal"
            declared[function].attributes.add("nounwind")
            pending.append(function)
        return declared[function]

    for entry in entries:
        declare(entry, exported=True)
    while pending:
        _Body(pending.pop(), declare).emit()
    return module


class _Body:
    """Emits one function."""

    def __init__(self, function: Function, declare: Callable[[Function], Any]) -> None:
        self.function, self.declare = function, declare
        self.native = declare(function)
        self.prologue = ir.IRBuilder(self.native.append_basic_block())
        self.builder = ir.IRBuilder(self.native.append_basic_block())
        self.variables: dict[str, _Place] = {}
        self.loops: list[tuple[Any, Any]] = []  # Where `continue` and `break` go.

    def emit(self) -> None:
        node = _definitions(self.function.__module__)[self.function.__name__]
        start, hints = self.builder.block, _hints(self.function)
        for parameter, value in zip(node.args.args, self.native.args, strict=True):
            self.store(self.variable(parameter.arg, hints[parameter.arg]), value)
        self.statements(node.body)
        self.builder.ret(I64(0))
        self.prologue.branch(start)
        if len(node.body) <= _INLINED_STATEMENTS and self.native.linkage == "internal":
            self.native.attributes.add("alwaysinline")

    def unsupported(self, node: ast.stmt | ast.expr) -> SyntaxError:
        where = f"{self.function.__module__}:{node.lineno}"
        return SyntaxError(f"{where}: native code cannot hold `{ast.unparse(node)}`")

    def variable(self, name: str, type_: Any) -> _Place:
        if name not in self.variables:
            self.variables[name] = _Place(self.prologue.alloca(I64), type_)
        return self.variables[name]

    def load(self, place: _Place) -> _Typed:
        value = self.builder.load(place.pointer, typ=place.storage, align=1)
        return _Typed(self.builder.zext(value, I64), place.type)

    def store(self, place: _Place, value: Any) -> None:
        self.builder.store(self.builder.trunc(value, place.storage), place.pointer, align=1)

    def blocks(self, count: int) -> list[Any]:
        return [self.native.append_basic_block() for _ in range(count)]

    def jump(self, target: Any, then: Any = None) -> None:
        """Ends the current block, and goes on in `then`, or in a block that nothing reaches."""
        self.builder.branch(target)
        self.builder.position_at_end(then or self.native.append_basic_block())

    def statements(self, nodes: list[ast.stmt]) -> None:
        for node in nodes:
            self.statement(node)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(ast.Constant()) | ast.Pass():
                pass
            case ast.Expr(value):
                self.expression(value)
            case ast.Assign([ast.Name(name)], value):
                result = self.expression(value)
                self.store(self.variable(name, result.type), result.value)
            case ast.Assign([target], value):
                result = self.expression(value)
                self.store(self.place(target), result.value)
            case ast.AugAssign(target, operator, value):
                place, operation = self.place(target), _ARITHMETIC[type(operator)]
                operands = self.load(place).value, self.expression(value).value
                self.store(place, getattr(self.builder, operation)(*operands))
            case ast.If(test, body, otherwise):
                yes, no, after = self.blocks(3)
                self.branch(test, yes, no)
                self.statements(body)
                self.jump(after, no)
                self.statements(otherwise)
                self.jump(after, after)
            case ast.While(test, body, []):
                self.loop(lambda: self.condition(test), body)
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), bounds), body, []):
                self.count(name, [self.expression(bound).value for bound in bounds], body)
            case ast.For(ast.Name(name), chain, body, []):
                self.follow(name, self.expression(chain), body)
            case ast.Continue():
                self.jump(self.loops[-1][0])
            case ast.Break():
                self.jump(self.loops[-1][1])
            case ast.Return(value):
                self.builder.ret(self.expression(value).value if value else I64(0))
                self.builder.position_at_end(self.native.append_basic_block())
            case _:
                raise self.unsupported(node)

    def branch(self, test: ast.expr, yes: Any, no: Any) -> None:
        self.builder.cbranch(self.condition(test), yes, no)
        self.builder.position_at_end(yes)

    def loop(self, proceed: Callable[[], Any], body: list[ast.stmt]) -> None:
        head, inside, after = self.blocks(3)
        self.jump(head, head)
        self.builder.cbranch(proceed(), inside, after)
        self.builder.position_at_end(inside)
        self.loops.append((head, after))
        self.statements(body)
        self.loops.pop()
        self.jump(head, after)

    def cursor(self, start: Any, step: Any) -> Callable[[], Any]:
        """A hidden variable. Calling the result emits code that gives its value and steps it."""
        place = _Place(self.prologue.alloca(I64), int)
        self.store(place, start)

        def advance() -> Any:
            value = self.load(place).value
            self.store(place, self.builder.add(value, step))
            return value

        return advance

    def count(self, name: str, bounds: list[Any], body: list[ast.stmt]) -> None:
        start, stop, step = [I64(0), *bounds, I64(1)] if len(bounds) == 1 else [*bounds, I64(1)][:3]
        advance = self.cursor(start, step)

        def proceed() -> Any:
            value = advance()
            self.store(self.variable(name, int), value)
            return self.builder.icmp_signed("<", value, stop)

        self.loop(proceed, body)

    def follow(self, name: str, chain: _Typed, body: list[ast.stmt]) -> None:
        advance = self.cursor(chain.value, I64(FIELD_BYTES))

        def proceed() -> Any:
            item = self.builder.load(self.builder.inttoptr(advance(), POINTER), typ=I64)
            self.store(self.variable(name, typing.get_args(chain.type)[0]), item)
            return self.builder.icmp_signed("!=", item, I64(0))

        self.loop(proceed, body)

    def offset(self, base: Any, index: Any, size: int) -> Any:
        return self.builder.add(base, self.builder.mul(index, I64(size)))

    def place(self, node: ast.expr) -> _Place:
        match node:
            case ast.Name(name):
                return self.variables[name]
            case ast.Attribute(record, name):
                base = self.expression(record)
                address = self.builder.add(base.value, I64(field_offset(base.type, name)))
                return _Place(self.builder.inttoptr(address, POINTER), field_types(base.type)[name])
            case ast.Subscript(array, index):
                return self.element(self.expression(array), self.expression(index).value)
        raise self.unsupported(node)

    def element(self, array: _Typed, index: Any) -> _Place:
        size = ctypes.sizeof(array.type.ITEM)
        pointer = self.builder.inttoptr(self.offset(array.value, index, size), POINTER)
        return _Place(pointer, int, ir.IntType(8 * size))

    def global_value(self, node: ast.expr) -> Any:
        """What a name, or a dotted name, means outside the function. None for any other node."""
        if isinstance(node, ast.Name) and node.id not in self.variables:
            return self.function.__globals__[node.id]
        if isinstance(node, ast.Attribute) and (owner := self.global_value(node.value)) is not None:
            return getattr(owner, node.attr)
        return None

    def condition(self, node: ast.expr) -> Any:
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return self.builder.not_(self.condition(operand))
            case ast.Compare(left, [operator], [right]):
                operands = self.expression(left).value, self.expression(right).value
                return self.builder.icmp_signed(_COMPARISONS[type(operator)], *operands)
            case ast.BoolOp(operator, [*leading, last]):
                decided, incoming = self.native.append_basic_block(), []
                for operand in leading:
                    value, more = self.condition(operand), self.native.append_basic_block()
                    incoming.append((I1(isinstance(operator, ast.Or)), self.builder.block))
                    targets = (decided, more) if isinstance(operator, ast.Or) else (more, decided)
                    self.builder.cbranch(value, *targets)
                    self.builder.position_at_end(more)
                incoming.append((self.condition(last), self.builder.block))
                self.jump(decided, decided)
                result = self.builder.phi(I1)
                for value, block in incoming:
                    result.add_incoming(value, block)
                return result
        return self.builder.icmp_signed("!=", self.expression(node).value, I64(0))

    def expression(self, node: ast.expr) -> _Typed:
        if isinstance(constant := self.global_value(node), int):
            return _Typed(I64(int(constant)))
        match node:
            case ast.Constant(int(value)):
                return _Typed(I64(int(value)))
            case ast.Attribute(pointer, "address"):
                return _Typed(self.expression(pointer).value)
            case ast.Name() | ast.Attribute():
                return self.load(self.place(node))
            case ast.Subscript(array, index):
                base, position = self.expression(array), self.expression(index).value
                if typing.get_origin(base.type) is not Table:
                    return self.load(self.element(base, position))
                (record,) = typing.get_args(base.type)
                return _Typed(self.offset(base.value, position, record.SIZE), record)
            case ast.BinOp(left, operator, right):
                operands = self.expression(left).value, self.expression(right).value
                return _Typed(getattr(self.builder, _ARITHMETIC[type(operator)])(*operands))
            case ast.UnaryOp(ast.USub(), operand):
                return _Typed(self.builder.neg(self.expression(operand).value))
            case ast.UnaryOp(ast.Invert(), operand):
                return _Typed(self.builder.not_(self.expression(operand).value))
            case ast.Compare(_, [_], _) | ast.BoolOp() | ast.UnaryOp(ast.Not()):
                return _Typed(self.builder.zext(self.condition(node), I64))
            case ast.IfExp(test, yes, no):
                return self.choose(test, yes, no)
            case ast.Call(callee, arguments, []):
                return self.call(callee, [self.expression(value).value for value in arguments])
        raise self.unsupported(node)

    def choose(self, test: ast.expr, first: ast.expr, second: ast.expr) -> _Typed:
        yes, no, after = self.blocks(3)
        result = self.prologue.alloca(I64)
        self.branch(test, yes, no)
        for node, following in ((first, no), (second, after)):
            chosen = self.expression(node)
            self.builder.store(chosen.value, result)
            self.jump(after, following)
        return self.load(_Place(result, chosen.type))

    def call(self, callee: ast.expr, arguments: list[Any]) -> _Typed:
        match callee:
            case ast.Name("min" | "max" as name):
                first = self.builder.icmp_signed("<" if name == "min" else ">", *arguments)
                return _Typed(self.builder.select(first, *arguments))
            case ast.Attribute(array, "at"):
                base = self.expression(array)
                size = ctypes.sizeof(base.type.ITEM)
                return _Typed(self.offset(base.value, arguments[0], size), base.type)
        target = self.global_value(callee)
        if isinstance(target, Primitive):
            return _Typed(target.emit(self.builder, *arguments))
        if isinstance(target, type) and issubclass(target, Pointer):
            return _Typed(arguments[0], target)
        if inspect.isfunction(target):
            result = self.builder.call(self.declare(target), arguments)
            return _Typed(result, _hints(target)["return"])
        raise self.unsupported(callee)


@cache
def _hints(function: Function) -> dict[str, Any]:
    return typing.get_type_hints(function)
