"""Talk with a language model in the terminal.

Ctrl-C ends an answer, and Ctrl-D or /exit the program. /reset forgets the conversation.
"""

import argparse
import importlib
import sys
from contextlib import closing
from typing import Any

import npuc as npu
from npuc.commands import model_options
from npuc.commands.model_options import note, show
from npuc.dialect.errors import NpuError

Messages = list[dict[str, str]]


def configure(parser: argparse.ArgumentParser) -> None:
    model_options.configure(parser)
    model_options.configure_answers(parser, max_new_tokens=512)


def main(options: argparse.Namespace) -> None:
    sampling, tokenizer = model_options.sampling(options), npu.models.Tokenizer(options.model)
    if tokenizer.chat_template is None:
        raise NpuError("this model has no chat template; `npuc generate` continues plain text")
    model_options.say_device(options)
    model, draft = model_options.load(options)
    note("compiling")
    model.compile(plan=False)
    if sys.platform != "win32":  # There the console edits lines itself.
        importlib.import_module("readline")
    note("Ctrl-C ends an answer, /reset the conversation, and Ctrl-D the program.")
    system = [] if options.system is None else [{"role": "system", "content": options.system}]
    settings = {"stop": model_options.end_tokens(model, tokenizer), "draft": draft, **sampling}
    turns: Messages = []
    while (line := _read()) not in (None, "/exit"):
        if line == "/reset":
            turns = []
        elif line:
            try:
                asked = [*turns, {"role": "user", "content": line}]
                asked, prompt = _fitting(tokenizer, system, asked, options)
                answer = _answer(model, tokenizer, prompt, settings, options)
                turns = [*asked, {"role": "assistant", "content": answer}]
            except NpuError as error:
                note(f"error: {error}")


def _read() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except KeyboardInterrupt:
        print()
        return ""
    except UnicodeError as error:
        note(f"error: the line is not valid text: {error}")
        return ""
    except EOFError:
        return None


def _fitting(
    tokenizer: "npu.models.Tokenizer",
    system: Messages,
    turns: Messages,
    options: argparse.Namespace,
) -> tuple[Messages, list[int]]:
    """Forgets the oldest exchanges, until the context has room for an answer."""
    most = options.max_seq_len - min(options.max_new_tokens, options.max_seq_len // 4)
    for first in range(0, len(turns), 2):
        if len(prompt := tokenizer.chat(system + turns[first:])) <= most:
            break
    if len(prompt) > options.max_seq_len:
        raise NpuError(
            f"this takes {len(prompt)} tokens, and --max-seq-len is {options.max_seq_len}"
        )
    if first:
        note(f"the context is full, so the oldest {first} messages are forgotten")
    return turns[first:], prompt


def _answer(
    model: "npu.models.Model",
    tokenizer: "npu.models.Tokenizer",
    prompt: list[int],
    settings: dict[str, Any],
    options: argparse.Namespace,
) -> str:
    count, text = min(options.max_new_tokens, options.max_seq_len - len(prompt) + 1), ""
    try:
        with closing(model.stream(prompt, count, reuse=True, **settings)) as tokens:
            words = (token for token in tokens if token not in settings["stop"])
            for piece in tokenizer.stream(words, after=prompt, stop=options.stop):
                text += piece
                show(piece)
    except KeyboardInterrupt:
        pass  # What was said so far stays in the conversation.
    show("\n")
    return text
