"""Errors in OpenAI's form."""

from typing import Any

from fastapi.responses import JSONResponse


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        text = message.encode(errors="backslashreplace").decode()
        self.status = status
        self.body: dict[str, Any] = {
            "error": {"message": text, "type": kind, "param": param, "code": code}
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status)
