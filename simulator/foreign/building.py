"""Makes ops, for the few rewrites that the simulator does itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from npuc.dialect.generic.tree import Operation, Value, parse_type


@dataclass
class Builder:
    """Appends to `operations`. The new ops take the line of the one that they stand for."""

    operations: list[Operation]
    line: int

    def add(self, name: str, operands: Sequence[Value], **attributes: Any) -> Operation:
        op = Operation(name, self.line, list(operands), [], attributes, repr(attributes), [], [])
        self.operations.append(op)
        return op

    def value(self, name: str, operands: Sequence[Value], type_: str, **attributes: Any) -> Value:
        op = self.add(name, operands, **attributes)
        op.results = [Value(parse_type(type_), op)]
        return op.result

    def constant(self, number: int, type_: str = "i32") -> Value:
        return self.value("arith.constant", [], type_, value=number)

    def arith(self, name: str, left: Value, right: Value) -> Value:
        return self.value(f"arith.{name}", [left, right], left.type.text)

    def redefine(self, old: Value, new: Value) -> None:
        """Makes `old` the result of the op that gave `new`, which must have no uses."""
        assert new.owner is not None
        old.type, old.owner = new.type, new.owner
        new.owner.results = [old]
