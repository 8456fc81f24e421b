"""Each token's bytes, under each kind of decoder."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models

from pagedkv.engine.text.detokenizer import Detokenizer
from pagedkv.engine.text.vocabulary import Vocabulary
from pagedkv.errors import InvalidArgumentError
from tests.engine.text.vocabularies import EOS, byte_fallback, byte_level


def decode(vocabulary, token_ids):
    return Detokenizer(vocabulary, (), skip_special_tokens=False).decode_all(token_ids)


@pytest.mark.parametrize("vocabulary", [byte_level([" é".encode()]), byte_fallback(["▁é"])])
def test_a_token_has_its_leading_space_and_its_part_of_a_character(vocabulary):
    assert list(map(vocabulary.token_bytes, range(256))) == [bytes([byte]) for byte in range(256)]
    assert list(map(vocabulary.token_bytes, [EOS, 257, 999])) == [b"</s>", " é".encode(), b""]


@pytest.mark.parametrize("word", ["Brücke", "kočka", "Ã©", "a b", "中文", "<|é|>"])
def test_a_word_added_to_a_byte_level_tokenizer_is_itself(word):
    assert decode(byte_level(added=[word]), [0xC3, 0xA9, 257, 33]) == f"é{word}!"


@pytest.mark.parametrize(
    ("decoder", "pieces"),
    [
        (decoders.Metaspace(), ["▁to", "ken", "▁é", "."]),
        (decoders.Metaspace(prepend_scheme="never"), ["▁to", "ken", "▁é", "."]),
        (decoders.WordPiece(), ["to", "##ken", "é", "."]),
        (decoders.Sequence([decoders.ByteLevel()]), ["Ġto", "Ã", "©", "."]),
        (decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()]), ["▁to", "<0x41>"]),
        (None, ["to", "ken"]),
    ],
)
def test_other_decoders_give_what_the_library_gives(decoder, pieces):
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    if decoder is not None:
        tokenizer.decoder = decoder
    token_ids = [*range(len(pieces))] * 2
    assert decode(Vocabulary(tokenizer), token_ids) == tokenizer.decode(token_ids)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
def test_every_token_of_a_real_vocabulary(name):
    tokenizer = Tokenizer.from_pretrained(name)
    token_ids = [*range(tokenizer.get_vocab_size())]
    random.Random(0).shuffle(token_ids)
    expected = tokenizer.decode(token_ids, skip_special_tokens=False)
    assert decode(Vocabulary(tokenizer), token_ids) == expected


def test_other_tokenizers_are_refused():
    with pytest.raises(InvalidArgumentError, match="tokenizer must"):
        Vocabulary(object())
