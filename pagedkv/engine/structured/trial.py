"""Compile a grammar in another process first, where it can be stopped.

llguidance overflows its stack on a chain of a few thousand `$ref`s or rules, and takes minutes
over some short schemas. A thread cannot be ended, and its crash would take the engine with it.

The two sides exchange lines of JSON: a tokenizer once, and then a grammar for each answer.
"""

import contextlib
import faulthandler
import json
import os
import subprocess
import sys
import threading
from typing import Any

from pagedkv.engine.structured import guidance
from pagedkv.engine.structured.params import GrammarSource
from pagedkv.errors import GrammarError

MAX_MEMORY_BYTES = 2**31
STACK_BYTES = 2**20  # half that of the threads that will fill the grammar's masks
_TIMED_OUT = 1  # faulthandler's exit status
_FAILED = 2


class Trial:
    """Owns the process, which starts when it is needed. One thread at a time may call `run`."""

    def __init__(self, tokenizer: guidance.TokenizerSource, seconds: float) -> None:
        self._tokenizer = tokenizer
        self._seconds = seconds
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, source: GrammarSource) -> str:
        """The grammar in llguidance's form, once it is known to compile."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        answer = self._ask(source)
        if answer is None:
            if self.close() == _TIMED_OUT:
                raise GrammarError(f"structured_outputs: compiling takes over {self._seconds:g} s")
            raise GrammarError("structured_outputs: it is too large or too deeply nested")
        if "error" in answer:
            raise GrammarError(f"structured_outputs: {guidance.cause_in(answer['error'])}")
        return answer["grammar"]

    def close(self) -> int | None:
        """End the process, and return its exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        with contextlib.suppress(BrokenPipeError), process:  # it ends with its input
            pass
        return process.wait()

    def _start(self) -> None:
        self.close()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "pagedkv.engine.structured.trial"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"},
            start_new_session=True,  # Ctrl-C is for the engine's process to handle
        )
        if self._ask([self._tokenizer, self._seconds]) is None:
            status = self.close()
            raise GrammarError(f"structured_outputs: the compiler did not start (status {status})")

    def _ask(self, question: Any) -> dict[str, str] | None:
        """`None` if the process has died."""
        process: Any = self._process
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(question).encode() + b"\n")
            process.stdin.flush()
        line = process.stdout.readline()
        return json.loads(line) if line.endswith(b"\n") else None


def _answer_all() -> None:
    tokenizer_source, seconds = json.loads(sys.stdin.readline())
    tokenizer = guidance.load_tokenizer(guidance.TokenizerSource(*tokenizer_source))
    _limit_memory()
    print("{}", flush=True)
    for line in sys.stdin:
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            grammar = guidance.translate(GrammarSource(*json.loads(line)))
            error = guidance.start_matcher(tokenizer, grammar).get_error()
        except (ValueError, RecursionError) as refusal:
            error = str(refusal)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps({"error": error} if error else {"grammar": grammar}), flush=True)


def _limit_memory() -> None:
    if sys.platform == "linux":  # the others have no such limit, or ignore it
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))


if __name__ == "__main__":
    threading.excepthook = lambda _: os._exit(_FAILED)
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_answer_all).start()
