"""The flags, and the loading, that `generate`, `chat` and `serve` share."""

import argparse
import sys
from typing import Any

import npuc as npu
from npuc.commands import call_options
from npuc.dialect.formats import FORMATS
from npuc.runtime.devices import resolve
from npuc.runtime.options import current_options

DEFAULT_POSITIONS = 2048
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a GGUF file, or a name on Hugging Face")
    add("--weights", default="bf16", metavar="F", help=f"bf16 (default), {', '.join(FORMATS)}")
    add("--kv-cache", default="bf16", metavar="F", help="bf16 (default) or int8")
    add("--max-seq-len", type=int, default=DEFAULT_POSITIONS, metavar="N", help="of the context")
    add("--draft", metavar="MODEL", help="guess tokens ahead: lookup, or a smaller model")
    call_options.configure(parser)


def configure_answers(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    add = parser.add_argument
    add(
        "--max-new-tokens",
        type=int,
        default=max_new_tokens,
        metavar="N",
        help="default: %(default)s",
    )
    add("--system", metavar="TEXT", help="the system message of the chat")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this; may repeat")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="draw from the likeliest share P")
    add(
        "--min-p", type=float, default=0.0, metavar="P", help="drop tokens below P of the likeliest"
    )
    add("--repetition-penalty", type=float, default=1.0, metavar="R", help="default: 1, for none")
    add("--seed", type=int, help="of the sampling")


def sampling(options: argparse.Namespace) -> dict[str, Any]:
    """A mistake should show before the long wait for the weights."""
    settings = {name: getattr(options, name) for name in _SAMPLING}
    npu.models.Sampler(**settings)
    return settings


def load(options: argparse.Namespace, sequences: int = 1) -> "tuple[npu.models.Model, Any]":
    """The model, and its draft."""
    shared = {"max_seq_len": options.max_seq_len, "progress": _show_packing}
    shared |= call_options.settings(options)
    model = npu.models.load(
        options.model, options.weights, kv_cache=options.kv_cache, sequences=sequences, **shared
    )
    by_model = options.draft not in (None, "lookup")
    return model, npu.models.load(options.draft, **shared) if by_model else options.draft


def end_tokens(model: "npu.models.Model", tokenizer: "npu.models.Tokenizer") -> set[int]:
    return {token for token in (*model.setup.end_tokens, tokenizer.end_token) if token is not None}


def say_device(options: argparse.Namespace) -> None:
    with npu.options(**call_options.settings(options)):
        device, target = resolve(current_options())
    slow = "the simulator ({}), which is far slower than an NPU"
    note("running on " + ("the NPU ({})" if device.name == "xrt" else slow).format(target.name))


def show(piece: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(piece.encode(encoding, "replace").decode(encoding), end="", flush=True)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _show_packing(done: int, total: int) -> None:
    """A terminal gets one line that counts up, and a log only its last state."""
    if sys.stderr.isatty() or done == total:
        end = "\n" if done == total else "\r"
        print(f"packing weights: {done} of {total} tensors", end=end, file=sys.stderr, flush=True)
