"""A response's output items, and the events that build them."""

import uuid
from collections.abc import Iterator

from pagedkv.engine.chat.pieces import CONTENT, Piece, ToolCall
from pagedkv.server.replies import Json

Event = tuple[str, Json]  # its type after "response.", and its fields


class Items:
    """Each call is an item, and so is each run of thinking or content."""

    def __init__(self) -> None:
        self.done: list[Json] = []
        self._open: _TextItem | None = None

    def add(self, piece: Piece) -> Iterator[Event]:
        if isinstance(piece, ToolCall):
            yield from self.close("completed")
            yield from self._add_call(piece)
            return
        if self._open is None or self._open.kind != piece.kind:
            yield from self.close("completed")
            self._open = _TextItem(piece.kind, len(self.done))
            yield from self._open.begin()
        yield self._open.add(piece.text)

    def close(self, status: str) -> Iterator[Event]:
        if self._open is not None:
            item, self._open = self._open, None
            yield from item.end()
            yield self._finish(item.whole(status))

    def _add_call(self, call: ToolCall) -> Iterator[Event]:
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name}
        empty, index = item | {"arguments": "", "status": "in_progress"}, len(self.done)
        place = {"item_id": item["id"], "output_index": index}
        arguments = {"name": call.name, "arguments": call.arguments}
        yield "output_item.added", {"output_index": index, "item": empty}
        yield "function_call_arguments.delta", place | {"delta": call.arguments}
        yield "function_call_arguments.done", place | arguments
        yield self._finish(item | arguments | {"status": "completed"})

    def _finish(self, item: Json) -> Event:
        self.done.append(item)
        return "output_item.done", {"output_index": len(self.done) - 1, "item": item}


class _TextItem:
    """A message or thinking, of one part."""

    def __init__(self, kind: str, index: int) -> None:
        self.kind = kind
        self._pieces: list[str] = []
        self._item: Json
        self._part: Json
        if kind == CONTENT:
            self._item = {"id": _new_id("msg"), "type": "message", "role": "assistant"}
            self._part = {"type": "output_text", "annotations": [], "logprobs": []}
        else:
            self._item = {"id": _new_id("rs"), "type": "reasoning", "summary": []}
            self._part = {"type": "reasoning_text"}
        self._index = index
        self._place: Json = {"item_id": self._item["id"], "output_index": index, "content_index": 0}
        self._about_text: Json = self._place | ({"logprobs": []} if kind == CONTENT else {})

    def begin(self) -> Iterator[Event]:
        empty = self._item | {"status": "in_progress", "content": []}
        yield "output_item.added", {"output_index": self._index, "item": empty}
        yield "content_part.added", self._place | {"part": self._whole_part()}

    def add(self, text: str) -> Event:
        self._pieces.append(text)
        return self._part["type"] + ".delta", self._about_text | {"delta": text}

    def end(self) -> Iterator[Event]:
        part = self._whole_part()
        yield part["type"] + ".done", self._about_text | {"text": part["text"]}
        yield "content_part.done", self._place | {"part": part}

    def whole(self, status: str) -> Json:
        return self._item | {"status": status, "content": [self._whole_part()]}

    def _whole_part(self) -> Json:
        return self._part | {"text": "".join(self._pieces)}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
