"""The parts of a text's tokens join to that text, and each lies where it says."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers

from pagedkv.engine.outputs import RequestState
from pagedkv.engine.sampling import RequestOutputKind, SamplingParams
from pagedkv.engine.text.alignment import Aligner, decoded_parts, encoded_parts
from pagedkv.engine.text.stop import special_stops
from pagedkv.engine.text.vocabulary import Vocabulary
from tests.engine.text.vocabularies import CAT, EOS, byte_fallback, byte_level, word_marks

VOCABULARIES = [byte_level([b" ab", b"\xa9b\xc3"]), byte_fallback(["▁ab", "▁"])]
WORD_MARKS = Vocabulary(word_marks())


def check(parts, text):
    assert b"".join(part.data for part in parts).decode(errors="replace") == text
    assert [part.offset for part in parts] == sorted(part.offset for part in parts)
    before = b""
    for part in parts:
        assert part.offset <= len(text)
        if part.data:
            assert part.offset == len((before + part.data[:1]).decode(errors="replace")) - 1
        before += part.data


def follow(vocabulary, prompt, token_ids, ending, **options):
    """The text and the parts that are known after each delta."""
    params = SamplingParams(output_kind=RequestOutputKind.DELTA, max_tokens=None, **options)
    state = RequestState("id", None, prompt, params, vocabulary)
    aligner = Aligner(vocabulary, prompt, params, special_stops(vocabulary, params))
    text, parts = "", []
    for count, token_id in enumerate(token_ids, start=1):
        has_ended = state.append(0, token_id, ending if count == len(token_ids) else None)
        [delta] = state.take_output().outputs
        text += delta.text
        parts += aligner.add(delta.text, delta.token_ids, delta.finish_reason, delta.stop_reason)
        yield text, parts
        if has_ended:
            assert len(parts) == count
            return


@settings(max_examples=1000)
@given(
    st.sampled_from(VOCABULARIES),
    st.sampled_from([[EOS], [97]]),
    st.lists(st.sampled_from([97, 98, 0xC3, 0xA9, 0xFF, EOS, 257, 258, 999]), min_size=1),
    st.sampled_from(["stop", "length"]),
    st.fixed_dictionaries(
        {
            "stop": st.lists(st.sampled_from(["b", "ba", "é", "</s>", "b</s>a", "</s> a", "s"])),
            "include_stop_str_in_output": st.booleans(),
            "skip_special_tokens": st.booleans(),
            "min_tokens": st.integers(0, 2),
        }
    ),
)
def test_a_completions_parts_join_to_its_text(vocabulary, prompt, token_ids, ending, options):
    for text, parts in follow(vocabulary, prompt, token_ids, ending, **options):
        assert all(part.offset <= len(text) for part in parts)
    check(parts, text)


def test_a_part_comes_with_the_text_that_completes_it():
    deltas = follow(byte_level(), [97], "aéxyx!".encode(), "length", stop="x!")
    counts = [(text, len(parts)) for text, parts in deltas]
    assert counts == [
        ("a", 1),
        ("a", 1),
        ("aé", 3),
        ("aé", 3),
        ("aéxy", 5),
        ("aéxy", 5),
        ("aéxy", 7),
    ]


def placed(parts):
    return [(part.spelling, part.offset) for part in parts]


def parts_of(vocabulary, text):
    return encoded_parts(vocabulary, text, vocabulary.tokenizer.encode(text).ids)


def test_what_a_tokenizer_adds_to_a_text_takes_no_room_in_it():
    expected = [(b"<s>", 0), (b"cat", 0), (b" ", 3), (b"\xc3", 4), (b"\xa9", 4), (b" a", 5)]
    assert placed(parts_of(WORD_MARKS, "cat é a")) == expected
    assert placed(parts_of(WORD_MARKS, "t")) == [(b"<s>", 0), (b"", 0), (b"t", 0)]


def test_a_prompt_of_token_ids_shows_its_special_tokens():
    assert placed(decoded_parts(WORD_MARKS, [1, CAT])) == [(b"<s>", 0), (b" cat", 3)]
    assert placed(decoded_parts(WORD_MARKS, [CAT, CAT])) == [(b"cat", 0), (b" cat", 3)]


def test_tokens_of_a_normalised_text_are_spelt_as_the_text_has_them():
    tokenizer = word_marks().backend_tokenizer
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    parts = parts_of(Vocabulary(tokenizer), "CAT \N{FULLWIDTH LATIN SMALL LETTER A} cat")
    assert placed(parts) == [(b"<s>", 0), (b"CAT", 0), (b" \xef\xbd\x81", 3), (b" cat", 5)]


texts = st.lists(st.sampled_from([*" \n\ufffd▁é🙂ﬁ", "e\u0301", "cat", "<s>"]), min_size=1)


@given(texts.map("".join))
def test_a_prompts_parts_join_to_its_text(text):
    check(parts_of(WORD_MARKS, text), text)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "FacebookAI/roberta-base"])
def test_real_tokenizers(name):
    vocabulary = Vocabulary(Tokenizer.from_pretrained(name))
    text = "Steps:\n\n1.  Go to the  Brücke 🙂 中文 now "
    parts = parts_of(vocabulary, text)
    check(parts, text)
    token_ids = vocabulary.tokenizer.encode(text).ids
    assert [part.spelling for part in parts] == list(map(vocabulary.token_bytes, token_ids))
