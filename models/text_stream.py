"""Text as its tokens come, up to a stop string."""

from collections.abc import Sequence

import tokenizers

from npuc.dialect.errors import NpuError


class TextStream:
    """A character of several tokens waits for its last, and so does what may begin a stop string.

    `after` is the text that the tokens continue, which decides whether the first starts a word.
    """

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, after: Sequence[int], stop: str | Sequence[str]
    ) -> None:
        self._stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(each, str) and each for each in self._stops):
            raise NpuError(f"a stop string is text that is not empty, unlike {stop!r:.60}")
        self._tokenizer, self._held = tokenizer, ""
        self._decoder = tokenizers.decoders.DecodeStream(list(after), skip_special_tokens=True)
        self._waiting: list[int] = []
        self.has_stopped = False

    def add(self, token: int) -> str:
        self._waiting.append(token)
        if piece := self._decoder.step(self._tokenizer, token):
            self._waiting.clear()
        return self._released(piece or "", is_last=False)

    def finish(self) -> str:
        return self._released(self._tokenizer.decode(self._waiting), is_last=True)

    def _released(self, piece: str, is_last: bool) -> str:
        text = "" if self.has_stopped else self._held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        begun = (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in self._stops))
        end = len(text) if is_last else next(begun, len(text))
        self._held = text[end:]
        return text[:end]
