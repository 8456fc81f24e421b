"""Errors in OpenAI's shape."""

from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from pagedkv.errors import EngineStoppedError, InvalidArgumentError, QueueFullError


class Refusal(HTTPException):
    """An error with OpenAI's details: the field at fault, and a code for programs."""

    def __init__(
        self, status_code: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status_code, message)
        self.param = param
        self.code = code


EXPECTED_ERRORS = (HTTPException, InvalidArgumentError, QueueFullError, EngineStoppedError)

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def error_body(error: Exception) -> dict[str, Any]:
    refusal = _as_refusal(error)
    status = refusal.status_code
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {
        "error": {
            "message": refusal.detail,
            "type": kind,
            "param": refusal.param,
            "code": refusal.code,
        }
    }


async def error_response(request: Request, error: Exception) -> JSONResponse:
    status = _as_refusal(error).status_code
    headers = getattr(error, "headers", None) or _HEADERS.get(status)
    return JSONResponse(error_body(error), status, headers)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail)
    if isinstance(error, InvalidArgumentError):
        return Refusal(400, str(error))
    if isinstance(error, QueueFullError):
        return Refusal(429, str(error), code="queue_full")
    if isinstance(error, EngineStoppedError):
        return Refusal(503, str(error), code="engine_stopped")
    return Refusal(500, "internal error; the server's log has the details")
