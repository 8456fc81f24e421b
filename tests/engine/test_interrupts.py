"""Ctrl-C at every line of the engine's books, with a caller who then goes on stepping."""

import collections
import contextlib
import itertools
import sys

import pytest

from pagedkv import LLM, LLMEngine, RequestOutputKind, SamplingParams


class Interrupter:
    """Raises once, at the given line of those that run inside its `with` blocks."""

    books = ("llm_engine.py", "loop.py", "outputs.py", "stop.py")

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
        if not frame.f_code.co_filename.endswith(self.books):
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


@pytest.mark.parametrize(
    "kind",
    [pytest.param(RequestOutputKind.DELTA, marks=pytest.mark.slow), RequestOutputKind.FINAL_ONLY],
)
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


class Twice(Interrupter):
    """Raises when `method` of `target` has been called, and again at a line of the recovery."""

    books = (*Interrupter.books, "scheduler.py")

    def __init__(self, line_count, patch, target, method):
        super().__init__(line_count)
        original, calls = getattr(target, method), itertools.count()

        def interrupted(*arguments, **options):
            result = original(*arguments, **options)
            if next(calls) == 0:
                sys.settrace(self._trace)  # it sees only calls that begin from now on
                raise KeyboardInterrupt
            return result

        patch.setattr(target, method, interrupted)

    @contextlib.contextmanager
    def armed(self):
        tracer = sys.gettrace()
        try:
            with contextlib.suppress(KeyboardInterrupt):
                yield
        finally:
            sys.settrace(tracer)


def sweep_twice(target, method):
    for line_count in itertools.count():
        with pytest.MonkeyPatch.context() as patch:
            interrupter = Twice(line_count, patch, target, method)
            yield interrupter
        if not interrupter.has_raised:
            assert line_count > 20
            return


@pytest.mark.parametrize("place", ["launch", "commit", "_take_outputs"])
def test_a_second_interrupt_during_recovery_loses_nothing(engine, place):
    target = {"launch": engine._runner, "commit": engine._scheduler}.get(place, engine._loop)
    expected = run(engine, RequestOutputKind.DELTA, Interrupter(-1))
    for interrupter in sweep_twice(target, place):
        completions = run(engine, RequestOutputKind.DELTA, interrupter)
        for key, whole in expected.items():
            is_aborted = place == "commit" and completions[key] == ([], "", "abort")
            assert is_aborted or completions[key] == whole


@pytest.mark.parametrize("method", ["add", "abort"])
def test_a_request_is_gone_after_two_interrupts_while_it_came_or_went(engine, method):
    params = SamplingParams(max_tokens=2)
    for interrupter in sweep_twice(engine._scheduler, method):
        with interrupter.armed():
            engine.add_request("one", "hi", params)
            engine.add_request("two", "hi", params)
            engine.abort_request(["one", "two"])
        assert not engine.has_unfinished_requests()
        assert engine.stats().num_waiting == 0


def test_generate_works_after_a_second_interrupt():
    llm, params = LLM("toy", device="cpu", num_blocks=8), SamplingParams(seed=1, max_tokens=2)

    def generate():
        return [output.outputs for output in llm.generate(["a", "b"], params, use_tqdm=False)]

    expected = generate()
    for interrupter in sweep_twice(llm.llm_engine._runner, "launch"):
        with interrupter.armed():
            generate()
        assert generate() == expected
        assert llm.stats().num_free_blocks == 8
