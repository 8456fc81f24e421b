import pytest
import torch

from bench import sampler


def test_peaked_probabilities_fall_as_a_power_of_the_rank():
    weights = sampler.peaked((2, 100), "cpu").exp().sort(descending=True).values
    torch.testing.assert_close(weights, torch.arange(1, 101).pow(-1.5).expand(2, -1))


@pytest.mark.parametrize("case", sampler.CASES.values(), ids=range(len(sampler.CASES)))
def test_only_the_greedy_case_always_takes_the_best_token(case):
    call = sampler.make_call(case, 2, "cpu")
    best = call.args[0].argmax(1)
    is_greedy = all(torch.equal(call(), best) for _ in range(16))
    assert is_greedy == (case is sampler.CASES["Greedy"])
