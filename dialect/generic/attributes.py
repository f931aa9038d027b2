"""Attributes as Python values: numbers, strings, tuples, dicts and `Dense`.

A symbol becomes its name. A dialect's attribute with named parameters becomes a dict of them, and
any other attribute stays text.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from npuc.dialect.generic.tree import Type, parse_type

_FLOATS: dict[str, Any] = {
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
}
_PUNCTUATION = re.compile(r'"(?:[^"\\]|\\.)*"|->|[<>\[\](){},]')
_NUMBER = re.compile(r"(-?(?:0x[0-9A-Fa-f]+|\d+(?:\.\d*(?:[eE][-+]?\d+)?)?))(?:\s*:\s*(\w+))?")
_DENSE = re.compile(r"dense<(.*?)>\s*:\s*(\w+<.*>)", re.S)
_PARAMETERS = re.compile(r"#[\w.]+<\s*(?:\w+\s+)?(\w+\s*=.*)>", re.S)


@dataclass(frozen=True)
class Dense:
    """Constant elements, or one float, as unsigned bit patterns: NaNs keep their payloads."""

    type: Type
    patterns: tuple[int, ...]

    def to_bytes(self) -> bytes:
        return np.array(self.patterns, f"<u{self.type.element_bytes}").tobytes()


def split_list(text: str) -> list[str]:
    """Cuts at the commas that stand outside all brackets and strings."""
    parts, depth, start = [], 0, 0
    for mark in _PUNCTUATION.finditer(text):
        if mark[0] in "<[({":
            depth += 1
        elif mark[0] in ">])}":
            depth -= 1
        elif mark[0] == "," and depth == 0:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    last = text[start:].strip()
    return [*parts, last] if last else parts


@lru_cache(maxsize=4096)
def parse_entries(text: str) -> dict[str, Any]:
    """The inside of a dictionary. The result is shared, so nobody may change it."""
    entries = (entry.partition("=") for entry in split_list(text))
    return {
        name.strip().strip('"'): _attribute(value.strip()) if equals else True
        for name, equals, value in entries
    }


def _attribute(text: str) -> Any:
    if text in ("true", "false"):
        return text == "true"
    if text.startswith(('"', "@")):
        return text.removeprefix("@").strip('"')
    if text.startswith("["):
        return tuple(_attribute(item) for item in split_list(text[1:-1]))
    if text.startswith("{"):
        return parse_entries(text[1:-1])
    if text.startswith("array<"):
        return tuple(_attribute(item) for item in split_list(text[:-1].partition(":")[2]))
    if number := _NUMBER.fullmatch(text):
        type_ = parse_type(number[2] or ("f64" if "." in text else "i64"))
        return Dense(type_, (_pattern(number[1], type_),)) if type_.is_float else int(number[1], 0)
    if dense := _DENSE.fullmatch(text):
        return _dense(dense[1].strip(), parse_type(dense[2]))
    if parameters := _PARAMETERS.fullmatch(text):
        return parse_entries(parameters[1])
    return text


def _dense(text: str, type_: Type) -> Dense:
    if text.startswith('"'):
        raw = bytes.fromhex(text.strip('"').removeprefix("0x"))
        patterns = np.frombuffer(raw, f"<u{type_.element_bytes}").tolist()
    else:
        patterns = [_pattern(item, type_) for item in re.findall(r"[^\s\[\],]+", text)]
    if len(patterns) == 1:
        patterns *= type_.count
    if len(patterns) != type_.count:
        raise ValueError(f"{len(patterns)} elements do not fill {type_}")
    return Dense(type_, tuple(patterns))


def _pattern(text: str, type_: Type) -> int:
    if text in ("true", "false"):
        return int(text == "true")
    if type_.is_float and "x" not in text:
        number = np.array(float(text)).astype(_FLOATS[type_.element])
        return int(number.view(f"u{type_.element_bytes}"))
    return int(text, 0) % (1 << type_.bits)
