"""The ways to ask for speculative decoding, and what is refused."""

import argparse
import sys
import types

import pytest

from pagedkv import LLM, SampledAttention
from pagedkv.commands.engine_options import add_engine_arguments, engine_options
from pagedkv.engine.model import KVSpec
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.speculation.config import read_config
from pagedkv.errors import InvalidArgumentError
from tests.engine.layered import STATE, Layered

FULL = KVSpec(2, 1, 8)


class OneTooFew:
    def propose(self, batch, hidden):
        return batch.rows.new_zeros(len(hidden), batch.num_drafts - 1)


@pytest.mark.parametrize(
    ("given", "method", "max_drafts"),
    [
        ({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}, "ngram", 3),
        ({"model": "ngram", "num_speculative_tokens": 20, "revision": None}, "ngram", 7),
        ({"method": "ngram_gpu", "prompt_lookup_min": 20}, "ngram", 7),
        ({"model": "toy", "draft_tensor_parallel_size": 1}, "draft_model", 7),
        ({"proposer": "tests.engine.speculation.test_config:OneTooFew"}, "custom", 7),
    ],
)
def test_vllms_spellings_are_read(given, method, max_drafts):
    assert read_config(EngineOptions(speculative_config=given))[:2] == (method, max_drafts)


def test_the_flag_takes_json():
    add_engine_arguments(parser := argparse.ArgumentParser())
    options = engine_options(parser.parse_args(["--speculative-config", '{"method": "ngram"}']))
    assert read_config(EngineOptions.parse(options)).method == "ngram"


@pytest.mark.parametrize(
    ("given", "word"),
    [
        ("{method: ngram}", "not JSON"),
        (["ngram"], "must be a dict"),
        ({"num_speculative_tokens": 3}, "give"),
        ({"method": "eagle", "model": "toy"}, "'eagle'"),
        ({"method": "draft_model"}, "needs a 'model'"),
        ({"method": "ngram", "model": "toy"}, "'model' is not supported"),
        ({"method": "ngram", "num_speculative_token": 3}, "did you mean"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "ngram", "num_speculative_tokens": 2.5}, "num_speculative_tokens"),
        ({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}, "prompt_lookup_max"),
        ({"method": "ngram", "adaptive": "no"}, "adaptive"),
        ({"proposer": OneTooFew}, "an object with a method propose"),
        ({"proposer": "tests:Nothing"}, "cannot be loaded"),
    ],
)
def test_a_bad_config_is_refused_before_the_model_loads(given, word):
    with pytest.raises(InvalidArgumentError, match=f"speculative_config: .*{word}"):
        LLM("/no/such/folder", speculative_config=given)


def changed(model, **attributes):
    vars(model).update(attributes)
    return model


@pytest.mark.parametrize(
    ("specs", "config", "options", "word"),
    [
        ([FULL, STATE], {"method": "ngram"}, {}, "layer 1 is recurrent"),
        ([FULL], {"model": Layered(FULL, STATE)}, {}, "model: layer 1 is recurrent"),
        ([FULL], {"model": Layered(KVSpec(2, 1, 8, chunk=16))}, {}, "chunked"),
        ([FULL], {"model": changed(Layered(FULL), max_model_len=99)}, {}, "max_model_len"),
        ([FULL], {"model": "toy"}, {}, "vocabulary has 257"),
        ([FULL], {"proposer": OneTooFew()}, {}, r"must return .* \[1, 1\]"),
        ([FULL], {"method": "ngram"}, {"max_num_batched_tokens": 1}, "max_num_batched_tokens"),
        ([FULL], {"method": "ngram"}, {"sampled_attention": SampledAttention("prop")}, "sampled"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(specs, config, options, word):
    with pytest.raises(InvalidArgumentError, match=word):
        LLM(Layered(*specs), speculative_config=config, **options)


def test_a_draft_model_with_other_token_ids_is_refused():
    from pagedkv.engine.speculation.draft_model import _check_pair

    def loaded(vocabulary):
        tokenizer = types.SimpleNamespace(get_vocab=lambda: vocabulary)
        return types.SimpleNamespace(model=Layered(FULL), tokenizer=tokenizer)

    with pytest.raises(InvalidArgumentError, match="another id for 'b'"):
        _check_pair(loaded({"a": 0, "b": 1}), loaded({"b": 0, "a": 1}), None)


@pytest.mark.parametrize("off", [None, {}])
def test_switched_off_it_is_not_imported(monkeypatch, off):
    monkeypatch.setitem(sys.modules, "pagedkv.engine.speculation", None)
    llm = LLM(Layered(FULL), speculative_config=off)
    assert llm.generate([1, 2], use_tqdm=False)[0].finished
    assert llm.stats().num_draft_tokens == 0
