"""Who may ask. A page in a browser can reach the loopback address too, even under its own name."""

import ipaddress
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from npuc.commands.server.errors import ApiError


@dataclass(frozen=True)
class Rules:
    api_key: str | None
    on_loopback: bool
    origins: Collection[str]

    def refusal(self, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if self.on_loopback and not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
            return ApiError(400, f"the Host header names {host!r:.80}, which is not this machine")
        if origin is not None and not {origin, "*"} & set(self.origins):
            return ApiError(403, f"the origin {origin!r:.80} is not allowed; see --allow-origin")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self.api_key is None or (
            scheme.lower() == "bearer"
            and secrets.compare_digest(
                given.encode("latin-1"), self.api_key.encode(errors="surrogateescape")
            )
        ):
            return None
        return ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Guard:
    app: ASGIApp
    rules: Rules

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self.rules.refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        await (self.app if refusal is None else refusal.response())(scope, receive, send)
