"""Write results in the order of the prompts, though they finish in any order."""

import json
from collections.abc import Sequence
from typing import Any, TextIO

from pagedkv.engine.outputs import RequestOutput

RESULT_FORMAT = 1

# A model's control characters would otherwise drive the terminal.
_CONTROLS = {code: "\ufffd" for code in [*range(32), *range(127, 160)] if chr(code) not in "\n\t"}
# JSON allows these unescaped, but some readers take them for line ends.
_LINE_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class TextWriter:
    """Streams the first unfinished completion from deltas, and keeps the others' text for later."""

    def __init__(self, stream: TextIO, num_completions: Sequence[int]) -> None:
        self._stream = stream
        self._is_terminal = stream.isatty()
        self._pieces: dict[tuple[int, int], list[str]] = {
            (index, output_index): []
            for index, count in enumerate(num_completions)
            for output_index in range(count)
        }
        if len(self._pieces) > 1:
            for (index, output_index), pieces in self._pieces.items():
                which = f", completion {output_index}" if num_completions[index] > 1 else ""
                pieces.append(f"--- prompt {index}{which} ---\n")
        self._finished: set[tuple[int, int]] = set()
        self._order = iter(self._pieces)
        self._current = next(self._order, None)

    def add(self, index: int, output: RequestOutput) -> None:
        for completion in output.outputs:
            key = (index, completion.index)
            self._pieces[key].append(completion.text)
            if completion.finished():
                self._pieces[key].append("\n")
                self._finished.add(key)
        while self._current is not None:
            self._write(self._pieces[self._current])
            if self._current not in self._finished:
                break
            self._current = next(self._order, None)

    def _write(self, pieces: list[str]) -> None:
        if pieces:
            text = "".join(pieces)
            pieces.clear()
            if self._is_terminal:
                text = text.translate(_CONTROLS)
            encoding = self._stream.encoding or "utf-8"
            self._stream.write(text.encode(encoding, "replace").decode(encoding))
            self._stream.flush()


class JsonlWriter:
    """Writes a line for each finished prompt, as soon as all before it have theirs."""

    def __init__(self, stream: TextIO, echoed: Sequence[dict[str, Any]]) -> None:
        """`echoed` has, for each prompt, the fields of the input that its result repeats."""
        self._stream = stream
        self._echoed = echoed
        self._waiting: dict[int, RequestOutput] = {}
        self._next = 0

    def add(self, index: int, output: RequestOutput) -> None:
        self._waiting[index] = output
        while self._next in self._waiting:
            self._write(self._next)
            self._next += 1

    def write_waiting(self) -> None:
        """After an interruption, save the results that were waiting for earlier ones."""
        for index in sorted(self._waiting):
            self._write(index)

    def _write(self, index: int) -> None:
        output = self._waiting.pop(index)
        result = {
            "format": RESULT_FORMAT,
            "index": index,
            **self._echoed[index],
            "outputs": [
                {
                    "text": completion.text,
                    "token_ids": completion.token_ids,
                    "finish_reason": completion.finish_reason,
                    "stop_reason": completion.stop_reason,
                }
                for completion in output.outputs
            ],
            "num_prompt_tokens": len(output.prompt_token_ids),
            "num_cached_tokens": output.num_cached_tokens,
        }
        is_utf8 = (self._stream.encoding or "").lower() == "utf-8"
        line = json.dumps(result, ensure_ascii=not is_utf8).translate(_LINE_SEPARATORS)
        self._stream.write(line.encode(errors="backslashreplace").decode() + "\n")
        self._stream.flush()
