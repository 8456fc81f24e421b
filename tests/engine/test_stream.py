"""Deltas that nobody has read yet are merged."""

import asyncio
import tracemalloc

from pagedkv.engine.outputs import CompletionOutput, RequestOutput
from pagedkv.engine.stream import OutputStream


def put(stream, index, text, finished=False):
    completion = CompletionOutput(index, text, [len(text)])
    stream.put(RequestOutput("id", None, [0], None, [completion], finished))


def test_merging_a_delta_does_not_copy_the_text_before_it():
    stream = OutputStream(1, is_delta=True, on_close=list)
    put(stream, 1, "a" * 1_000_000)
    put(stream, 0, "b")
    tracemalloc.start()
    put(stream, 1, "cd", finished=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000

    output = asyncio.run(stream.__anext__())
    assert output.finished
    assert output.outputs == [
        CompletionOutput(0, "b", [1]),
        CompletionOutput(1, "a" * 1_000_000 + "cd", [1_000_000, 2]),
    ]
