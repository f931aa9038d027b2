"""Continue a prompt with a language model, and print the text as it comes.

The prompt goes through the model's chat template, if it has one. The text goes to standard output;
progress and the profile go to standard error.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import npuc as npu
from npuc.commands import call_options, model_options
from npuc.dialect.errors import NpuError


class _Step(NamedTuple):
    profile: npu.Profile
    seconds: float


def configure(parser: argparse.ArgumentParser) -> None:
    model_options.configure(parser)
    add = parser.add_argument
    add("prompt", help="the text, or - to read it from standard input")
    add("--raw", action="store_true", help="continue the text as it is, with no chat template")
    model_options.configure_answers(parser, max_new_tokens=128)


def main(options: argparse.Namespace) -> None:
    sampling, tokenizer = model_options.sampling(options), npu.models.Tokenizer(options.model)
    prompt = _prompt(tokenizer, options)
    model, draft = model_options.load(options)
    stop = model_options.end_tokens(model, tokenizer)
    tokens = model.stream(prompt, options.max_new_tokens, stop=stop, draft=draft, **sampling)
    model_options.note("compiling")
    model.compile(plan=False)
    steps: list[_Step] = []
    text = (token for token in _profiled(tokens, steps) if token not in stop)
    for piece in tokenizer.stream(text, after=prompt, stop=options.stop):
        model_options.show(piece)
    print(flush=True)
    _summarise(f"prompt of {len(prompt)} tokens", steps[:1])
    _summarise(f"per token, over {len(steps) - 1}", steps[1:])
    if options.check:
        model_options.note(call_options.CHECK_PASSED)


def _prompt(tokenizer: "npu.models.Tokenizer", options: argparse.Namespace) -> list[int]:
    try:
        text = sys.stdin.read() if options.prompt == "-" else options.prompt
    except UnicodeError as error:
        raise NpuError(f"the prompt is not valid text: {error}") from None
    if not text:
        raise NpuError("the prompt is empty")
    if options.raw or tokenizer.chat_template is None:
        if options.system is not None:
            raise NpuError("--system needs a model with a chat template, and no --raw")
        return tokenizer.encode(text)
    system = [] if options.system is None else [{"role": "system", "content": options.system}]
    return tokenizer.chat([*system, {"role": "user", "content": text}])


def _profiled(tokens: Iterator[int], steps: list[_Step]) -> Iterator[int]:
    while True:
        start = time.perf_counter()
        with npu.profile() as profile:
            token = next(tokens, None)
        if token is None:
            return
        steps.append(_Step(profile, time.perf_counter() - start))
        yield token


def _summarise(title: str, steps: list[_Step]) -> None:
    """Means over the steps. Only the simulator counts bytes and models time."""
    if not steps:
        return

    def mean(name: str) -> float:
        return sum(getattr(step.profile, name) or 0 for step in steps) / len(steps)

    parts = [f"dispatches {mean('dispatches'):.4g}", f"array loads {mean('configurations'):.3g}"]
    if mean("ddr_bytes"):
        parts.append(f"DDR {mean('ddr_bytes') / 1e6:,.1f} MB")
    if mean("modelled_seconds"):
        parts.append(f"modelled {mean('modelled_seconds') * 1e3:,.2f} ms")
    parts.append(f"took {sum(step.seconds for step in steps) / len(steps) * 1e3:,.0f} ms here")
    model_options.note(f"{title}: {', '.join(parts)}")
