"""Operations, values and types."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, Literal

from npuc.dialect.rounding import ceil_div

DYNAMIC = -(2**63)  # In a list of static numbers, the place of an operand.
FLOAT_BITS = {"bf16": 16, "f16": 16, "f32": 32, "f64": 64}

_SHAPED = re.compile(r"(vector|memref|tensor)<((?:(?:\d+|\?)x)*)(\w+)(?:,\s*(.*))?>", re.S)
_STRIDED = re.compile(r"strided<\[([^\]]*)\]")
_SCALAR = re.compile(r"[su]?i[1-9]\d*|index|bf16|f16|f32|f64")


@dataclass(frozen=True)
class Type:
    """A type. None in `shape` or `strides` is a dynamic number."""

    text: str
    kind: Literal["scalar", "vector", "memref", "tensor", "other"]
    element: str = ""
    shape: tuple[int | None, ...] = ()
    strides: tuple[int | None, ...] | None = None  # Only if the layout gives them.

    @property
    def is_float(self) -> bool:
        return self.element in FLOAT_BITS

    @property
    def bits(self) -> int:
        """Of one element."""
        if self.is_float:
            return FLOAT_BITS[self.element]
        return 64 if self.element == "index" else int(self.element.lstrip("sui"))

    @property
    def element_bytes(self) -> int:
        return ceil_div(self.bits, 8)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, with 0 for what is dynamic."""
        return tuple(size or 0 for size in self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @property
    def bytes(self) -> int:
        return self.count * self.element_bytes

    def __str__(self) -> str:
        return self.text


def _numbers(texts: list[str]) -> tuple[int | None, ...]:
    return tuple(None if text.strip() == "?" else int(text) for text in texts if text.strip())


@lru_cache(maxsize=4096)
def parse_type(text: str) -> Type:
    if _SCALAR.fullmatch(text):
        return Type(text, "scalar", text)
    shaped = _SHAPED.fullmatch(text)
    if not shaped or not _SCALAR.fullmatch(shaped[3]) or "affine_map" in text or "#map" in text:
        return Type(text, "other")
    layout = _STRIDED.match(shaped[4] or "")
    strides = _numbers(layout[1].split(",")) if layout else None
    kind: Any = shaped[1]
    return Type(text, kind, shaped[3], _numbers(shaped[2].split("x")), strides)


@dataclass(eq=False, slots=True)
class Value:
    """The result of `owner`, or a block's argument if there is none."""

    type: Type
    owner: Operation | None = None

    @property
    def constant(self) -> int | None:
        """The value of an integer constant."""
        if self.owner is None or self.owner.name != "arith.constant":
            return None
        value = self.owner.attributes.get("value")
        return int(value) if isinstance(value, int) else None


@dataclass(eq=False, slots=True)
class Block:
    arguments: list[Value] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)


Region = list[Block]


@dataclass(eq=False, slots=True, repr=False)
class Operation:
    """An op. `attributes` holds its properties too, and `attribute_text` both as written."""

    name: str
    line: int
    operands: list[Value]
    results: list[Value]
    attributes: dict[str, Any]
    attribute_text: str
    regions: list[Region]
    successors: list[Block]

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def body(self) -> list[Operation]:
        """The ops of the first block."""
        return self.regions[0][0].operations if self.regions and self.regions[0] else []

    def walk(self) -> Iterator[Operation]:
        """This op and all inside it, in the order of the text."""
        pending = [self]
        while pending:
            op = pending.pop()
            yield op
            for region in reversed(op.regions):
                for block in reversed(region):
                    pending.extend(reversed(block.operations))

    def segments(self) -> list[list[Value]]:
        """The operands in their variadic groups."""
        bounds = [0, *accumulate(self.attributes["operandSegmentSizes"])]
        if bounds[-1] != len(self.operands) or bounds != sorted(bounds):
            raise ValueError("operandSegmentSizes does not match the operands")
        return [self.operands[start:stop] for start, stop in pairwise(bounds)]

    def __repr__(self) -> str:
        return f"<{self.name} at line {self.line}>"
