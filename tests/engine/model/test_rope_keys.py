"""RoPE's keys, wherever an edit of config.json has put them."""

import pytest
import torch

from pagedkv.engine.model import load_model
from pagedkv.engine.model.config import read_config
from pagedkv.engine.model.settings import Settings
from pagedkv.errors import CheckpointError
from tests.engine.model.conftest import SIZES

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

THETA = {"rope_theta": 1e6}
PLAIN = {"rope_type": "default"} | THETA
ORIGINAL = {"original_max_position_embeddings": 512}
YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def assert_means(written, meant):
    """`written` gives the frequencies that transformers computes from the tidy block `meant`."""
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    sizes = SIZES | {"head_dim": 64}
    ours = read_config(Settings({"model_type": "llama"} | sizes | written, "config.json")).rotary
    theirs = LlamaRotaryEmbedding(LlamaConfig(**sizes, rope_parameters=dict(meant)))
    torch.testing.assert_close(ours.frequencies, theirs.inv_freq, rtol=1e-5, atol=0)
    assert ours.amplitude == pytest.approx(theirs.attention_scaling)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"rope_parameters": PLAIN, "rope_scaling": YARN | ORIGINAL}, YARN | ORIGINAL | THETA),
        ({"rope_parameters": PLAIN, "rope_scaling": None}, PLAIN),
        ({"rope_parameters": PLAIN, "rope_scaling": {}} | THETA, PLAIN),
        ({"rope_parameters": YARN | THETA, "rope_scaling": YARN}, YARN | THETA),
        ({"rope_scaling": {"rope_theta": None}} | THETA, PLAIN),
        ({"rope_scaling": {"rope_type": None, "type": "yarn", "factor": 4.0}}, YARN),
        ({"rope_scaling": YARN} | ORIGINAL, YARN | ORIGINAL),
        ({"rope_scaling": LLAMA3} | ORIGINAL, LLAMA3 | ORIGINAL),
        ({"rope_scaling": YARN | {"truncate": None}}, YARN | {"truncate": False}),
        ({"rope_scaling": YARN | ORIGINAL | {"factor": None}}, YARN | ORIGINAL | {"factor": 8.0}),
        (THETA | ORIGINAL, PLAIN),
    ],
)
def test_a_key_is_found_wherever_it_stands(written, meant):
    assert_means(written, meant)


@pytest.mark.parametrize(
    ("written", "meant", "ignored"),
    [
        ({"rope_parameters": PLAIN, "rope_theta": 1e4}, PLAIN, "^config.json: rope_theta"),
        (
            {"rope_scaling": YARN | {"original_max_position_embeddings": 64}} | ORIGINAL,
            YARN | ORIGINAL,
            "rope_scaling in config.json: original_max_position_embeddings",
        ),
        (
            {"rope_parameters": LLAMA3 | THETA, "rope_scaling": YARN},
            YARN | THETA,
            "rope_parameters in config.json: rope_type, factor, low_freq_factor, high_freq_factor",
        ),
        ({"rope_scaling": LLAMA3 | {"type": "linear"}}, LLAMA3, ": type will be .* type='llama3'"),
        (
            {"rope_parameters": PLAIN, "rope_scaling": YARN, "rope_theta": 5e5},
            YARN | {"rope_theta": 5e5},
            "rope_parameters in config.json: rope_theta",
        ),
        ({"rope_parameters": PLAIN | {"factor": 4.0}}, PLAIN, "'default' does not read factor"),
        ({"rope_scaling": YARN | {"attn_factor": 0.9}}, YARN, "'yarn' does not read attn_factor"),
        ({"rope_parameters": PLAIN, "rope_scalling": YARN}, PLAIN, "rope_scalling.*rope_scaling"),
        ({"rope_parameters": PLAIN, "ROPE_THETA": 5}, PLAIN, "ROPE_THETA.*rope_theta"),
    ],
)
def test_a_key_without_effect_gets_a_warning(written, meant, ignored):
    with pytest.warns(RuntimeWarning, match=ignored):
        assert_means(written, meant)


@pytest.mark.parametrize(
    ("written", "named"),
    [
        (
            {"rope_parameters": {"partial_rotary_factor": 0.5}, "rope_scaling": YARN},
            "rope_parameters in .*partial_rotary_factor",
        ),
        ({"rope_parameters": {"full_attention": PLAIN}, "rope_scaling": YARN}, "differs by layer"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "proportional"),
        ({"rope_theta": "1e6", "rope_scaling": YARN}, r"^\S+config.json: rope_theta"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(write_config, written, named):
    with pytest.raises(CheckpointError, match=named):
        load_model(write_config(**written), load_format="dummy")
