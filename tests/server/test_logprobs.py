"""Tokens are spelt in their true bytes, and logprobs fit into JSON."""

import math

import pytest

pytest.importorskip("fastapi")

from tokenizers import Tokenizer, decoders, models

from pagedkv.engine.outputs import Logprob
from pagedkv.server.logprobs import Spelling, chat_logprobs


def test_a_byte_fallback_vocabulary():
    tokenizer = Tokenizer(models.BPE({"▁é": 0, "<0xE2>": 1, "\ufffd": 2}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    spelling = Spelling(tokenizer)
    assert [spelling.token_name(token) for token in range(4)] == [" é", "bytes:\\xe2", "\ufffd", ""]


@pytest.mark.parametrize("value", [-math.inf, math.nan])
def test_an_impossible_token_of_a_model_with_no_tokenizer(value):
    [entry] = chat_logprobs(Spelling(None), [7], [{7: Logprob(value, 1)}], 0)["content"]
    assert (entry["token"], entry["logprob"], entry["top_logprobs"]) == ("token_id:7", -9999, [])
