"""A user's orders of admission and of eviction."""

import pytest

from pagedkv import SamplingParams
from pagedkv.cache import block_hashes
from pagedkv.cli import main
from pagedkv.errors import InvalidArgumentError
from tests.engine.kv.helpers import HOST, NOTHING, churn, start
from tests.engine.layered import Layered, generate_and_check, text
from tests.engine.test_layer_kinds import MODELS, PROMPTS
from tests.engine.test_llm import assert_idle, drain, generate, make

ONE = SamplingParams(max_tokens=1)


class Ranks:
    def __init__(self, rank=lambda _: 0):
        self.seen, self._rank = [], rank

    def rank(self, facts):
        self.seen.append(facts)
        return self._rank(facts)


def test_admission_follows_the_policy_within_a_priority():
    policy = Ranks(lambda request: -request.num_cached_tokens)
    llm = make(admission_policy=policy, max_num_seqs=1)
    generate(llm, text(13), NOTHING)
    engine = llm.llm_engine
    engine.add_request("last", text(13), ONE, priority=1)
    for name, prompt in (
        ("cold", text(9, 1)),
        ("gone", text(13)),
        ("some", text(5)),
        ("all", text(13)),
    ):
        engine.add_request(name, prompt, ONE)
    engine.abort_request("gone")
    assert list(drain(engine)) == ["all", "some", "cold", "last"]
    assert ("cold", 9, 0, 2) in policy.seen
    assert_idle(llm)


def test_eviction_follows_the_policy():
    policy = Ranks(lambda block: block.num_reuses)
    plain, frequent = make(), make(eviction_policy=policy)
    for llm in plain, frequent:
        for _ in range(2):
            generate(llm, text(9), NOTHING)
        churn(llm)
    assert [llm.count_cached_tokens(text(9)) for llm in (plain, frequent)] == [0, 8]
    assert (block_hashes(text(9), 4)[1], 4, 1) in policy.seen


@pytest.mark.parametrize("name", ["windows and full", "everything"])
def test_policies_change_no_result(name):
    model = Layered(*MODELS[name])
    policies = {
        "admission_policy": Ranks(lambda request: -request.num_tokens),
        "eviction_policy": Ranks(lambda block: block.position),
    }
    llm = start(model, num_blocks=12, **policies, **HOST)
    for _ in range(2):
        generate_and_check(llm, model, PROMPTS, n=2)


@pytest.mark.parametrize("option", ["admission_policy", "eviction_policy"])
def test_a_bad_policy_is_named_and_leaks_nothing(option):
    for bad in object(), Ranks, "no.such:Policy", "json:dumps":
        with pytest.raises(InvalidArgumentError, match=option):
            make(**{option: bad})
    llm = make(**{option: Ranks(lambda _: float("nan"))})
    with pytest.raises(InvalidArgumentError, match=f"{option}.rank must return a number"):
        generate(llm, text(9))
    assert_idle(llm)


def test_the_flags_reach_the_engine(tmp_path, capsys):
    policy = "examples.longest_prefix_first:LongestPrefixFirst"
    flags = f"--kv-store {tmp_path} --kv-store-size 0.01 --kv-offloading-size 0.001"
    flags += f" --model toy --max-tokens 1 --max-pinned-share 0.1 --admission-policy {policy}"
    for _ in range(2):
        assert not main(["generate", *flags.split(), "--block-size", "4", "Once upon a time"])
    assert "prefix hits: 12 of 16 prompt tokens (12 from the store)" in capsys.readouterr().err
