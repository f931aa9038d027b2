"""Text as its tokens come, up to a stop string."""

from collections.abc import Sequence

import tokenizers

from npuc.dialect.errors import NpuError

_LOOK_BACK = 64  # Tokens.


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
        self._decoder = self._decoder_after(after)
        self._waiting: list[int] = []
        self.has_stopped = False

    def add(self, token: int) -> str:
        self._waiting.append(token)
        try:
            piece = self._decoder.step(self._tokenizer, token)
        except Exception:  # It has no class: a stray byte has spoilt the bytes given before it.
            piece, self._decoder = (
                self._tokenizer.decode(self._waiting),
                self._decoder_after([token]),
            )
        if piece:
            self._waiting.clear()
        return self._released(piece or "", is_last=False)

    def finish(self) -> str:
        return self._released(self._tokenizer.decode(self._waiting), is_last=True)

    def _decoder_after(self, tokens: Sequence[int]) -> tokenizers.decoders.DecodeStream:
        """After text that ends inside a character, the decoder would give that text again."""
        last = list(tokens[-_LOOK_BACK:])
        while self._tokenizer.decode(last).endswith("\N{REPLACEMENT CHARACTER}"):
            last.pop()
        return tokenizers.decoders.DecodeStream(last, skip_special_tokens=True)

    def _released(self, piece: str, is_last: bool) -> str:
        text = "" if self.has_stopped else self._held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        begun = (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in self._stops))
        end = len(text) if is_last else next(begun, len(text))
        self._held = text[end:]
        return text[:end]
