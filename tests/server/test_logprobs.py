"""Logprobs agree with the text that they come with, under a tokenizer in Llama 2's style."""

import json
import math

import pytest

from pagedkv.engine.outputs import Logprob
from tests.engine.text.vocabularies import CAT, word_marks
from tests.server.live import IGNORE_DEPRECATED, serve

# isort: split
from pagedkv.server.encoding import to_json
from pagedkv.server.logprobs import NO_PART, Scored, chat_logprobs

pytestmark = IGNORE_DEPRECATED
streamed_or_not = pytest.mark.parametrize("stream", [False, True])

BOS, EOS, VOCAB_SIZE = 1, 2, CAT + 1
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "eos_token_id": EOS,
}


@pytest.fixture(scope="module")
def live(tmp_path_factory, way):
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    options = {"tokenizer": word_marks(), "load_format": "dummy", "max_logprobs": VOCAB_SIZE}
    with serve(folder, engine_options=options) as live:
        yield live


def choices_of(reply, stream):
    return [chunk.choices[0] for chunk in reply] if stream else reply.choices


def complete(live, token_id, stream, **fields):
    """The text and the logprobs of a completion that only ever says `token_id`."""
    fields = {"max_tokens": 2, "logprobs": 0, "logit_bias": {token_id: 100}} | fields
    reply = live.client.completions.create(model="toy", stream=stream, **fields)
    text, columns = "", {}
    for choice in choices_of(reply, stream):
        text += choice.text
        for name, values in choice.logprobs.to_dict().items():
            columns.setdefault(name, []).extend(values)
    return text, columns


@streamed_or_not
@pytest.mark.parametrize(
    ("token_id", "fields", "text", "tokens", "offsets"),
    [
        (CAT, {"prompt": "a"}, " cat cat", [" cat", " cat"], [0, 4]),
        (CAT, {"prompt": [BOS]}, "cat cat", ["cat", " cat"], [0, 3]),
        (CAT, {"prompt": "a", "stop": "at c"}, " c", [" cat", " cat"], [0, 2]),
        (BOS, {"prompt": "a"}, "", ["<s>", "<s>"], [0, 0]),
        (
            CAT,
            {"prompt": "cat a", "echo": True},
            "cat a cat cat",
            ["<s>", "cat", " a", " cat", " cat"],
            [0, 0, 3, 5, 9],
        ),
        (
            EOS,
            {"prompt": [BOS, CAT], "echo": True},
            "<s> cat",
            ["<s>", " cat", "</s>"],
            [0, 3, 7],
        ),
    ],
)
def test_offsets_point_into_the_text(live, stream, token_id, fields, text, tokens, offsets):
    got, columns = complete(live, token_id, stream, **fields)
    assert (got, columns["tokens"], columns["text_offset"]) == (text, tokens, offsets)


def test_tokens_that_read_alike_keep_their_own_logprobs(live):
    alike = word_marks().convert_tokens_to_ids(["a", "<0x61>"])
    first, second = (
        complete(live, token_id, False, prompt="cat", max_tokens=1, logprobs=VOCAB_SIZE)[1]
        for token_id in alike
    )
    for own, other, other_id in [(first, second, alike[1]), (second, first, alike[0])]:
        [top] = own["top_logprobs"]
        assert (own["tokens"], len(top)) == (["a"], VOCAB_SIZE)
        assert [top["a"]] == own["token_logprobs"] != other["token_logprobs"]
        assert [top[f"token_id:{other_id}"]] == pytest.approx(other["token_logprobs"])


@streamed_or_not
@pytest.mark.parametrize(
    ("token_id", "fields", "pieces"),
    [
        (CAT, {}, ["cat", " cat"]),
        (CAT, {"continue_final_message": True}, [" cat", " cat"]),
        (CAT, {"stop": "at", "min_tokens": 1}, ["cat", " c"]),
        (BOS, {"stop": "<s>"}, [""]),
        (BOS, {"stop": "<s>", "include_stop_str_in_output": True}, ["<s>"]),
        (EOS, {}, [""]),
    ],
)
def test_the_bytes_of_a_chat_reply_join_to_its_content(live, stream, token_id, fields, pieces):
    reply = live.client.chat.completions.create(
        model="toy",
        messages=[{"role": "assistant", "content": "a"}],
        max_tokens=2,
        logprobs=True,
        logit_bias={token_id: 100},
        stream=stream,
        extra_body=fields,
    )
    choices = choices_of(reply, stream)
    content = "".join((each.delta if stream else each.message).content for each in choices)
    entries = [entry for each in choices for entry in each.logprobs.content]
    assert content == "".join(pieces)
    assert [bytes(entry.bytes).decode() for entry in entries] == pieces


@pytest.mark.parametrize("value", [-math.inf, math.nan])
def test_an_impossible_token_of_a_model_with_no_tokenizer(value):
    logprobs = chat_logprobs(None, [Scored(7, {7: Logprob(value, 1)}, NO_PART)], 0)
    [entry] = json.loads(b"".join(to_json(logprobs)))["content"]
    assert (entry["token"], entry["logprob"], entry["top_logprobs"]) == ("token_id:7", -9999, [])
