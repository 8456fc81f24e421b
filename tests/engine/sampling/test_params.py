import copy
import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pagedkv.engine.sampling import SamplingParams
from pagedkv.engine.sampling import params as limits
from pagedkv.engine.sampling.params import checked_params, ending_token_ids
from pagedkv.errors import InvalidArgumentError

BAD_VALUES = {
    "n": [0, 1.0, True, None, limits.MAX_N + 1],
    "temperature": [math.nan, math.inf, -0.1, "1", None, 10**5000],
    "top_k": [-2, 1.5],
    "top_p": [0, 1.1, math.nan],
    "min_p": [-0.1, 1.1],
    "seed": [2**64, 0.5, "1"],
    "presence_penalty": [2.1, math.nan],
    "frequency_penalty": [-2.1],
    "repetition_penalty": [0, math.inf],
    "logit_bias": [
        [1],
        {-1: 1},
        {"1": 1},
        {1: math.nan},
        {1: math.inf},
        dict.fromkeys(range(1024), 1),
    ],
    "max_tokens": [-1, 2.0],
    "min_tokens": [-1, 17],
    "stop": ["", [""], [1], 1, b"x", "x" * 1025, ["x"] * 257],
    "stop_token_ids": [1, "1", [-1], [1.0], range(1025), np.array(1)],
    "ignore_eos": ["no"],
    "logprobs": [-2, True],
    "prompt_logprobs": [-2],
    "output_kind": ["delta", 1],
    "best_of": [2],
    "bad_words": ["x", 1],
    "allowed_token_ids": [1, "1"],
    "structured_outputs": [{"regex": "a"}],
    "guided_decoding": [{"regex": "a"}],
    "max_new_tokens": [5],
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_bad_values_and_unsupported_options_are_refused_by_name(name):
    for value in BAD_VALUES[name]:
        with pytest.raises(InvalidArgumentError, match=name):
            SamplingParams(**{name: value})


def test_stop_strings_need_text():
    with pytest.raises(InvalidArgumentError, match="detokenize"):
        SamplingParams(stop="x", detokenize=False)


def test_defaults_and_accepted_forms():
    default = SamplingParams()
    assert (default.n, default.temperature, default.top_k, default.max_tokens) == (1, 1, 0, 16)
    params = SamplingParams(stop="end", stop_token_ids=np.arange(2), top_k=np.int64(-1), seed=-1)
    assert (params.stop, params.stop_token_ids, params.seed) == (["end"], [0, 1], None)
    assert pickle.loads(pickle.dumps(params)) == copy.deepcopy(params) == params


@pytest.mark.parametrize(
    ("name", "fitting", "excessive"),
    [
        ("stop_token_ids", [9], [1, 10]),
        ("logit_bias", {9: 1}, {10: 1}),
        ("logprobs", 5, 6),
        ("prompt_logprobs", 5, 6),
        ("logprobs", 5, -1),
        ("temperature", 2, math.nan),
    ],
)
def test_an_engine_checks_its_copy_against_the_model(name, fitting, excessive):
    params = SamplingParams(**{name: fitting})
    checked = checked_params(params, vocab_size=10, max_logprobs=5)
    setattr(params, name, excessive)
    with pytest.raises(InvalidArgumentError, match=name):
        checked_params(params, vocab_size=10, max_logprobs=5)
    assert getattr(checked, name) == fitting


def test_ignore_eos_leaves_stop_token_ids():
    assert ending_token_ids(SamplingParams(stop_token_ids=[5]), [1, 2]) == {1, 2, 5}
    assert ending_token_ids(SamplingParams(stop_token_ids=[5], ignore_eos=True), [1, 2]) == {5}


def test_params_load_without_torch():
    code = "import sys; sys.modules['torch'] = None; from pagedkv import SamplingParams as P; P()"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3]).returncode == 0
    )
