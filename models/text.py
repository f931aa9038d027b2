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
from npuc.models.gguf_file import opened
from npuc.models.gguf_tokenizer import read_gguf_tokenizer
from npuc.models.hub import Files, Source, gguf_path
from npuc.models.settings import Settings
from npuc.models.text_stream import TextStream


class Tokenizer:
    """The tokenizer and chat template of a model's folder, GGUF file or Hugging Face name."""

    def __init__(self, source: Source) -> None:
        if (path := gguf_path(source)) is None:
            self._tokenizer, settings = _read(Files(source).folder)
        else:
            self._tokenizer, settings = read_gguf_tokenizer(opened(path).keys)
        self._special = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        self.chat_template = _chat_template(settings.get("chat_template"), "default")
        self._tool_template = _chat_template(settings.get("chat_template"), "tool_use")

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

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[int]:
        """The tokens of a conversation, up to the start of the assistant's next turn.

        `tools` are JSON schemas of functions, in OpenAI's form.
        """
        template = (tools and self._tool_template) or self.chat_template
        if template is None:
            raise NpuError("this model has no chat template")
        _check_messages(messages)
        text = self._rendered(template, messages, tools or None)
        if tools and text == self._rendered(template, messages, None):
            raise NpuError("this model's chat template does not take tools")
        return self.encode(text, add_special_tokens=False)

    def _rendered(self, template: str, messages: object, tools: object) -> str:
        # A template comes with a download, so it runs in the sandbox.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _Generation],
        )
        environment.filters["tojson"] = _to_json
        try:
            return environment.from_string(template).render(
                messages=messages,
                add_generation_prompt=True,
                tools=tools,
                documents=None,
                raise_exception=_refuse,
                strftime_now=datetime.datetime.now().strftime,
                **self._special,
            )
        except Exception as error:  # A template's expressions can raise anything.
            raise NpuError(f"the model's chat template failed: {error}") from None

    def decode(self, ids: Iterable[int]) -> str:
        """The text of tokens, less the special ones."""
        return str(self._tokenizer.decode(list(ids)))

    def spelling(self, token: int) -> str:
        """The text of one token, special or not, with its space if it starts a word."""
        once, twice = (
            self._tokenizer.decode([token] * n, skip_special_tokens=False) for n in (1, 2)
        )
        return str(twice[len(once) :] or once)

    def stream(
        self, ids: Iterable[int], after: Sequence[int] = (), stop: str | Sequence[str] = ()
    ) -> Iterator[str]:
        """Pieces of text as the tokens come. They continue `after`, and end before a `stop`."""
        text = self.text_stream(after, stop)
        for token in ids:
            if piece := text.add(token):
                yield piece
            if text.has_stopped:
                return
        if rest := text.finish():
            yield rest

    def text_stream(self, after: Sequence[int] = (), stop: str | Sequence[str] = ()) -> TextStream:
        """As `stream`, for tokens that are handed to it one at a time."""
        return TextStream(self._tokenizer, after, stop)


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


def _chat_template(configured: Any, name: str) -> str | None:
    if isinstance(configured, list):
        named = (each for each in configured if isinstance(each, dict))
        configured = next((e.get("template") for e in named if e.get("name") == name), None)
    return configured if isinstance(configured, str) and configured else None


def _to_json(value: Any, **settings: Any) -> str:
    """Jinja's own filter escapes HTML, which a prompt must not."""
    return json.dumps(value, **{"ensure_ascii": False, **settings})


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
