"""A text can be scored with no output, even if it fills the whole context."""

import pytest
import torch

from pagedkv import SamplingParams
from pagedkv.engine.model import load_model
from pagedkv.errors import ContextLengthError, InvalidArgumentError
from tests.engine.model.dense import dense_logits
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


def test_a_request_for_nothing_at_all_is_refused():
    with pytest.raises(InvalidArgumentError, match=r"max_tokens.*prompt_logprobs"):
        SamplingParams(max_tokens=0)
