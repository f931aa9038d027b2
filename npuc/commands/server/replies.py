"""An answer in the forms of OpenAI's two routes, whole or as chunks."""

import json
import re
import time
import uuid
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from npuc.models import Choice, Tokenizer
from npuc.models.generation import Generation

Json = dict[str, Any]


class Piece(NamedTuple):
    """Only the last has a reason."""

    text: str
    choices: Sequence[Choice]
    reason: str | None = None


class Reply:
    """Of /v1/completions."""

    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(self, model: str, tokenizer: Tokenizer, has_logprobs: bool) -> None:
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._tokenizer, self._has_logprobs, self._offset = tokenizer, has_logprobs, 0

    def whole(self, piece: Piece, generation: Generation, count: int) -> Json:
        choices = [self._choice(piece, False)]
        return self._head | {
            "object": self.kinds[0],
            "choices": choices,
            "usage": _usage(generation, count),
        }

    def chunk(self, piece: Piece) -> Json:
        return self._head | {"object": self.kinds[1], "choices": [self._choice(piece, True)]}

    def usage_chunk(self, generation: Generation, count: int) -> Json:
        return self._head | {
            "object": self.kinds[1],
            "choices": [],
            "usage": _usage(generation, count),
        }

    def _choice(self, piece: Piece, streamed: bool) -> Json:
        logprobs = self._logprobs(piece.choices) if self._has_logprobs else None
        common = {"index": 0, "logprobs": logprobs, "finish_reason": piece.reason}
        return common | self._content(piece, streamed)

    def _content(self, piece: Piece, streamed: bool) -> Json:
        return {"text": piece.text}

    def _logprobs(self, choices: Sequence[Choice]) -> Json:
        spell, offsets = self._tokenizer.spelling, []
        for choice in choices:
            offsets.append(self._offset)
            self._offset += len(spell(choice.token))
        return {
            "tokens": [spell(choice.token) for choice in choices],
            "token_logprobs": [choice.logprob for choice in choices],
            "top_logprobs": [{spell(t): p for t, p in c.likeliest[::-1]} for c in choices],
            "text_offset": offsets,
        }


class ChatReply(Reply):
    """Of /v1/chat/completions. With `tools`, the text has to come as one piece."""

    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    tools: Collection[str] = ()
    _has_begun = False

    def _content(self, piece: Piece, streamed: bool) -> Json:
        message: Json = {"content": piece.text} | ({} if self._has_begun else {"role": "assistant"})
        self._has_begun, (rest, calls) = True, tool_calls(piece.text, self.tools)
        if calls:
            calls = [call | {"index": n} for n, call in enumerate(calls)] if streamed else calls
            message |= {"content": rest or None, "tool_calls": calls}
        reason = {"finish_reason": "tool_calls"} if calls and piece.reason == "stop" else {}
        return {"delta" if streamed else "message": message} | reason

    def _logprobs(self, choices: Sequence[Choice]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            text = self._tokenizer.spelling(token)
            return {
                "token": text,
                "logprob": logprob,
                "bytes": None if "\ufffd" in text else list(text.encode()),
            }

        entries = (
            entry(*c[:2]) | {"top_logprobs": [entry(*x) for x in c.likeliest]} for c in choices
        )
        return {"content": list(entries)}


def tool_calls(text: str, names: Collection[str]) -> tuple[str, list[Json]]:
    """The text without its calls, and those. Each is JSON: in <tool_call> tags, or alone."""
    rest, *tagged = re.split("</?tool_call>", text)
    calls = []
    for part in filter(str.strip, tagged[::2] or [text]) if names else ():
        try:
            found = json.loads(part)
            for call in found if isinstance(found, list) else [found]:
                arguments = call["arguments" if "arguments" in call else "parameters"]
                if call["name"] not in names:
                    return text, []
                function = {"name": call["name"], "arguments": json.dumps(arguments)}
                calls.append({"id": uuid.uuid4().hex[:9], "type": "function", "function": function})
        except (ValueError, LookupError, TypeError, RecursionError):
            return text, []
    return "".join([rest, *tagged[1::2]]).strip() if tagged else "", calls


def _usage(generation: Generation, count: int) -> Json:
    return {
        "prompt_tokens": len(generation.prompt),
        "completion_tokens": count,
        "total_tokens": len(generation.prompt) + count,
        "prompt_tokens_details": {"cached_tokens": generation.cached},
    }
