from hypothesis import given, settings
from hypothesis import strategies as st

from pagedkv.engine.text.stop import Hidden, SpecialStopStrings, StopStrings


def first_stop(text, stops, armed_from):
    for end in range(armed_from + 1, len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            return end, max(matches, key=len)
    return len(text), None


@settings(max_examples=300)
@given(
    st.lists(st.text("ab.", max_size=3), max_size=8),
    st.lists(st.text("ab.", min_size=1, max_size=4), min_size=1, max_size=3),
    st.booleans(),
    st.integers(0, 3),
)
def test_pieces_join_to_the_text_up_to_the_first_stop(pieces, stops, include, num_unarmed):
    text = "".join(pieces)
    end, stop = first_stop(text, stops, len("".join(pieces[:num_unarmed])))
    finder, streamed = StopStrings(stops, include=include), ""
    for index, piece in enumerate(pieces):
        if finder.matched is None:
            streamed += finder.add(piece, may_stop=index >= num_unarmed)
    assert finder.matched == stop
    assert streamed + finder.flush() == text[: end if include else end - len(stop or "")]


def test_only_a_possible_start_of_a_stop_is_held_back():
    finder = StopStrings(["</end>"], include=False)
    assert [finder.add(piece) for piece in ["a<", "/e", "x", "<b"]] == ["a", "", "</ex", "<b"]


def first_stop_among_specials(pieces, stops):
    """The text before the first match, and its stop string, found one character at a time."""
    written = ""
    for character in "".join(pieces):
        written += character
        shown = written.replace("#", "")
        matches = [
            ((written if "#" in stop else shown).removesuffix(stop).replace("#", ""), stop)
            for stop in stops
            if (written if "#" in stop else shown).endswith(stop)
        ]
        if matches:
            return matches
    return [(written.replace("#", ""), None)]


@settings(max_examples=500)
@given(
    st.lists(st.text("ab", max_size=3) | st.just(Hidden("#")), max_size=8),
    st.lists(st.text("ab#", min_size=1, max_size=4), min_size=1, max_size=3),
    st.booleans(),
)
def test_a_stop_matches_hidden_tokens_only_if_it_spells_them(pieces, stops, include):
    finder = SpecialStopStrings(stops, [stop for stop in stops if "#" in stop], include=include)
    streamed = "".join(map(finder.add, pieces)) + finder.flush()
    assert (streamed, finder.matched) in [
        (text + stop if include and stop else text, stop)
        for text, stop in first_stop_among_specials(pieces, stops)
    ]
