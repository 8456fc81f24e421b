"""`pagedkv serve` seldom runs the collector, so a request must be freed without it."""

import gc

import pytest

from pagedkv.engine import loop
from tests.server.live import serve, wait_until

FAILING = {"allowed_token_ids": [97], "structured_outputs": {"choice": ["ab"]}}


@pytest.fixture(scope="module")
def live(way):
    with serve("toy") as live:
        yield live


def ours_in_cycles(action):
    while gc.collect():  # an earlier test's engine takes two, since it has a finaliser
        pass
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        action()
        gc.collect()
        kinds = {type(each) for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    return {kind for kind in kinds if str(kind.__module__).startswith("pagedkv")}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [{}, {"prompt": [-1]}, {"prompt": "a" * 5000}, {"n": "two"}, FAILING],
    ids=["answered", "bad token", "too long", "bad field", "failed constraint"],
)
def test_a_request_leaves_no_cycle(live, fields, stream, monkeypatch):
    monkeypatch.setattr(loop.logger, "disabled", True)  # pytest keeps the errors that are logged

    def ask():
        for _ in range(3):  # the next one displaces what a thread's last variables hold
            live.fetch("/v1/completions", {"prompt": "a", "stream": stream} | fields)
        wait_until(lambda: not live.engine.stats().num_running)

    ask()  # a first call may import, which makes cycles
    assert not ours_in_cycles(ask)
