import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedkv.engine.outputs import Logprob, RequestState
from pagedkv.engine.sampling import RequestOutputKind, SamplingParams
from pagedkv.errors import InvalidArgumentError
from tests.engine.text.vocabularies import EOS, byte_fallback, byte_level

VOCABULARY = byte_level()
each_kind = pytest.mark.parametrize("kind", RequestOutputKind)


def request(vocabulary=VOCABULARY, **options):
    return RequestState("id", "abc", list(b"abc"), SamplingParams(**options), vocabulary)


def run(state, token_ids, finish_reason="length"):
    """Feed all tokens, as an engine that runs ahead would, and collect the completion's outputs."""
    outputs = []
    for count, token_id in enumerate(token_ids, start=1):
        reason = finish_reason if count == len(token_ids) else None
        assert state.append(0, token_id, reason, {token_id: Logprob(-0.5, 1)}) == state.finished
        if output := state.take_output():
            outputs += output.outputs
    return outputs


@given(
    st.lists(st.sampled_from([b"a", b"b", b"\xe2", "🙂".encode(), "中".encode()]), min_size=1),
    st.lists(st.sampled_from(["ab", "b🙂", "中中", "aaa"]), max_size=2),
    st.sampled_from(["stop", "length"]),
    st.booleans(),
)
def test_every_kind_gives_the_same_completion(parts, stop, reason, include):
    options = {"stop": stop, "logprobs": 0, "include_stop_str_in_output": include}
    cumulative, deltas, [final] = (
        run(request(output_kind=kind, **options), b"".join(parts), reason)
        for kind in RequestOutputKind
    )
    assert cumulative[-1] == final
    for count, output in enumerate(cumulative, start=1):
        assert "".join(delta.text for delta in deltas[:count]) == output.text
        assert [token for delta in deltas[:count] for token in delta.token_ids] == output.token_ids
        assert [entry for delta in deltas[:count] for entry in delta.logprobs] == output.logprobs
        assert deltas[count - 1].cumulative_logprob == output.cumulative_logprob == -0.5 * count
        assert deltas[count - 1].finished() == output.finished() == (output is cumulative[-1])


@pytest.mark.parametrize(
    ("options", "reason", "expected"),
    [
        ({"stop": "b🙂"}, "length", ("a", 6, "stop", "b🙂")),
        ({"stop": "b🙂", "include_stop_str_in_output": True}, "length", ("ab🙂", 6, "stop", "b🙂")),
        ({"stop": "a", "min_tokens": 1}, "length", ("ab🙂", 7, "stop", "a")),
        ({"stop": "a."}, "length", ("ab🙂", 8, "stop", "a.")),
        ({"stop": "a.."}, "length", ("ab🙂a.", 8, "length", None)),
        ({"stop": "ca"}, "length", ("ab🙂a.", 8, "length", None)),
        ({"stop_token_ids": [46]}, "stop", ("ab🙂a", 8, "stop", 46)),
        ({}, "stop", ("ab🙂a", 8, "stop", None)),
        ({"detokenize": False}, "length", ("", 8, "length", None)),
    ],
)
def test_endings(options, reason, expected):
    last = run(request(**options), "ab🙂a.".encode(), reason)[-1]
    assert (last.text, len(last.token_ids), last.finish_reason, last.stop_reason) == expected
    assert last.logprobs is last.cumulative_logprob is None


@pytest.mark.parametrize(("skip", "text"), [(True, "a"), (False, "</s>a")])
@each_kind
def test_special_tokens(skip, text, kind):
    outputs = run(request(skip_special_tokens=skip, output_kind=kind), [EOS, 97])
    assert "".join(o.text for o in outputs[0 if kind is kind.DELTA else -1 :]) == text


