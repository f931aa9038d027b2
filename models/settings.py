"""A checkpoint's JSON files, read so that every complaint names the file and the key."""

import json
import math
from pathlib import Path
from typing import Any

from npuc.dialect.errors import NpuError


class Settings:
    """A JSON object. A key whose value is null counts as absent."""

    def __init__(self, values: dict[str, Any], source: Path | str, prefix: str = "") -> None:
        self.values, self.source, self._prefix = values, source, prefix

    @staticmethod
    def read(path: Path) -> "Settings":
        """Given bytes, `json` takes UTF-8 with or without a byte-order mark, and UTF-16."""
        try:
            values = json.loads(path.read_bytes())
        except OSError as error:
            raise NpuError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise NpuError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise NpuError(f"{path} must hold a JSON object, not a {type(values).__name__}")
        return Settings(values, path)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def error(self, key: str, complaint: str) -> NpuError:
        return NpuError(f"{self.source}: {self._prefix}{key} {complaint}")

    def section(self, key: str) -> "Settings":
        values = self._value(key, {})
        if not isinstance(values, dict):
            raise self._unexpected(key, "an object")
        return Settings(values, self.source, f"{self._prefix}{key}.")

    def flag(self, key: str, default: bool) -> bool:
        value = self._value(key, default)
        if value not in (False, True):
            raise self._unexpected(key, "true or false")
        return bool(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self._value(key, default)
        if type(value) not in (int, float) or not 0 < value < math.ldexp(1, 127):
            raise self._unexpected(key, "a positive number")
        return float(value)

    def positives(self, key: str, count: int) -> tuple[float, ...]:
        values = self._value(key, None)
        if not isinstance(values, list) or len(values) != count:
            raise self._unexpected(key, f"a list of {count} numbers")
        return tuple(
            Settings({key: each}, self.source, self._prefix).positive(key) for each in values
        )

    def count(self, key: str, default: int | None = None) -> int:
        value = self._value(key, default)
        if type(value) not in (int, float) or not 0 < value < 2**31 or value != int(value):
            raise self._unexpected(key, "a positive integer")
        return int(value)

    def integers(self, key: str) -> list[int]:
        """One integer, a list of them, or none."""
        value = self._value(key, [])
        values = value if isinstance(value, list) else [value]
        if any(type(each) is not int for each in values):
            raise self._unexpected(key, "an integer or a list of them")
        return values

    def refuse_unless(self, key: str, supported: tuple[Any, ...]) -> None:
        """The key must be absent, or have one of these values."""
        if self.get(key) is not None and self.get(key) not in supported:
            choices = " or ".join(map(_shown, supported))
            hint = f"; npuc supports {choices}" if choices else ""
            raise self.error(key, f"is {_shown(self.get(key))}, which is not supported{hint}")

    def _value(self, key: str, default: Any) -> Any:
        value = default if self.get(key) is None else self.get(key)
        if value is None:
            raise self.error(key, "is missing")
        return value

    def _unexpected(self, key: str, wanted: str) -> NpuError:
        return self.error(key, f"must be {wanted}, not {_shown(self.get(key))}")


def _shown(value: Any) -> str:
    text = json.dumps(value, default=repr)
    return text if len(text) <= 60 else f"{text[:57]}..."
