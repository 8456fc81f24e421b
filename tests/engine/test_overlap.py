"""However requests are batched, overlapped, chunked or preempted, each gets the same output."""

import functools

from hypothesis import given, settings
from hypothesis import strategies as st

from pagedkv import LLM, LLMEngine, SamplingParams
from pagedkv.engine.model import load_model

EOS = 256
# Few likely tokens, so that EOS and stop strings come soon.
BIAS = {ord("a"): 9.0, ord("b"): 9.0, ord("c"): 9.0, EOS: 7.0}

prompts = st.builds(
    lambda shared, own: "abcabcabc"[:shared] + own,
    st.sampled_from([0, 4, 9]),
    st.text("abc", min_size=1, max_size=6),
)
params = st.builds(
    functools.partial(SamplingParams, logit_bias=BIAS),
    n=st.integers(1, 3),
    seed=st.integers(0, 3),
    temperature=st.sampled_from([0, 1, 1]),
    max_tokens=st.integers(2, 9),
    min_tokens=st.sampled_from([0, 2]),
    stop=st.sampled_from([None, "ab", ["cc", "bab"]]),
    ignore_eos=st.booleans(),
    frequency_penalty=st.sampled_from([0, 0.7]),
    logprobs=st.sampled_from([None, 1]),
    prompt_logprobs=st.sampled_from([None, None, 0]),
)
# The step in which a request arrives, and how many steps later it is aborted.
requests = st.tuples(prompts, params, st.integers(0, 4), st.none() | st.none() | st.integers(1, 6))
limits = st.fixed_dictionaries(
    {
        "block_size": st.sampled_from([2, 3]),
        "num_blocks": st.sampled_from([12, 12, 60]),
        "max_num_seqs": st.sampled_from([2, 6]),
        "max_num_batched_tokens": st.sampled_from([6, 32]),
    }
)


@functools.cache
def toy():
    loaded = load_model("toy", device="cpu")
    loaded.model.tokenizer = loaded.tokenizer
    return loaded.model


@functools.cache
def plain_llm():
    return LLM(toy(), device="cpu", num_blocks=16, max_num_seqs=1, enable_prefix_caching=False)


def summary(output):
    completions = [
        (part.token_ids, part.text, part.finish_reason, part.stop_reason, len(part.logprobs or ()))
        for part in output.outputs
    ]
    return completions, [list(entry or ()) for entry in output.prompt_logprobs or ()]


def run(requests, **options):
    """The last output of each request that was not aborted, and the engine's statistics."""
    engine = LLMEngine(toy(), device="cpu", max_model_len=32, **options)
    latest, aborted, now = {}, set(), 0
    while now <= 10 or engine.has_unfinished_requests():
        for index, (prompt, params, arrival, patience) in enumerate(requests):
            if now == arrival:
                engine.add_request(str(index), prompt, params)
            elif patience is not None and now == arrival + patience:
                engine.abort_request(str(index))
                aborted.add(str(index))
        for output in engine.step():
            assert output.request_id not in aborted
            latest[output.request_id] = output
        now += 1
    engine._tables.check()
    return latest, aborted, engine.stats()


def test_overlapped_and_synchronous_runs_agree():
    seen = set()

    @settings(max_examples=40)
    @given(st.lists(requests, min_size=2, max_size=5), limits)
    def check(requests, limits):
        alone = [plain_llm().generate(*request[:2], use_tqdm=False)[0] for request in requests]
        for overlaps in (False, True):
            latest, aborted, stats = run(requests, async_scheduling=overlaps, **limits)
            assert stats.num_free_blocks == stats.num_blocks
            for index, expected in enumerate(alone):
                output = latest.get(str(index))
                if str(index) not in aborted:
                    assert output.finished
                    assert summary(output) == summary(expected)
                    seen.update((part.finish_reason, part.stop_reason) for part in output.outputs)
                elif output is not None and not output.finished:
                    seen.add("abort")
                    for part, whole in zip(output.outputs, expected.outputs, strict=True):
                        assert part.token_ids == whole.token_ids[: len(part.token_ids)]
            if stats.num_preemptions:
                seen.add("preemption")

    check()
    assert seen >= {"abort", "preemption", ("stop", None), ("stop", "ab"), ("length", None)}


def test_the_next_step_is_launched_before_tokens_are_read(monkeypatch):
    engine = LLMEngine(toy(), device="cpu", async_scheduling=True)
    events = []

    def logged(name, function):
        return lambda *args: (events.append(name), function(*args))[1]

    monkeypatch.setattr(engine._runner, "launch", logged("launch", engine._runner.launch))
    monkeypatch.setattr(engine._loop, "_commit", logged("read", engine._loop._commit))
    engine.add_request("a", "abc", SamplingParams(max_tokens=3, ignore_eos=True))
    while engine.has_unfinished_requests():
        engine.step()
    assert events == ["launch", "launch", "read", "launch", "read", "read"]
