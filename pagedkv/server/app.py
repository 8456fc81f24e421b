"""The routes, and the checks that come before a body is read."""

import asyncio
import functools
import inspect
import math
import reprlib
import secrets
import time
from typing import Any, TypeVar

import anyio
import prometheus_client
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from pagedkv.engine.chat.reply import REPLY, ReplyFormat, ReplyOptions
from pagedkv.engine.checks import is_integer, is_number
from pagedkv.engine.sampling.params import is_default
from pagedkv.engine.text.vocabulary import Vocabulary
from pagedkv.errors import InvalidArgumentError
from pagedkv.server.bodies import Addressed, Body, ChatBody, CompletionBody, Conversation, parse
from pagedkv.server.delivery import Delivery
from pagedkv.server.errors import EXPECTED_ERRORS, Refusal, blaming, error_response
from pagedkv.server.metrics import Metrics, Stopwatch
from pagedkv.server.pacing import Pace
from pagedkv.server.pins import PromptPins
from pagedkv.server.replies import ChatReply, CompletionReply, Reply
from pagedkv.server.responses.body import ResponseBody
from pagedkv.server.responses.reply import ResponseReply
from pagedkv.server.served import ServedEngine
from pagedkv.server.tokens import DetokenizeBody, TokenizeBody, Tokens
from pagedkv.server.watching import until

DEFAULT_MAX_BODY_BYTES = 4 * 2**20
DEFAULT_UPLOAD_TIMEOUT = 60
HEALTH_POLL_SECONDS = 0.25

AnyBody = TypeVar("AnyBody", bound=Addressed)


def create_app(
    engine: ServedEngine,
    model_name: str,
    *,
    api_key: str | None = None,
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
    upload_timeout: float = DEFAULT_UPLOAD_TIMEOUT,
    tool_call_parser: str = "auto",
    reasoning_parser: str | None = None,
    max_cache_ttl: float = 0,
) -> FastAPI:
    """An ASGI app that serves an `AsyncLLMEngine`. Shutting the engine down is up to you."""
    if not isinstance(engine, ServedEngine):
        raise InvalidArgumentError(f"engine must be an AsyncLLMEngine, not {type(engine).__name__}")
    check_settings(
        model_name,
        api_key=api_key,
        max_body_bytes=max_body_bytes,
        upload_timeout=upload_timeout,
        max_cache_ttl=max_cache_ttl,
    )
    parsers = ReplyOptions(tool_call_parser=tool_call_parser, reasoning_parser=reasoning_parser)
    pins = PromptPins(engine, max_cache_ttl)
    routes = _Routes(engine, model_name, api_key, max_body_bytes, upload_timeout, parsers, pins)
    app = FastAPI(openapi_url=None)
    for kind in (*EXPECTED_ERRORS, Exception):
        app.add_exception_handler(kind, error_response)
    guarded = [] if api_key is None else [Depends(routes.check_key)]
    app.post("/v1/completions", dependencies=guarded)(routes.completions)
    app.post("/v1/chat/completions", dependencies=guarded)(routes.chat)
    app.post("/v1/responses", dependencies=guarded)(routes.responses)
    app.post("/tokenize", dependencies=guarded)(routes.tokenize)
    app.post("/detokenize", dependencies=guarded)(routes.detokenize)
    app.get("/v1/models", dependencies=guarded)(routes.models)
    app.get("/v1/models/{name:path}", dependencies=guarded)(routes.model)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    return app


def check_settings(
    model_name: str,
    *,
    api_key: str | None = None,
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
    upload_timeout: float = DEFAULT_UPLOAD_TIMEOUT,
    max_cache_ttl: float = 0,
) -> None:
    """Raise what `create_app` would, without the wait for an engine."""
    if not isinstance(model_name, str) or not model_name:
        raise InvalidArgumentError(f"the served model name must be text, not {model_name!r}")
    if api_key is not None and not _fits_a_header(api_key):
        raise InvalidArgumentError("api_key must be one or more ASCII characters, with no spaces")
    if not is_integer(max_body_bytes) or max_body_bytes < 1:
        raise InvalidArgumentError(
            f"max_body_bytes must be a positive integer, not {max_body_bytes!r}"
        )
    if not is_number(max_cache_ttl) or not 0 <= max_cache_ttl < math.inf:
        raise InvalidArgumentError(
            f"max_cache_ttl must be 0 or more seconds, not {max_cache_ttl!r}"
        )
    if not is_number(upload_timeout) or not 0 < upload_timeout < math.inf:
        raise InvalidArgumentError(
            f"upload_timeout must be a positive number of seconds, not {upload_timeout!r}"
        )


