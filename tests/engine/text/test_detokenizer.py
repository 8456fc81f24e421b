import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pagedkv.engine.text.detokenizer import Detokenizer
from tests.engine.text.vocabularies import EOS, byte_fallback, byte_level

# Tokens 259 and 260 end one character and begin the next.
BYTE_LEVEL = byte_level([b" world", b"Hi", b"\xac\xe2\x82", b"a\xf0\x9f"])
BYTE_FALLBACK = byte_fallback(["▁world", "Hi", "▁", "▁\ufffd"])
WORLD, HI, UNKNOWN = 257, 258, 999
both_kinds = pytest.mark.parametrize(
    "vocabulary", [BYTE_LEVEL, BYTE_FALLBACK], ids=["gpt", "llama"]
)

fragments = st.sampled_from(
    [[WORLD], [HI], [259], [260], [EOS], [UNKNOWN], [10], [32], [0xFF], [0xE2], [0x82], [0xFF] * 15]
    + [list(text.encode()) for text in "é€🙂\ufffd"]
)
any_tokens = st.lists(fragments, max_size=12).map(lambda parts: [t for p in parts for t in p])


def pieces(vocabulary, prompt, token_ids, skip=True):
    detokenizer = Detokenizer(vocabulary, prompt, skip_special_tokens=skip)
    return [*map(detokenizer.add, token_ids), detokenizer.flush()]


@both_kinds
def test_a_character_across_tokens_comes_out_whole(vocabulary):
    result = pieces(vocabulary, [HI], "🙂中a".encode())
    assert result == ["", "", "", "🙂", "", "", "中", "a", ""]


@both_kinds
@pytest.mark.parametrize(
    "prompt",
    [[HI], [HI, 259], [HI, *[EOS] * 40], [0xFF] * 40, *map(str.encode, ["中文", "\ufffd", " "])],
)
def test_the_text_continues_the_prompt(vocabulary, prompt):
    assert "".join(pieces(vocabulary, prompt, [WORLD, WORLD])) == " world world"


@pytest.mark.parametrize("prompt", [[], [EOS]])
def test_at_the_start_of_a_text_only_a_word_mark_is_silent(prompt):
    assert "".join(pieces(BYTE_FALLBACK, prompt, [EOS, WORLD, WORLD])) == "world world"
    assert "".join(pieces(BYTE_FALLBACK, prompt, [259, WORLD])) == " world"
    assert "".join(pieces(BYTE_LEVEL, prompt, [WORLD])) == " world"


@both_kinds
def test_a_prompt_that_ends_in_mid_character_does_not_leak(vocabulary):
    assert "".join(pieces(vocabulary, [HI, 0xE2], [HI])) == "Hi"


@both_kinds
def test_special_and_unknown_tokens(vocabulary):
    assert "".join(pieces(vocabulary, [HI], [EOS, UNKNOWN, WORLD])) == " world"
    assert "".join(pieces(vocabulary, [HI], [EOS, UNKNOWN, WORLD], skip=False)) == "</s> world"


@both_kinds
def test_broken_bytes_harm_nothing_around_them(vocabulary):
    assert "".join(pieces(vocabulary, [HI], [10, 0xE2, WORLD, 0xE2])) == "\n\ufffd world\ufffd"


@both_kinds
def test_a_long_run_of_broken_bytes_is_not_held_back(vocabulary):
    assert pieces(vocabulary, [HI], [0xFF] * 200) == ["\ufffd"] * 200 + [""]


def test_a_long_run_of_tokens_that_all_end_in_mid_character():
    assert "".join(pieces(BYTE_LEVEL, [HI], [0xE2, 0x82, *[259] * 40, 0xAC])) == "€" * 41


@settings(max_examples=300)
@given(any_tokens, any_tokens, st.booleans())
def test_streaming_equals_decoding_at_once(prompt, token_ids, skip):
    for vocabulary in (BYTE_LEVEL, BYTE_FALLBACK):
        whole = Detokenizer(vocabulary, prompt, skip_special_tokens=skip).decode_all(token_ids)
        assert "".join(pieces(vocabulary, prompt, token_ids, skip)) == whole
    expected = BYTE_LEVEL.tokenizer.decode(token_ids, skip_special_tokens=skip)
    assert "".join(pieces(BYTE_LEVEL, prompt, token_ids, skip)) == expected
