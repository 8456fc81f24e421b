"""With generation_config="auto", the checkpoint fills in what a request does not give."""

import json

import pytest

from tests.engine.text.vocabularies import word_marks
from tests.server.live import serve
from tests.server.test_logprobs import CONFIG

CONTEXT = 40
ROUTES = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
}


def lengths(live, **fields):
    """The tokens that each route makes, or `None` where it fills the context."""
    for path, prompt in ROUTES.items():
        usage = json.loads(live.fetch(path, prompt | fields | {"ignore_eos": True})[1])["usage"]
        yield None if usage["total_tokens"] == CONTEXT else usage["completion_tokens"]


def serve_checkpoint(folder, defaults, generation_config="auto"):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    options = {"tokenizer": word_marks(), "load_format": "dummy", "max_model_len": CONTEXT}
    return serve(folder, engine_options=options | {"generation_config": generation_config})


@pytest.mark.parametrize(
    ("defaults", "generation_config", "expected"),
    [
        ({"max_new_tokens": 5}, "auto", [5, 5]),
        ({"max_new_tokens": 16}, "auto", [16, 16]),
        ({"max_new_tokens": 5}, None, [16, None]),
        ({"top_k": 1}, "auto", [16, None]),
    ],
)
def test_the_default_length(tmp_path, defaults, generation_config, expected):
    with serve_checkpoint(tmp_path, defaults, generation_config) as live:
        assert list(lengths(live)) == expected


def test_a_request_wins_over_the_checkpoint(tmp_path):
    def samples(**fields):
        body = {"prompt": "a", "n": 4, "seed": 0, "return_token_ids": True} | fields
        choices = json.loads(live.fetch("/v1/completions", body)[1])["choices"]
        return {tuple(choice["token_ids"]) for choice in choices}

    with serve_checkpoint(tmp_path, {"max_new_tokens": 5, "top_k": 1}) as live:
        assert list(lengths(live, max_tokens=16)) == [16, 16]
        assert list(lengths(live, min_tokens=18)) == [18, 18]
        assert (len(samples()), len(samples(top_k=0))) == (1, 4)
