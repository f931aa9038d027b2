"""Checks of what users pass to a model."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any

from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError

Tokens = Sequence[int] | Array


def checked_tokens(ids: Any, vocabulary: int) -> list[int]:
    listed = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(listed, Sequence) or isinstance(listed, str | bytes):
        raise NpuError(f"a prompt is a list of token ids, not of type {type(ids).__name__}")
    if not listed:
        raise NpuError("the prompt is empty; it needs at least one token")
    tokens = [each.tolist() if hasattr(each, "tolist") else each for each in listed]
    for token in tokens:
        if type(token) is not int:
            raise NpuError(f"a token id is an integer, not {token!r:.60}")
        if not 0 <= token < vocabulary:
            raise NpuError(f"the token id {token} is out of range for a vocabulary of {vocabulary}")
    return tokens


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise NpuError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_count(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise NpuError(f"{name} must be an integer from {least} up, not {value!r}")
    if int(value) > most:
        raise NpuError(f"{name} can be at most {most}, not {value}")
