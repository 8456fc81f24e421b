"""Ctrl-C at every line of the engine's books, with a caller who then goes on stepping."""

import collections
import contextlib
import itertools
import sys

import pytest

from pagedkv import LLMEngine, RequestOutputKind, SamplingParams

BOOKS = ("llm_engine.py", "outputs.py", "stop.py")


class Interrupter:
    """Raises once, at the given line of those that run inside its `with` blocks."""

    def __init__(self, line_count):
        self.lines_left = line_count

    @property
    def has_raised(self):
        return self.lines_left < 0

    @contextlib.contextmanager
    def armed(self):
        tracer = sys.gettrace()
        sys.settrace(tracer if self.has_raised else self._trace)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                yield
        finally:
            sys.settrace(tracer)

    def _trace(self, frame, event, _):
        if not frame.f_code.co_filename.endswith(BOOKS):
            return None
        if event == "line":
            self.lines_left -= 1
            if self.has_raised:
                raise KeyboardInterrupt
        return self._trace


def sweep():
    for line_count in itertools.count():
        interrupter = Interrupter(line_count)
        yield interrupter
        if not interrupter.has_raised:
            return


@pytest.fixture(scope="module")
def engine():
    return LLMEngine("toy", device="cpu", num_blocks=8, max_num_seqs=4, async_scheduling=True)


def drain(engine, interrupter):
    outputs = []
    for _ in range(8):
        with interrupter.armed():
            outputs += engine.step()
        if not engine.has_unfinished_requests():
            break
    assert not engine.has_unfinished_requests()
    assert engine.stats().num_free_blocks == engine.stats().num_blocks
    return outputs


def run(engine, kind, interrupter):
    """Each completion's tokens, text and finish reason, as its reader puts them together."""
    options = {"max_tokens": 2, "logit_bias": {ord("a"): 99}, "output_kind": kind}
    engine.add_request("long", "hi", SamplingParams(logprobs=0, prompt_logprobs=0, **options))
    engine.add_request("stopped", "hi", SamplingParams(n=2, stop="a", **options))
    outputs = drain(engine, interrupter)
    assert sorted(each.request_id for each in outputs if each.finished) == ["long", "stopped"]
    assert sum(output.prompt_logprobs is not None for output in outputs) == 1
    completions = collections.defaultdict(lambda: ([], "", None))
    for output in outputs:
        for part in output.outputs:
            assert part.logprobs is None or len(part.logprobs) == len(part.token_ids)
            key = output.request_id, part.index
            token_ids, text, reason = completions[key]
            assert reason is None
            completions[key] = token_ids + part.token_ids, text + part.text, part.finish_reason
    return completions


@pytest.mark.parametrize("kind", [RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY])
def test_a_completion_is_whole_or_ends_with_abort(engine, kind):
    expected, reasons = run(engine, kind, Interrupter(-1)), set()
    for interrupter in sweep():
        completions = run(engine, kind, interrupter)
        for key, whole in expected.items():
            token_ids, text, reason = completions[key]
            reasons.add(reason)
            if reason == "abort":
                assert token_ids == whole[0][: len(token_ids)]
                assert whole[1].startswith(text)
            else:
                assert completions[key] == whole
    assert reasons == {"length", "stop", "abort"}


def test_an_interrupted_abort_leaves_nothing_that_never_ends(engine):
    for interrupter in sweep():
        engine.add_request("id", "hi", SamplingParams(max_tokens=2, ignore_eos=True))
        engine.step()
        with interrupter.armed():
            engine.abort_request("id")
        is_kept = engine.has_unfinished_requests()
        assert sum(output.finished for output in drain(engine, Interrupter(-1))) == is_kept
