"""A text can be scored with no output, even if it fills the whole context."""

import pytest
import torch

from pagedkv import LLM, RequestOutputKind, SamplingParams
from pagedkv.engine.model import load_model
from pagedkv.engine.outputs import Logprob, RequestState
from pagedkv.errors import ContextLengthError, InvalidArgumentError
from tests.engine.layered import Layered, text
from tests.engine.model.dense import dense_logits
from tests.engine.test_layer_kinds import MODELS, SMALL
from tests.engine.test_llm import GREEDY, assert_idle, generate, make, tokens

FULL = list(b"seventeen tokens!")  # its last chunk is a single token


@pytest.fixture(scope="module", params=[False, True], ids=["in turn", "overlapped"])
def llm(request):
    return make(max_model_len=len(FULL), async_scheduling=request.param)


@pytest.mark.parametrize(("length", "max_tokens"), [(17, 0), (17, 1), (8, 0), (1, 0)])
@pytest.mark.parametrize("n", [1, 3])
def test_every_token_is_scored_and_none_is_made(llm, length, max_tokens, n):
    prompt = FULL[:length]
    params = SamplingParams(max_tokens=max_tokens, prompt_logprobs=1, logprobs=1, n=n)
    output, neighbour = generate(llm, [prompt, "hello"], [params, GREEDY])

    dense = dense_logits(load_model("toy", device="cpu"), torch.tensor(prompt)).log_softmax(-1)
    first, *entries = output.prompt_logprobs
    scores = [entry[token].logprob for entry, token in zip(entries, prompt[1:], strict=True)]
    assert first is None
    torch.testing.assert_close(torch.tensor(scores), dense[range(length - 1), prompt[1:]])
    completions = [(each.text, each.token_ids, each.finish_reason) for each in output.outputs]
    assert completions == [("", [], "length")] * n
    assert tokens([neighbour]) == tokens(generate(llm, "hello"))
    assert_idle(llm)


def test_a_text_that_is_preempted_while_it_is_scored_gets_the_same_scores(llm):
    def scores(output):
        entries = zip(output.prompt_logprobs[1:], FULL[1:], strict=True)
        return [entry[token].logprob for entry, token in entries]

    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    tight = make(max_model_len=len(FULL), num_blocks=6, max_num_batched_tokens=4)
    _, preempted = generate(tight, ["abc", FULL], [GREEDY, params])
    assert tight.stats().num_preemptions > 0
    assert scores(preempted) == pytest.approx(scores(generate(llm, FULL, params)[0]), abs=1e-5)


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ([*FULL, 1], {"max_tokens": 0, "prompt_logprobs": 0}),
        (FULL, {"max_tokens": 1}),
        (FULL, {"max_tokens": 2, "prompt_logprobs": 0}),
        (FULL, {"max_tokens": 1, "min_tokens": 1, "prompt_logprobs": 0}),
    ],
)
def test_what_needs_more_room_is_refused(llm, prompt, options):
    with pytest.raises(ContextLengthError, match=f"has {len(prompt)} tokens"):
        generate(llm, prompt, SamplingParams(**options))


def test_a_request_for_no_token_only_fills_the_cache():
    llm = make(max_model_len=len(FULL))
    [output] = generate(llm, FULL, SamplingParams(max_tokens=0))
    assert (output.prompt_logprobs, output.outputs[0].token_ids) == (None, [])
    assert (output.outputs[0].finish_reason, llm.count_cached_tokens(FULL)) == ("length", 16)


@pytest.mark.parametrize("options", [{"max_tokens": 0}, {"max_tokens": 2, "n": 3}])
@pytest.mark.parametrize("name", ["shapes", "windows and full", "latent", "everything"])
def test_choices_share_their_context(name, options):
    model = Layered(*MODELS[name])
    llm = LLM(model, num_blocks=100, async_scheduling=True, **SMALL)
    prompts = [text(22) + text(3, choice) for choice in range(1, 5)]
    params = SamplingParams(prompt_logprobs=1, prompt_logprobs_start=22, **options)
    outputs = generate(llm, prompts, params)
    assert [output.num_cached_tokens for output in outputs] == [0, 20, 20, 20]
    for prompt, output in zip(prompts, outputs, strict=True):
        assert output.prompt_logprobs[:22] == [None] * 22
        scored = zip(output.prompt_logprobs[22:], prompt[22:], strict=True)
        right = model.logprobs(prompt)[range(21, 24), prompt[22:]].tolist()
        assert [entry[token].logprob for entry, token in scored] == pytest.approx(right, abs=1e-3)


@pytest.mark.parametrize(("start", "num_cached"), [(0, 0), (4, 0), (5, 4), (12, 8), (17, 16)])
def test_a_hit_ends_before_the_token_that_scores_the_first(llm, start, num_cached):
    [whole] = generate(llm, FULL, SamplingParams(max_tokens=0, prompt_logprobs=0))
    params = SamplingParams(max_tokens=0, prompt_logprobs=0, prompt_logprobs_start=start)
    [part] = generate(llm, FULL, params)
    assert (part.num_cached_tokens, len(part.prompt_logprobs)) == (num_cached, len(FULL))
    for at in range(max(1, start), len(FULL)):
        ours, right = (each.prompt_logprobs[at][FULL[at]].logprob for each in (part, whole))
        assert ours == pytest.approx(right, abs=1e-5)


def test_a_start_that_means_nothing_is_refused(llm):
    for options in {"prompt_logprobs": None}, {"prompt_logprobs_start": -1}, {}:
        options = {"prompt_logprobs": 0, "prompt_logprobs_start": 6} | options
        with pytest.raises(InvalidArgumentError, match="prompt_logprobs_start"):
            generate(llm, "hello", SamplingParams(**options))


@pytest.mark.parametrize("kind", [RequestOutputKind.DELTA, RequestOutputKind.CUMULATIVE])
def test_the_first_output_has_all_scores_even_if_another_sample_comes_first(kind):
    """As when sample 0, which scores the prompt, is preempted or waits for a tier."""
    params = SamplingParams(n=2, prompt_logprobs=0, output_kind=kind)
    state = RequestState("id", None, [5, 6], params, None)
    state.append(1, 7)
    assert state.take_output() is None
    state.add_prompt_logprobs(1, [scores := {6: Logprob(-1.0)}])
    state.append(0, 8)
    output = state.take_output()
    assert output.prompt_logprobs == [None, scores]
    assert [each.token_ids for each in output.outputs] == [[8], [7]]
