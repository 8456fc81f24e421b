"""`/tokenize`, `/detokenize` and `prompt_logprobs`, and the key on every route."""

import json

import pytest

from pagedkv import LLM, SamplingParams
from tests.engine.dialects import QUESTION, TOOLS
from tests.engine.gated import SMALL
from tests.engine.text.vocabularies import CAT, word_marks
from tests.server.live import JSON, serve

TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}"


@pytest.fixture(scope="module")
def live(way):
    with serve("toy", engine_options={"chat_template": TEMPLATE}) as live:
        yield live


def post(live, path, **body):
    status, text = live.fetch(path, body)
    assert status == 200, text
    return json.loads(text)


@pytest.mark.parametrize("text", ["", "Héllo 🚀", "a" * 5000])
def test_text_comes_back_from_its_tokens(live, text):
    tokens = list(text.encode())
    expected = {"count": len(tokens), "max_model_len": 2048, "tokens": tokens, "token_strs": None}
    assert post(live, "/tokenize", prompt=text) == expected
    assert post(live, "/detokenize", tokens=tokens, model="toy") == {"prompt": text}


def test_special_tokens_are_added_unless_asked_not_to():
    with serve("toy", engine_options={"tokenizer": word_marks()}) as live:
        reply = post(live, "/tokenize", prompt="cat", return_token_strs=True)
        assert (reply["tokens"], reply["token_strs"]) == ([1, CAT], ["<s>", "▁cat"])
        assert post(live, "/tokenize", prompt="cat", add_special_tokens=False)["tokens"] == [CAT]
        assert post(live, "/detokenize", tokens=[CAT, CAT, 2])["prompt"] == "cat cat</s>"


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_conversation_has_the_tokens_that_a_chat_gets(live, tools):
    request = {"messages": QUESTION, "tools": tools}
    chat = post(live, "/v1/chat/completions", **request, max_tokens=1, return_token_ids=True)
    tokens = post(live, "/tokenize", **request)["tokens"]
    assert tokens == chat["choices"][0]["prompt_token_ids"]
    assert bytes(tokens).endswith(b"[Rain?]")
    assert (b"weather" in bytes(tokens)) == bool(tools)


def test_prompt_logprobs_are_those_of_llm(live):
    llm = LLM("toy", device="cpu", **SMALL)
    [wanted] = llm.generate("[Rain?]", SamplingParams(prompt_logprobs=2), use_tqdm=False)
    expected = [
        {
            str(token_id): {
                "logprob": pytest.approx(score.logprob, abs=1e-4),
                "rank": score.rank,
                "decoded_token": score.decoded_token,
            }
            for token_id, score in scores.items()
        }
        for scores in wanted.prompt_logprobs[1:]
    ]
    text = {"prompt": "[Rain?]", "prompt_logprobs": 2}
    for holder in [
        *post(live, "/v1/completions", **text, max_tokens=0, n=2)["choices"],
        *post(live, "/v1/completions", **text, echo=True)["choices"],
        *post(live, "/v1/completions", **text, echo=True, logprobs=2)["choices"],
        post(live, "/v1/chat/completions", messages=QUESTION, prompt_logprobs=2, max_tokens=1),
    ]:
        assert holder["prompt_logprobs"] == [None, *expected]


@pytest.mark.parametrize("fields", [{"prompt_logprobs": 0}, {"echo": True, "logprobs": 0}])
def test_scoring_from_a_position_reuses_the_context(live, fields):
    def score(**more):
        reply = post(live, "/v1/completions", prompt="c" * 40, max_tokens=0, **fields, **more)
        [choice], hit = reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        if "echo" in fields:
            return choice["logprobs"]["token_logprobs"], hit
        return [each and each["99"]["logprob"] for each in choice["prompt_logprobs"]], hit

    whole, _ = score()
    assert score(prompt_logprobs_start=35) == (
        pytest.approx([None] * 35 + whole[35:], abs=1e-4),
        32,
    )


SCORED = {"prompt": "a", "prompt_logprobs": 1}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": QUESTION}, "prompt"),
        ("/tokenize", {"prompt": "a", "tools": TOOLS}, "tools"),
        ("/tokenize", {"prompt": "a" * (2**20 + 1)}, "prompt"),
        ("/tokenize", {"messages": QUESTION, "add_special_tokens": True}, "add_special_tokens"),
        ("/tokenize", {"messages": [7]}, "messages"),
        *[("/detokenize", {"tokens": each}, "tokens") for each in ("a", [-1], [257], [True], None)],
        ("/v1/completions", SCORED | {"prompt_logprobs_start": 2}, "prompt_logprobs_start"),
        ("/v1/completions", {"prompt": "a", "prompt_logprobs_start": 1}, "prompt_logprobs_start"),
        ("/v1/responses", {"input": "a", "prompt_logprobs_start": 1}, "prompt_logprobs_start"),
        ("/v1/completions", SCORED | {"stream": True}, "prompt_logprobs"),
        ("/v1/completions", SCORED | {"prompt_logprobs": 21}, "prompt_logprobs"),
        ("/v1/completions", SCORED | {"echo": True, "logprobs": 2}, "prompt_logprobs"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_refused_by_name(live, path, body, param):
    status, text = live.fetch(path, body)
    assert (status, json.loads(text)["error"]["param"]) == (400, param)


def test_every_route_that_does_work_needs_the_key():
    with serve("toy", api_key="secret") as live:
        bodies = {
            r.path: {} if "POST" in r.methods else None for r in live.server.config.app.routes
        }
        keyed = JSON | {"Authorization": "Bearer secret"}
        assert len(bodies) == 9
        assert all(live.fetch(*each, keyed)[0] != 401 for each in bodies.items())
        unguarded = [path for path, body in bodies.items() if live.fetch(path, body)[0] != 401]
        assert unguarded == ["/health", "/metrics"]
