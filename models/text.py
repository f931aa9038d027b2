"""Text to tokens and back: a checkpoint's tokenizer and its chat template."""

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from npuc.dialect.errors import NpuError
from npuc.dialect.text_files import read_text
from npuc.models.gguf_file import GgufFile
from npuc.models.gguf_tokenizer import read_gguf_tokenizer
from npuc.models.hub import Files, Source, gguf_path
from npuc.models.settings import Settings


class Tokenizer:
    """The tokenizer and chat template of a model's folder, GGUF file or Hugging Face name."""

    def __init__(self, source: Source) -> None:
        if (path := gguf_path(source)) is None:
            self._tokenizer, settings = _read(Files(source).folder)
        else:
            self._tokenizer, settings = read_gguf_tokenizer(GgufFile(path).keys)
        self._special = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        self.chat_template = _chat_template(settings.get("chat_template"))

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
        _check_messages(messages)
        # A template comes with a download, so it runs in the sandbox.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _Generation],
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


def _read(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    path = folder / "tokenizer.json"
    try:
        tokenizer = tokenizers.Tokenizer.from_str(read_text(path))
    except Exception as error:  # tokenizers raises the base class itself.
        raise NpuError(f"cannot read the tokenizer {path}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    settings: dict[str, Any] = {}
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        # As in transformers, the second wins only over a first of the older kind.
        if (folder / name).exists():
            values = Settings.read(folder / name).values
            given = {key: value for key, value in values.items() if value is not None}
            settings = given | settings if "added_tokens_decoder" in settings else settings | given
    if (path := folder / "chat_template.jinja").exists():
        settings["chat_template"] = read_text(path)
    return tokenizer, settings


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body).set_lineno(line)


def _check_messages(messages: object) -> None:
    """A template prints nothing for a key that is missing, and so would drop the message."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise NpuError(f"a chat is a list of messages, not {messages!r:.60}")
    for message in messages:
        has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not has_role or not ("content" in message or "tool_calls" in message):
            raise NpuError(f"a message has a role and a content, unlike {message!r:.60}")


def _chat_template(configured: Any) -> str | None:
    if isinstance(configured, list):
        named = (each for each in configured if isinstance(each, dict))
        configured = next((e.get("template") for e in named if e.get("name") == "default"), None)
    return configured if isinstance(configured, str) and configured else None


def _to_json(value: Any, **settings: Any) -> str:
    """Jinja's own filter escapes HTML, which a prompt must not."""
    return json.dumps(value, **{"ensure_ascii": False, **settings})


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
