"""The routes, and the life of a request."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from npuc.commands.server import requests
from npuc.commands.server.errors import ApiError
from npuc.commands.server.guard import Guard, Rules
from npuc.commands.server.replies import ChatReply, Json, Piece, Reply
from npuc.dialect.errors import NpuError
from npuc.models import Choice, Model, Sampler, Tokenizer
from npuc.models.arguments import checked_tokens
from npuc.models.generation import Generation
from npuc.models.scheduler import Job, QueueFull, Scheduler


@dataclass(frozen=True)
class Served:
    name: str
    model: Model
    tokenizer: Tokenizer
    scheduler: Scheduler
    end_tokens: Collection[int]

    def check_name(self, name: str) -> None:
        if name != self.name:
            message = f"there is no model {name!r:.200}; this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def generation(
        self, body: requests.Common, ids: Any, most: int | None, logprobs: int | None
    ) -> Generation:
        """An answer ends where the context does, however many tokens were asked for."""
        setup, vocabulary = self.model.setup, self.model.config.vocabulary
        prompt, sampler = checked_tokens(ids, vocabulary), Sampler(**body.sampling)
        sampler.check_vocabulary(vocabulary)
        if (room := setup.max_seq_len - len(prompt)) < 1:
            message = f"the prompt has {len(prompt)} tokens, and the context {setup.max_seq_len}"
            raise ApiError(400, f"{message}, the answer included", code="context_length_exceeded")
        return Generation(
            setup, prompt, min(most or room, room), sampler, self.end_tokens, logprobs
        )


def application(served: Served, rules: Rules) -> FastAPI:
    app, tokenizer = FastAPI(openapi_url=None), served.tokenizer
    app.add_middleware(Guard, rules=rules)
    if rules.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=list(rules.origins),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
    for kind in (ApiError, NpuError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    card = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "npuc"}

    @app.get("/health")
    async def health() -> Json:
        return {"running": len(served.scheduler.running), "waiting": len(served.scheduler.waiting)}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        served.check_name(name)
        return card

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = await requests.read(request, requests.Completion)
        served.check_name(body.model)
        prompt: Any = body.prompt
        prompt = (
            prompt[0]
            if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
            else prompt
        )
        ids = (
            await run_in_threadpool(tokenizer.encode, prompt) if isinstance(prompt, str) else prompt
        )
        generation = served.generation(body, ids, body.max_tokens, body.logprobs)
        reply = Reply(served.name, tokenizer, body.logprobs is not None)
        return await _Exchange(served, request, body, generation).respond(reply)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await requests.read(request, requests.Chat)
        served.check_name(body.model)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs", "top_logprobs")
        messages = [message.for_template() for message in body.messages]
        ids = await run_in_threadpool(tokenizer.chat, messages, body.offered)
        most, logprobs = body.max_completion_tokens or body.max_tokens, body.top_logprobs
        generation = served.generation(body, ids, most, logprobs if body.logprobs else None)
        reply = ChatReply(served.name, tokenizer, body.logprobs)
        reply.tools = {tool["function"]["name"] for tool in body.offered}
        return await _Exchange(served, request, body, generation).respond(reply, bool(reply.tools))

    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            error.status_code, f"{request.method} {request.scope['path']:.200}: {error.detail}"
        )
    if not isinstance(error, ApiError):
        error = ApiError(429 if isinstance(error, QueueFull) else 400, str(error))
    return error.response()


class _Exchange:
    """Whatever ends it, the client's going included, cancels its job."""

    def __init__(
        self, served: Served, request: Request, body: requests.Common, generation: Generation
    ) -> None:
        self._served, self._request, self._body, self._generation = (
            served,
            request,
            body,
            generation,
        )
        self._events: asyncio.Queue[Choice | Exception | None] = asyncio.Queue()
        self._count = 0  # Tokens of the answer. The job may be further on.

    async def respond(self, reply: Reply, at_once: bool = False) -> Response:
        """A stream starts with its first piece, so that an early failure has its own status."""
        pieces = self._pieces(at_once or not self._body.stream)
        first = await anext(pieces)
        if self._body.stream:
            return StreamingResponse(
                self._chunks(reply, first, pieces), media_type="text/event-stream"
            )
        await pieces.aclose()
        return JSONResponse(reply.whole(first, self._generation, self._count))

    async def _chunks(
        self, reply: Reply, first: Piece, rest: AsyncGenerator[Piece, None]
    ) -> AsyncIterator[str]:
        try:
            async with aclosing(rest):
                yield _event(reply.chunk(first))
                async for piece in rest:
                    yield _event(reply.chunk(piece))
            if self._body.stream_options.include_usage:
                yield _event(reply.usage_chunk(self._generation, self._count))
        except ApiError as error:
            yield _event(error.body)
        yield "data: [DONE]\n\n"

    async def _pieces(self, at_once: bool) -> AsyncGenerator[Piece, None]:
        generation, scheduler, loop = (
            self._generation,
            self._served.scheduler,
            asyncio.get_running_loop(),
        )
        text = self._served.tokenizer.text_stream(generation.prompt, self._body.stop)

        def deliver(event: Choice | Exception | None) -> None:
            if not job.is_cancelled:
                loop.call_soon_threadsafe(self._events.put_nowait, event)

        scheduler.submit(job := Job(generation, deliver))
        watcher, said = asyncio.create_task(self._watch(job)), ""
        choices: list[Choice] = []
        try:
            while not text.has_stopped and (event := await self._next()) is not None:
                self._count += 1
                if event.token not in generation.stop:
                    choices.append(event)
                    said += text.add(event.token)
                if said and not at_once and not text.has_stopped:
                    yield Piece(said, choices)
                    said, choices = "", []
        finally:
            scheduler.cancel(job)
            watcher.cancel()
        said += text.finish()
        yield Piece(
            said, choices, "stop" if text.has_stopped or generation.has_stopped else "length"
        )

    async def _next(self) -> Choice | None:
        event = await self._events.get()
        if isinstance(event, Exception):
            logging.getLogger("uvicorn.error").error("a request failed: %s", event)
            raise ApiError(500, f"the model failed: {event}")
        return event

    async def _watch(self, job: Job) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._served.scheduler.cancel(job)
        self._events.put_nowait(None)


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
