"""`/tokenize` and `/detokenize`, in vLLM's layout."""

import asyncio
from collections.abc import Callable
from typing import Any

import pydantic_core
from fastapi import Response

from pagedkv.engine.text.detokenizer import Detokenizer
from pagedkv.engine.text.vocabulary import Vocabulary
from pagedkv.engine.tokenizer_threads import TokenizerThreads
from pagedkv.server.bodies import Addressed, Conversation
from pagedkv.server.errors import Refusal

MAX_LENGTH = 2**20  # in characters or tokens. Tokenising that many takes 200 MB.


class TokenizeBody(Addressed, Conversation):
    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def model_post_init(self, context: Any) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise Refusal(400, "give either prompt or messages", param="prompt")
        if self.messages is None:
            for name in sorted(self.model_fields_set & Conversation.model_fields.keys()):
                raise Refusal(400, f"{name} needs messages", param=name)
        elif self.add_special_tokens:
            message = "add_special_tokens needs a prompt: a chat template writes its own"
            raise Refusal(400, message, param="add_special_tokens")


class DetokenizeBody(Addressed):
    tokens: Any  # checked in a thread


class Tokens:
    """Works in threads of its own, so that it holds up neither the event loop nor a prompt."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary | None, max_model_len: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._max_model_len = max_model_len
        self._threads = TokenizerThreads()

    async def tokenize(self, body: TokenizeBody, chat_ids: list[int] | None) -> Response:
        def answer(vocabulary: Vocabulary) -> dict[str, Any]:
            token_ids = chat_ids
            if token_ids is None:
                adds = body.add_special_tokens is not False
                encode = self._tokenizer.encode
                token_ids = encode(body.prompt, add_special_tokens=adds, verbose=False)
            names = map(vocabulary.tokenizer.id_to_token, token_ids)
            return {
                "count": len(token_ids),
                "max_model_len": self._max_model_len,
                "tokens": token_ids,
                "token_strs": list(names) if body.return_token_strs else None,
            }

        return await self._run(answer, "prompt", len(chat_ids or body.prompt or ""))

    async def detokenize(self, body: DetokenizeBody) -> Response:
        def answer(vocabulary: Vocabulary) -> dict[str, Any]:
            size = len(self._tokenizer)
            if not all(type(token_id) is int and 0 <= token_id < size for token_id in body.tokens):
                message = f"each of tokens must be an integer from 0 to {size - 1:,}"
                raise Refusal(400, message, param="tokens")
            detokenizer = Detokenizer(vocabulary, (), skip_special_tokens=False)
            return {"prompt": detokenizer.decode_all(body.tokens)}

        if not isinstance(body.tokens, list):
            raise Refusal(400, "tokens must be a list", param="tokens", code="invalid_type")
        return await self._run(answer, "tokens", len(body.tokens))

    async def _run(self, answer: Callable[[Vocabulary], Any], field: str, length: int) -> Response:
        if (vocabulary := self._vocabulary) is None:
            raise Refusal(400, "this model has no tokenizer", code="unsupported")
        if length > MAX_LENGTH:
            raise Refusal(400, f"the length of {field} must be at most {MAX_LENGTH:,}", param=field)
        job = self._threads.submit(lambda: pydantic_core.to_json(answer(vocabulary)), length)
        return Response(await asyncio.wrap_future(job), media_type="application/json")