class _Routes:
    def __init__(
        self,
        engine: ServedEngine,
        model_name: str,
        api_key: str | None,
        max_body_bytes: int,
        upload_timeout: float,
        parsers: ReplyOptions,
        pins: PromptPins,
    ) -> None:
        self._engine = engine
        self._model_name = model_name
        self._api_key = api_key
        self._max_body_bytes = max_body_bytes
        self._upload_timeout = upload_timeout
        self._parsers = parsers
        self._pins = pins
        self._pace = Pace()
        self._metrics = Metrics(engine, model_name)
        tokenizer = engine.get_tokenizer()
        self._vocabulary = None if tokenizer is None else Vocabulary(tokenizer)
        self._tokens = Tokens(tokenizer, self._vocabulary, engine.max_model_len)
        self._template_arguments = _template_arguments(tokenizer)
        self._max_tokens = _checkpoints_max_tokens(engine)
        self._card = {
            "id": model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "pagedkv",
            "max_model_len": engine.max_model_len,
        }

    async def check_key(self, request: Request) -> None:
        check_key(request, self._api_key)

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatBody)

    async def responses(self, request: Request) -> Response:
        return await self._answer(request, ResponseBody)

    async def tokenize(self, request: Request) -> Response:
        with until(_failure(self._engine)):
            body = await self._read(request, TokenizeBody)
            token_ids = None
            if body.messages is not None:
                prompt, _ = await self._chat_prompt(body, body.messages, "messages")
                token_ids = prompt["prompt_token_ids"]
            return await self._tokens.tokenize(body, token_ids)

    async def detokenize(self, request: Request) -> Response:
        with until(_failure(self._engine)):
            return await self._tokens.detokenize(await self._read(request, DetokenizeBody))

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._card]})

    async def model(self, name: str) -> Response:
        self._check_model(name)
        return JSONResponse(self._card)

    async def health(self) -> Response:
        await self._engine.check_health()
        return JSONResponse({"status": "ok"})

    async def metrics(self) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def _answer(self, request: Request, kind: type[Body]) -> Response:
        stopwatch = Stopwatch(self._metrics)
        with until(_failure(self._engine)):
            body = await self._read(request, kind)
            if body.cache_ttl is not None:
                self._pins.check(body.cache_ttl)
            if self._max_tokens is not None:
                body.suggest_max_tokens(self._max_tokens)
            with blaming(body.prompt_field, body.field_names()):
                reply = await self._begin_reply(body)
                salted = {
                    request_id: prompt | {"cache_salt": body.cache_salt}
                    for request_id, prompt in reply.prompts.items()
                }
                stream = await self._engine.submit(salted, reply.params, priority=body.priority)
        pin = None
        if body.cache_ttl is not None:
            pin = functools.partial(self._pins.keep, salted.values(), body.cache_ttl)
        return Delivery(stream, reply, stopwatch, pace=self._pace if body.stream else None, pin=pin)

    async def _begin_reply(self, body: Body) -> Reply:
        if isinstance(body, CompletionBody):
            return CompletionReply(body, self._model_name, self._vocabulary)
        assert isinstance(body, ChatBody | ResponseBody)
        messages = body.messages if isinstance(body, ChatBody) else body.read_input()
        prompt, form = await self._chat_prompt(body, messages, body.prompt_field)
        if isinstance(body, ResponseBody):
            return ResponseReply(body, prompt, form, self._model_name, self._vocabulary)
        return ChatReply(body, prompt, form, self._model_name, self._vocabulary)

    async def _chat_prompt(
        self, body: Conversation, messages: list[Any], field: str
    ) -> tuple[dict[str, Any], ReplyFormat]:
        options = body.template_options(self._template_arguments, self._parsers)
        # A template words its own refusals, so their words are no guide to the other fields.
        names = ("chat_template_kwargs", "tools", "tool_choice")
        with blaming(field, {name: name for name in names}):
            prompt = await self._engine.chat_prompt(messages, chat_template_kwargs=options)
        return prompt, prompt.pop(REPLY)

    async def _read(self, request: Request, kind: type[AnyBody]) -> AnyBody:
        # A web page can post other types to a server on loopback without the browser asking it.
        media_type = request.headers.get("content-type", "").partition(";")[0]
        if media_type.strip().lower() != "application/json":
            raise Refusal(415, "the Content-Type must be application/json")
        body = parse(kind, await read_bytes(request, self._max_body_bytes, self._upload_timeout))
        if body.model:
            self._check_model(body.model)
        return body

    def _check_model(self, name: str) -> None:
        if name != self._model_name:
            message = f"there is no model {reprlib.repr(name)}; this is {self._model_name!r}"
            raise Refusal(404, message, param="model", code="model_not_found")


async def _failure(engine: ServedEngine) -> None:
    """Raise the engine's error once it stops. It tells only the requests that it has."""
    while True:
        await asyncio.sleep(HEALTH_POLL_SECONDS)
        await engine.check_health()


def check_key(request: Request, api_key: str | None) -> None:
    if api_key is None:
        return
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    is_right = secrets.compare_digest(key.strip().encode(), api_key.encode())
    if scheme.lower() != "bearer" or not is_right:
        raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")


async def read_bytes(request: Request, limit: int, seconds: float) -> bytes:
    """Counted as they come, since a chunked body states no length."""
    data = bytearray()
    try:
        with anyio.fail_after(seconds):
            async for piece in request.stream():
                data += piece
                if len(data) > limit:
                    raise Refusal(413, f"the body is larger than {limit:,} bytes")
    except ClientDisconnect:
        raise Refusal(400, "the body was cut short", code="invalid_json") from None
    except TimeoutError:
        message = f"the body did not arrive within {seconds:g} seconds"
        raise Refusal(408, message, headers={"Connection": "close"}) from None
    return bytes(data)


def _checkpoints_max_tokens(engine: ServedEngine) -> int | None:
    """The limit that `generation_config="auto"` has read, if any. Even a 16 from there counts."""
    count = engine.get_default_sampling_params().max_tokens
    return None if is_default(count) else count


def _template_arguments(tokenizer: Any) -> set[str]:
    """They steer transformers, not the template: `chat_template` would run a client's program."""
    if tokenizer is None:
        return set()
    parameters = inspect.signature(tokenizer.apply_chat_template).parameters
    return set(parameters) - {"add_generation_prompt", "continue_final_message"}


def _fits_a_header(key: object) -> bool:
    return isinstance(key, str) and bool(key) and all("!" <= letter <= "~" for letter in key)
