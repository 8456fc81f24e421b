"""Text that is far too long is refused without being tokenised to its end."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from pagedkv.engine.prompts import PromptReader
from pagedkv.errors import ContextLengthError


@pytest.fixture
def reader():
    """Its tokenizer drops spaces, so the length of a text alone proves nothing."""
    words = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    return PromptReader(tokenizer, vocab_size=1, max_model_len=100)


def test_it_is_judged_by_its_beginning(reader):
    with pytest.raises(ContextLengthError, match="1,600 tokens in its first 3,200 characters"):
        reader.read("a " * 10**6)


def test_long_text_of_few_tokens_is_read_whole(reader):
    assert reader.read(("a" + " " * 1000) * 99).token_ids == [0] * 99
