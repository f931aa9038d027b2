"""Text to tokens and back: a checkpoint's tokenizer and its chat template."""

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from npuc.dialect.errors import NpuError
from npuc.models.hub import Files, Source
from npuc.models.settings import Settings


class Tokenizer:
    """The `tokenizer.json` and chat template of a model's folder or Hugging Face name."""

    def __init__(self, source: Source) -> None:
        folder = Files(source).folder
        path = folder / "tokenizer.json"
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # tokenizers raises the base class itself.
            raise NpuError(f"cannot read the tokenizer {path}: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (folder / name).exists():
                values = Settings.read(folder / name).values
                settings |= {key: value for key, value in values.items() if value is not None}
        self._special = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        self.chat_template = _chat_template(folder, settings.get("chat_template"))

    @property
    def end_token(self) -> int | None:
        """The token that ends a turn. A model's own configuration does not always list it."""
        text = self._special.get("eos_token")
        return self._tokenizer.token_to_id(text) if isinstance(text, str) else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The tokens of plain text, after the begin-of-text token if the model has one."""
        try:
            text.encode()
        except (UnicodeError, AttributeError) as error:
            raise NpuError(f"the prompt is not valid text: {error}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The tokens of a conversation, up to the start of the assistant's next turn."""
        if self.chat_template is None:
            raise NpuError("this model has no chat template")
        # A template comes with a download, so it runs in the sandbox.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        try:
            text = environment.from_string(self.chat_template).render(
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
                raise_exception=_refuse,
                strftime_now=datetime.datetime.now().strftime,
                **self._special,
            )
        except Exception as error:  # A template's expressions can raise anything.
            raise NpuError(f"the model's chat template failed: {error}") from None
        return self.encode(text, add_special_tokens=False)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of tokens, less the special ones."""
        return str(self._tokenizer.decode(list(ids)))

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Pieces of text as the tokens come. A character of several tokens waits for its last.

        `after` is the text that they continue, which decides whether the first starts a word.
        """
        decoder = tokenizers.decoders.DecodeStream(list(after), skip_special_tokens=True)
        waiting: list[int] = []
        for token in ids:
            waiting.append(token)
            if piece := decoder.step(self._tokenizer, token):
                waiting.clear()
                yield piece
        if rest := self.decode(waiting):
            yield rest


def _chat_template(folder: Path, configured: Any) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8-sig", errors="replace")
    if isinstance(configured, list):
        named = (each for each in configured if isinstance(each, dict))
        configured = next((e.get("template") for e in named if e.get("name") == "default"), None)
    return configured if isinstance(configured, str) and configured else None


def _to_json(value: Any, **settings: Any) -> str:
    """Jinja's own filter escapes HTML, which a prompt must not."""
    return json.dumps(value, **{"ensure_ascii": False, **settings})


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
