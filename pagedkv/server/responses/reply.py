"""Turn the engine's outputs into a response, or into the events that lead up to it."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator

import anyio.to_thread

from pagedkv.engine.chat.pieces import REASONING, Piece, Text
from pagedkv.engine.chat.reply import ReplyFormat
from pagedkv.engine.outputs import RequestOutput
from pagedkv.engine.text.detokenizer import Detokenizer
from pagedkv.engine.text.vocabulary import Vocabulary
from pagedkv.server.encoding import to_event
from pagedkv.server.errors import error_body
from pagedkv.server.replies import Json, Reply
from pagedkv.server.responses.body import ResponseBody
from pagedkv.server.responses.items import Event, Items


class ResponseReply(Reply):
    def __init__(
        self,
        body: ResponseBody,
        prompt: Json,
        form: ReplyFormat,
        model_name: str,
        vocabulary: Vocabulary | None,
    ) -> None:
        response_id = f"resp_{uuid.uuid4().hex}"
        self.prompts = {response_id: prompt}
        self.params = form.sampling_params(body.params())
        self._form, self._parser, self._vocabulary = form, form.parser(), vocabulary
        self._is_streamed = body.stream
        repeated = {"instructions", "max_output_tokens", "parallel_tool_calls", "reasoning"}
        self._head = body.model_dump(include=repeated | {"temperature", "top_p"}) | {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "text": body.text.model_dump(by_alias=True, exclude_none=True),
            "store": False,
            "error": None,
            "incomplete_details": None,
        }
        self._items = Items()
        self._numbers = itertools.count()
        self._has_begun = self._has_thought = False
        self._pieces: list[Piece] = []  # of the output that was noted last
        self._token_ids: list[int] = []
        self._usage: Json | None = None

    async def note(self, output: RequestOutput) -> None:
        [part] = output.outputs
        self._token_ids += part.token_ids
        if self._is_streamed:
            self._pieces = self._parser.add(part.text, part.finish_reason)
        else:
            add = self._parser.add
            self._pieces = await anyio.to_thread.run_sync(add, part.text, part.finish_reason)
        self._has_thought = self._has_thought or any(map(_is_thinking, self._pieces))
        if output.finished:
            count = await anyio.to_thread.run_sync(self._count_thinking) if self._has_thought else 0
            self._usage = _usage(output, len(self._token_ids), count)

    def whole(self) -> Json:
        for _ in itertools.chain(self._add_pieces(), self._items.close(self._status)):
            pass
        return self._response(self._status)

    def events(self, delta: RequestOutput) -> Iterator[bytes]:
        return self._encode(self._add_pieces())

    def last_events(self) -> Iterator[bytes]:
        yield from self._encode(self._items.close(self._status))
        yield from self._encode([(self._status, {"response": self._response(self._status)})])

    def error_events(self, error: Exception) -> Iterator[bytes]:
        cause = {"code": "server_error", "message": error_body(error)["error"]["message"]}
        yield from self._encode(self._items.close("incomplete"))
        failed = self._response("failed") | {"error": cause}
        yield from self._encode([("failed", {"response": failed})])

    @property
    def _status(self) -> str:
        return "completed" if self._parser.finish_reason in ("stop", "tool_calls") else "incomplete"

    def _add_pieces(self) -> Iterator[Event]:
        for piece in self._pieces:
            yield from self._items.add(piece)

    def _encode(self, events: Iterable[Event]) -> Iterator[bytes]:
        if not self._has_begun:
            self._has_begun = True
            empty = {"response": self._head | {"status": "in_progress", "output": []}}
            events = itertools.chain([("created", empty), ("in_progress", empty)], events)
        for name, fields in events:
            kind = f"response.{name}"
            yield f"event: {kind}\n".encode()
            yield from to_event({"type": kind, "sequence_number": next(self._numbers)} | fields)

    def _response(self, status: str) -> Json:
        response = self._head | {"status": status, "output": self._items.done, "usage": self._usage}
        if self._usage is not None:
            self._usage["input_tokens_details"] |= self._pinned()
        if self._parser.finish_reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response

    def _count_thinking(self) -> int:
        """Read the reply again a token at a time, since a delta may hold several."""
        assert self._vocabulary is not None  # a conversation needs one
        skips = self.params.skip_special_tokens
        detokenizer = Detokenizer(self._vocabulary, (), skip_special_tokens=skips)
        parser, count = self._form.parser(), 0
        for index, token_id in enumerate(self._token_ids, 1):
            if any(map(_is_thinking, parser.add(detokenizer.add(token_id)))):
                count = index
        return count


def _is_thinking(piece: Piece) -> bool:
    return isinstance(piece, Text) and piece.kind == REASONING


def _usage(last: RequestOutput, num_output_tokens: int, num_thinking_tokens: int) -> Json:
    return {
        "input_tokens": len(last.prompt_token_ids),
        "input_tokens_details": {"cached_tokens": last.num_cached_tokens, "cache_write_tokens": 0},
        "output_tokens": num_output_tokens,
        "output_tokens_details": {"reasoning_tokens": num_thinking_tokens},
        "total_tokens": len(last.prompt_token_ids) + num_output_tokens,
    }
