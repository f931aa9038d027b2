"""Tests diagnostics as MLIR's tools do, against comments in the input.

`expected-error {{text}}` expects an error on its own line whose message holds the text. `@+N`,
`@-N`, `@below` or `@above` before the braces name another line. Compilation stops at its first
error, so an input expects at most one.
"""

import re

from npuc.dialect.errors import NpuError, SourceLocation

_EXPECTED = re.compile(r"(?://|#) *expected-error *(?:@([+-]\d{1,9}|below|above))? *\{\{(.*)\}\}")
_NEARBY = {None: "0", "below": "+1", "above": "-1"}


def check_expectations(text: str, file: str, error: NpuError | None) -> None:
    """Raise unless `error`, or its absence, is what the comments in `text` expect."""
    unexpected = error
    for number, line in enumerate(text.split("\n"), 1):
        if (match := _EXPECTED.search(line)) is None:
            continue
        place, fragment = number + int(_NEARBY.get(match[1], match[1])), match[2]
        location = unexpected.location if unexpected else None
        if (
            not unexpected
            or fragment not in unexpected.message
            or (location and location.line != place)
        ):
            found = f"there was: {error}" if error else "there was none"
            message = f'expected an error with "{fragment}" on line {place}, but {found}'
            raise NpuError(message, SourceLocation(file, number, match.start() + 1))
        unexpected = None
    if unexpected is not None:
        raise NpuError(f"unexpected error: {unexpected.message}", unexpected.location)
