"""The bodies of requests. What is not listed is refused, since it might change the answer."""

import json
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from npuc.commands.server.errors import ApiError

MAX_BODY_BYTES = 4 << 20
MAX_STOPS, MAX_STOP_LENGTH, MAX_LOGPROBS = 16, 256, 20

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_Count = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_Positive = Annotated[int, Field(ge=1)]
_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "logit_bias"}
_SAMPLING |= {f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")}


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class _StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: bool = False


class _ResponseFormat(_Object):
    type: Literal["text"]


class Common(_Object):
    model: str
    max_tokens: _Positive | None = None
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: Literal[1] = 1
    # These change no answer.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    @property
    def sampling(self) -> dict[str, Any]:
        seed = None if self.seed is None else self.seed % 2**64
        return {**self.model_dump(include=_SAMPLING), "seed": seed}


class Completion(Common):
    prompt: (
        str | list[int] | Annotated[list[str] | list[list[int]], Field(min_length=1, max_length=1)]
    )
    max_tokens: _Positive = 16
    logprobs: _Count | None = None
    best_of: Literal[1] = 1
    echo: Literal[False] = False
    suffix: Literal[""] = ""


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Function(BaseModel):
    name: str
    arguments: str


class _ToolCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_Text] | str | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    # Clients send replies back whole, so other fields are passed over, but for these.
    function_call: None = None
    audio: None = None

    def for_template(self) -> dict[str, Any]:
        message, content = self.model_dump(exclude_none=True), self.content
        if content is None and not self.tool_calls:
            raise ApiError(400, f"a message of the role {self.role} has no content", "messages")
        for call in message.get("tool_calls", ()):
            try:
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            except (ValueError, RecursionError) as error:
                raise ApiError(
                    400, f"a tool call's arguments are not JSON: {error}", "messages"
                ) from None
        text = "\n".join(part.text for part in content) if isinstance(content, list) else content
        return message | {"role": self.role.replace("developer", "system"), "content": text or ""}


class _Definition(BaseModel, extra="allow"):
    name: str
    strict: Literal[False] | None = None


class _Tool(_Object):
    type: Literal["function"]
    function: _Definition


class Chat(Common):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: _Positive | None = None
    logprobs: bool = False
    top_logprobs: _Count = 0
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: Literal[True] = True
    response_format: _ResponseFormat | None = None

    @property
    def offered(self) -> list[dict[str, Any]]:
        tools = self.tools * (self.tool_choice == "auto")
        return [tool.model_dump(exclude_unset=True) for tool in tools]


_Body = TypeVar("_Body", bound=Common)


async def read(request: Request, kind: type[_Body]) -> _Body:
    data, too_large = bytearray(), ApiError(413, f"a body has at most {MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    try:
        return kind.model_validate_json(data)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    place = ".".join(str(part) for part in error["loc"] if "[" not in str(part))[:200]
    reason = "it is not supported" if error["type"] == "extra_forbidden" else error["msg"]
    raise ApiError(400, f"{place or 'the body'}: {reason}", place.partition(".")[0] or None)