@pytest.mark.parametrize(
    ("options", "text", "count", "stop_reason"),
    [
        ({"stop": "</s>"}, "a", 2, "</s>"),
        ({"stop": "</s>", "include_stop_str_in_output": True}, "a</s>", 2, "</s>"),
        ({"stop": "</s>", "skip_special_tokens": False}, "a", 2, "</s>"),
        ({"stop": "</s>", "min_tokens": 2}, "ab", 4, "</s>"),
        ({"stop": "</s>c"}, "ab", 5, "</s>c"),
        ({"stop": "b</s>"}, "a", 4, "b</s>"),
        ({"stop": ["</s>x", "bc"]}, "a", 5, "bc"),
        ({"stop": ["</s>x", "s"]}, "abc", 5, None),
    ],
)
@each_kind
def test_a_stop_string_may_spell_a_special_token(kind, options, text, count, stop_reason):
    outputs = run(request(output_kind=kind, **options), [97, EOS, 98, EOS, 99])
    parts = outputs[0 if kind is kind.DELTA else -1 :]
    assert "".join(part.text for part in parts) == text
    assert sum(len(part.token_ids) for part in parts) == count
    assert outputs[-1].stop_reason == stop_reason
    assert outputs[-1].finish_reason == ("stop" if stop_reason else "length")


@pytest.mark.parametrize("logprobs", [None, 0])
@pytest.mark.parametrize(("is_new", "first"), [(False, " cat"), (True, "cat")])
@each_kind
def test_a_new_message_does_not_continue_the_prompt(kind, is_new, first, logprobs):
    params = SamplingParams(output_kind=kind, logprobs=logprobs)
    state = RequestState("id", "a", [97], params, byte_fallback(["▁cat"]), starts_message=is_new)
    parts = run(state, [257, 257])[0 if kind is kind.DELTA else -1 :]
    assert "".join(part.text for part in parts) == first + " cat"
    if logprobs is not None:
        names = [entry[257].decoded_token for part in parts for entry in part.logprobs]
        assert names == [first, " cat"]


def test_a_token_does_not_copy_the_text_before_it():
    state = request(byte_level([b"x" * 10_000]), stop="@", output_kind=RequestOutputKind.FINAL_ONLY)
    for _ in range(100):
        state.append(0, 257)
    tracemalloc.start()
    state.append(0, 257)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000


@each_kind
def test_several_completions_and_an_abort(kind):
    state = request(n=3, stop="bc", output_kind=kind)
    state.append(2, 97, "length")
    state.append(0, 98)
    first = state.take_output()
    assert state.take_output() is None
    state.finish("abort")
    state.finish("abort")
    last = state.take_output()
    assert last.finished
    assert state.take_output() is None

    if kind is kind.FINAL_ONLY:
        assert first is None
    else:
        assert not first.finished
        assert [o.index for o in first.outputs] == ([0, 2] if kind is kind.DELTA else [0, 1, 2])
    expected = [(0, "b", "abort"), (1, "", "abort"), (2, "a", "length")]
    result = [(output.index, output.text, output.finish_reason) for output in last.outputs]
    assert result == expected[: 2 if kind is kind.DELTA else 3]


def test_prompt_logprobs_survive_recomputation_and_are_sent_once_in_deltas():
    state = request(prompt_logprobs=0, output_kind=RequestOutputKind.DELTA)
    state.add_prompt_logprobs(1, [{98: Logprob(-1.0)}])
    state.add_prompt_logprobs(1, [{98: Logprob(-9.0)}, {99: Logprob(-2.0)}, {0: Logprob(-9.0)}])
    state.append(0, 97)
    expected = [None, {98: Logprob(-1.0, None, "b")}, {99: Logprob(-2.0, None, "c")}]
    assert state.take_output().prompt_logprobs == expected
    state.append(0, 97)
    assert state.take_output().prompt_logprobs is None


def test_stop_strings_need_a_tokenizer():
    assert run(request(None), b"a")[-1].text == ""
    with pytest.raises(InvalidArgumentError, match="stop"):
        request(None, stop="a")
