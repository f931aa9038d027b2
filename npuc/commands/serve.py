"""Serve a language model through OpenAI's API: models, chat completions and completions."""

import argparse
import importlib.util
import os
import socket
from contextlib import closing

import npuc as npu
from npuc.commands import model_options
from npuc.commands.model_options import note
from npuc.dialect.errors import NpuError


def configure(parser: argparse.ArgumentParser) -> None:
    model_options.configure(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="default: %(default)s; 0 takes a free one")
    add("--api-key", metavar="KEY", help="which clients must send (default: $NPUC_API_KEY)")
    add("--sequences", type=int, default=4, metavar="N", help="answered at once (default: 4)")
    add("--queue", type=int, default=64, metavar="N", help="that may wait (default: 64)")
    add("--name", help="of the model in requests (default: MODEL)")
    add("--allow-origin", action="append", default=[], metavar="URL", help="of pages; may repeat")


def main(options: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise NpuError("npuc serve needs FastAPI and uvicorn: pip install 'npuc[serve]'")
    import uvicorn

    from npuc.commands.server.app import Served, application
    from npuc.commands.server.guard import Rules, is_loopback
    from npuc.models.arguments import check_count

    check_count("--port", options.port, 0, 65535)
    check_count("--queue", options.queue, 0, 2**16)
    key = os.environ.get("NPUC_API_KEY") if options.api_key is None else options.api_key
    if key == "":
        raise NpuError("the API key is empty")
    with closing(_bound(options.host, options.port)) as listener:
        address, port = listener.getsockname()[:2]
        if not is_loopback(address) and key is None:
            note(f"warning: anyone who can reach {address} may use the model; give --api-key")
        model_options.say_device(options)
        tokenizer = npu.models.Tokenizer(options.model)
        model, draft = model_options.load(options, options.sequences)
        note("compiling")
        model.compile()
        with closing(model.scheduler(options.queue, draft)) as scheduler:
            stop = model_options.end_tokens(model, tokenizer)
            served = Served(options.name or options.model, model, tokenizer, scheduler, stop)
            app = application(served, Rules(key, is_loopback(address), options.allow_origin))
            note(f"listening on http://{f'[{address}]' if ':' in address else address}:{port}/v1")
            config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
            uvicorn.Server(config).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """A port that is taken should show before the long wait for the weights."""
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, TypeError) as error:
        raise NpuError(f"cannot listen on {host}, port {port}: {error}") from None
