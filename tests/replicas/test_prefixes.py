"""Where requests go, with no cluster."""

import collections
import json

import pytest

pytest.importorskip("pydantic_core")

from pagedkv.ray import prefixes
from pagedkv.ray.prefixes import Directory, marks_of

IDLE = {"a": 0, "b": 0}


def marks(**fields):
    return marks_of(json.dumps(fields).encode())


def chat(*texts):
    return [{"role": "user", "content": text} for text in texts]


def send(directory, loads=IDLE, **fields):
    best = directory.rank(marks(**fields), loads)[0]
    directory.note(marks(**fields), best)
    return best


@pytest.mark.parametrize(
    "turn",
    [
        lambda name, count: {"prompt": name * 100 * count},
        lambda name, count: {"prompt": [name * 100 * count, "another"]},
        lambda name, count: {"prompt": [ord(name)] * 50 * count},
        lambda name, count: {"messages": chat(*[name] * count)},
        lambda name, count: {"input": chat(*[name] * count) if count > 1 else name},
        lambda name, count: {"messages": chat("rules " * 50, *[name] * count)},
        lambda name, count: {"messages": chat(*[name] * count), "tools": [{"name": "f"}]},
        lambda name, count: {"prompt": "same " * 20 * count, "cache_salt": name},
    ],
)
def test_conversations_spread_evenly_and_each_stays_where_it_began(turn):
    directory = Directory(4)
    homes = {name: send(directory, **turn(name, 1)) for name in "stuvwxyz"}
    assert collections.Counter(homes.values()) == {"a": 4, "b": 4}
    for count in range(2, 8):
        for name, home in homes.items():
            assert send(directory, IDLE | {home: 4}, **turn(name, count)) == home


def test_a_busy_replica_is_passed_over_but_stays_in_the_ranking():
    directory = Directory(4)
    assert send(directory, prompt="x" * 200) == "a"
    assert directory.rank(marks(prompt="x" * 300), {"a": 14, "b": 10}) == ["a", "b"]
    assert directory.rank(marks(prompt="x" * 300), {"a": 15, "b": 10}) == ["b", "a"]


def test_questions_on_a_long_document_stay_together():
    directory = Directory(4)
    homes = {send(directory, messages=chat("page " * 4000, str(index))) for index in range(16)}
    assert homes == {"a"}


def test_a_request_that_is_noted_again_is_no_new_branch():
    directory = Directory(4)
    for _ in range(5):
        assert send(directory, messages=chat("rules", "one")) == "a"
    assert send(directory, messages=chat("rules", "two")) == "a"


def test_what_a_lost_replica_had_is_forgotten():
    directory = Directory(4)
    assert send(directory, prompt="x" * 200) == "a"
    assert send(directory, {"b": 0}, prompt="y" * 200) == "b"
    directory.note(marks(prompt="x" * 200), "a")
    assert send(directory, {"a": 1, "b": 0}, prompt="x" * 200) == "b"


def test_the_oldest_marks_are_forgotten_from_their_end(monkeypatch):
    monkeypatch.setattr(prefixes, "MAX_MARKS", 6)
    directory, a_is_fuller = Directory(4), {"a": 1, "b": 0}
    for letter in "xy":
        send(directory, {"a": 0}, prompt=letter * 256)
    assert directory.rank(marks(prompt="x" * 256), a_is_fuller)[0] == "a"
    send(directory, {"a": 0}, prompt="z" * 128)
    assert directory.rank(marks(prompt="x" * 256), a_is_fuller)[0] == "b"


def test_the_largest_requests_have_few_marks():
    assert len(marks(prompt="x" * 2**22)) < 300
    assert len(marks(messages=[1] * 10_000)) == prefixes.MAX_PARTS


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"{", b"[]", b"\xff", b"[" * 10_000, b'{"prompt": "\\ud800"}', b'{"prompt": NaN}'),
        *(b'{"prompt": []}', b'{"prompt": [[]]}', b'{"prompt": {"0": 1}}', b'{"messages": 3}'),
        b'{"prompt": 1, "cache_salt": [{}]}',
        b'{"cache_salt": ' + b"9" * 5000 + b"}",
    ],
    ids=lambda body: repr(body[:30]),
)
def test_a_bad_body_is_left_to_the_server(body):
    assert marks_of(body) == []
