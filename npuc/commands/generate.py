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
from npuc.commands import call_options
from npuc.dialect.errors import NpuError
from npuc.dialect.formats import FORMATS

DEFAULT_POSITIONS = 2048


class _Step(NamedTuple):
    profile: npu.Profile
    seconds: float


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name on Hugging Face")
    add("prompt", help="the text, or - to read it from standard input")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="default: %(default)s")
    add("--system", metavar="TEXT", help="the system message of the chat")
    add("--raw", action="store_true", help="continue the text as it is, with no chat template")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="draw from the likeliest share P")
    add("--seed", type=int, help="of the sampling")
    add("--weights", default="bf16", metavar="F", help=f"bf16 (default), {', '.join(FORMATS)}")
    add("--kv-cache", default="bf16", metavar="F", help="bf16 (default) or int8")
    add("--max-seq-len", type=int, default=DEFAULT_POSITIONS, metavar="N", help="of the context")
    call_options.configure(parser)


def main(options: argparse.Namespace) -> None:
    from npuc.models.sampling import Sampler

    sampling = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "seed")}
    Sampler(**sampling)  # A mistake should show before the long wait for the weights.
    tokenizer = npu.models.Tokenizer(options.model)
    prompt = _prompt(tokenizer, options)
    model = npu.models.load(
        options.model,
        options.weights,
        options.max_seq_len,
        kv_cache=options.kv_cache,
        progress=_show_packing,
        **call_options.settings(options),
    )
    stop = {t for t in (*model.setup.end_tokens, tokenizer.end_token) if t is not None}
    tokens = model.stream(prompt, options.max_new_tokens, stop=stop, **sampling)
    _note("compiling")
    model.compile(plan=False)
    steps: list[_Step] = []
    text = (token for token in _profiled(tokens, steps) if token not in stop)
    for piece in tokenizer.stream(text, after=prompt):
        encoding = sys.stdout.encoding or "utf-8"
        print(piece.encode(encoding, "replace").decode(encoding), end="", flush=True)
    print(flush=True)
    _summarise(f"prompt of {len(prompt)} tokens", steps[:1])
    _summarise(f"per token, over {len(steps) - 1}", steps[1:])
    if options.check:
        _note(call_options.CHECK_PASSED)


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
    _note(f"{title}: {', '.join(parts)}")


def _show_packing(done: int, total: int) -> None:
    """A terminal gets one line that counts up, and a log only its last state."""
    if sys.stderr.isatty() or done == total:
        end = "\n" if done == total else "\r"
        print(f"packing weights: {done} of {total} tensors", end=end, file=sys.stderr, flush=True)


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
