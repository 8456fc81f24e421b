"""Write results in the order of the prompts, though they finish in any order.

A request's id is the index of its prompt.
"""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from pagedkv.commands.result_files import Backup, LineFile, is_regular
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

    def add(self, outputs: Sequence[RequestOutput]) -> None:
        for output in outputs:
            for completion in output.outputs:
                key = (int(output.request_id), completion.index)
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

    def __init__(
        self,
        stream: TextIO | LineFile,
        echoed: Sequence[dict[str, Any]],
        backup: Backup | None = None,
    ) -> None:
        """`echoed` has, for each prompt, the fields of the input that its result repeats."""
        self._stream = stream
        self._echoed = echoed
        self._backup = backup
        self.waiting: dict[int, str] = {}  # the lines that are not in the stream yet
        self.num_written = 0

    def add(self, outputs: Sequence[RequestOutput]) -> None:
        lines = {int(output.request_id): self._line(output) for output in outputs}
        self.waiting |= lines
        try:
            while self.num_written in self.waiting:
                self._write(self.num_written)
        finally:
            if self._backup is not None:
                for index in sorted(lines.keys() & self.waiting.keys()):
                    self._backup.write(index, lines[index])

    def write_waiting(self) -> None:
        """After an interruption, save the results that were waiting for earlier ones."""
        for index in sorted(self.waiting):
            self._write(index)

    def _write(self, index: int) -> None:
        self._stream.write(self.waiting[index])
        self._stream.flush()
        del self.waiting[index]
        self.num_written += 1

    def _line(self, output: RequestOutput) -> str:
        index = int(output.request_id)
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
        return line.encode(errors="backslashreplace").decode() + "\n"


@contextlib.contextmanager
def open_jsonl(path: Path | None, echoed: Sequence[dict[str, Any]]) -> Iterator[JsonlWriter]:
    """Write to `path`, or else to the standard output. A run that ends early says what it saved."""
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(contextlib.closing(LineFile(path))) if path else sys.stdout
        backup = Backup(path) if path and is_regular(path) else None
        writer = JsonlWriter(stream, echoed, backup)
        is_done = False
        try:
            try:
                yield writer
                is_done = True
            finally:
                writer.write_waiting()
        finally:
            num_spared = len(backup.indices & writer.waiting.keys()) if backup else 0
            if backup:
                backup.close(keep=num_spared > 0)
            if path and not is_done:
                parts = [f"{path} has {writer.num_written:,} of {len(echoed):,} results"]
                if backup and num_spared:
                    parts.append(f"{backup.path} has {num_spared:,} more")
                if num_lost := len(writer.waiting) - num_spared:
                    parts.append(f"{num_lost:,} that had finished could not be written")
                print(f"pagedkv: {'; '.join(parts)}", file=sys.stderr)
