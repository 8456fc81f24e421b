"""Errors in OpenAI's shape."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from pagedkv.errors import (
    ConstraintError,
    ContextLengthError,
    EngineAsleepError,
    EngineStoppedError,
    InvalidArgumentError,
    QueueFullError,
)

EXPECTED_ERRORS = (
    HTTPException,
    InvalidArgumentError,
    QueueFullError,
    EngineAsleepError,
    EngineStoppedError,
)

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_CODES = {
    400: "invalid_value",
    404: "not_found",
    405: "method_not_allowed",
    408: "upload_timeout",
    413: "body_too_large",
    415: "unsupported_media_type",
    500: "internal_error",
}


class Refusal(HTTPException):
    """An error with OpenAI's details: the field at fault, and a code for programs."""

    def __init__(
        self,
        status_code: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status_code, message, headers)
        self.param = param
        self.code = code or _CODES.get(status_code)


@contextlib.contextmanager
def blaming(prompt_field: str, fields: Mapping[str, str]) -> Iterator[None]:
    """Give the engine's refusals the field at fault, which is the prompt unless they name another.

    The engine begins a message with the argument's name. `fields` has the request's name for each.
    """
    try:
        yield
    except ContextLengthError as error:
        raise Refusal(400, str(error), param=prompt_field, code="context_length_exceeded") from None
    except InvalidArgumentError as error:
        complaint = re.sub(r"^prompts\[\d+\]: ", "", str(error))
        subject = re.split(r":| must ", complaint, maxsplit=1)[0]
        named = (fields[word] for word in re.findall(r"\w+", subject) if word in fields)
        raise Refusal(400, str(error), param=next(named, prompt_field)) from None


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
    if isinstance(error, ConstraintError):
        return Refusal(400, str(error), code="constraint_failed")
    if isinstance(error, QueueFullError):
        return Refusal(429, str(error), code="queue_full")
    if isinstance(error, EngineAsleepError):
        return Refusal(503, str(error), code="engine_asleep")
    if isinstance(error, EngineStoppedError):
        return Refusal(503, str(error), code="engine_stopped")
    return Refusal(500, "internal error; the server's log has the details")
