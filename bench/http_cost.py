"""The server's CPU time for each streamed token, with a stand-in for the model.

    python -m bench.http_cost --streams 1 32 256

The stand-in gives every request a token each `--step-ms`, and sleeps in between, as the engine
does while the GPU works. All else is real: text, streams, HTTP and sockets. The event loop's time
is what the engine's thread loses, since the two share an interpreter.
"""

import argparse
import contextlib
import gc
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from bench.http_load import HOST, Load, describe, measure, parse_loads


def stand_in_engine(step_seconds: float) -> Any:
    # Not at the top, where each of the clients' processes would load torch too.
    from pagedkv import AsyncLLMEngine, LLMEngine

    class StandIn(LLMEngine):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options)
            self._left: dict[Any, int] = {}
            self._due = 0.0

        def submit(self, request: Any) -> None:
            self._left[request] = request.params.max_tokens

        def abort_request(self, request_ids: Any) -> None:
            self._left = {key: n for key, n in self._left.items() if key.request_id != request_ids}

        def step(self) -> list[Any]:
            time.sleep(max(0, self._due - time.monotonic()))
            self._due = time.monotonic() + step_seconds
            for request, left in self._left.items():
                request.state.append(0, ord("a") + left % 26, "length" if left == 1 else None)
            outputs = [request.state.take_output() for request in self._left]
            self._left = {request: left - 1 for request, left in self._left.items() if left > 1}
            return outputs

    with mock.patch("pagedkv.engine.async_engine.LLMEngine", StandIn):
        return AsyncLLMEngine("toy", device="cpu", num_blocks=256)


@contextlib.contextmanager
def serving(step_seconds: float) -> Iterator[tuple[int, int]]:
    """The server's port, and the CPU clock of its event loop's thread."""
    from pagedkv.server import create_app
    from pagedkv.server.serving import BACKLOG, Server, bind

    engine = stand_in_engine(step_seconds)
    server = Server(create_app(engine, "toy"), engine, drain_seconds=1, access_log=False)
    with bind(HOST, 0) as listener:
        listener.listen(BACKLOG)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield listener.getsockname()[1], time.pthread_getcpuclockid(thread.ident or 0)
        finally:
            server.should_exit = True
            thread.join()
            engine.shutdown()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, default=6.0)
    arguments, loads = parse_loads(parser)
    with serving(arguments.step_ms / 1000) as (port, loop_clock):
        measure(Load(port, 1, rounds=1, tokens_out=2, chat=arguments.chat))  # lazy imports
        gc.collect()
        gc.freeze()  # as `pagedkv serve` does
        for load in loads:
            loop, whole = time.clock_gettime(loop_clock), time.process_time()
            result = measure(load._replace(port=port))
            loop, whole = time.clock_gettime(loop_clock) - loop, time.process_time() - whole
            scale = 1e6 / result.num_tokens
            print(describe(load, result))
            print(f"  CPU µs a token: {loop * scale:.1f} in the loop, {whole * scale:.1f} in all")
    return 0


if __name__ == "__main__":
    sys.exit(main())
