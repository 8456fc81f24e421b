"""`/v1/responses`, through OpenAI's client."""

import json

import pytest

from tests.engine.dialects import TOOLS
from tests.engine.test_replies import NOW, OSLO, hermes
from tests.server.scripted import serve_scripted
from tests.server.test_api import check_valid

FLAT_TOOLS = [{"type": "function", "parameters": None, **each["function"]} for each in TOOLS]
EVERYTHING = f"<think>Hm</think>Só {hermes(*OSLO)}{hermes(*NOW)}"


@pytest.fixture(scope="module")
def live(way):
    with serve_scripted("hermes") as live:
        yield live


def summary(response):
    return [
        (each.name, each.arguments)
        if each.type == "function_call"
        else (each.type, each.content[0].text)
        for each in response.output
    ]


def both_ways(live, text, **request):
    """A whole response, and the one that ends a stream whose deltas must join to it."""
    live.replies[:], request = [text], {"model": "toy", "input": "Rain?"} | request
    whole = live.client.responses.create(**request)
    events = list(live.client.responses.create(**request, stream=True))
    for each in (whole, *events):
        check_valid(each)
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    last = events[-1].response
    deltas = [each for each in events if each.type.endswith(".delta")]
    joined = ["".join(e.delta for e in deltas if e.item_id == item.id) for item in last.output]
    assert joined == [text for _, text in summary(whole)]
    assert [each.item for each in events if each.type.endswith("item.done")] == last.output
    return whole, last


def test_thinking_text_and_calls_are_items(live):
    for response in both_ways(live, EVERYTHING, tools=FLAT_TOOLS):
        assert summary(response) == [("reasoning", "Hm"), ("message", "Só"), OSLO, NOW]
        assert (response.status, response.output_text) == ("completed", "Só")
        usage = response.usage
        assert usage.output_tokens == len(live.engine.get_tokenizer().encode(EVERYTHING)) + 1
        assert usage.output_tokens_details.reasoning_tokens == 3
        assert usage.total_tokens == usage.input_tokens + usage.output_tokens


def test_a_tool_loop_has_the_prompt_that_a_chat_has(live):
    live.replies[:] = [EVERYTHING, "Wet"]
    items = [{"role": "developer", "content": "brief"}, {"role": "user", "content": "Rain?"}]
    request = {"model": "toy", "instructions": "Be", "tools": FLAT_TOOLS, "store": False}
    with live.client.responses.stream(input=items, **request) as stream:
        items += (output := stream.get_final_response().output)
    items += [
        {"type": "function_call_output", "call_id": call.call_id, "output": call.name}
        for call in output[2:]
    ]
    assert live.client.responses.create(input=items, **request).output_text == "Wet"
    prompt = live.prompts[-1]

    messages = [{"role": "system", "content": "Be\n\nbrief"}, {"role": "user", "content": "Rain?"}]
    chat = {"model": "toy", "messages": messages, "tools": TOOLS}
    messages.append(live.client.chat.completions.create(**chat).choices[0].message)
    messages += [{"role": "tool", "content": name} for name in ("weather", "now")]
    live.client.chat.completions.create(**chat)
    assert prompt.partition("system")[2] == live.prompts[-1].partition("system")[2]
    assert "Hmassistant: Só<tool_call>" in prompt


def test_a_response_that_reaches_its_limit_is_incomplete(live):
    for response in both_ways(live, "Wet and cold", max_output_tokens=3):
        assert (response.output_text, response.output[0].status) == ("Wet", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"


def test_an_empty_reply_has_no_items(live):
    assert [each.output for each in both_ways(live, "")] == [[], []]


def test_a_failure_in_mid_stream_ends_it_with_the_cause():
    with serve_scripted("hermes") as live:  # with no reply to give, the model raises
        events = list(live.client.responses.create(model="toy", input="a", stream=True))
    check_valid(events[-1])
    assert (events[0].type, events[-1].type) == ("response.created", "response.failed")
    assert "the engine has failed" in events[-1].response.error.message


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"store": True}, "store", "not supported"),
        ({"previous_response_id": "a"}, "previous_response_id", "not supported"),
        ({"background": True}, "background", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include.0", "reasoning"),
        ({"text": {"format": {"type": "xml"}}}, "text.format.type", "'text'"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            "text.format",
            "type",
        ),
        ({"response_format": {"type": "json_object"}}, "response_format", "not supported"),
        ({"tools": [{"type": "web_search"}]}, "tools", "'web_search'"),
        ({"max_output_tokens": 2**40}, "max_output_tokens", "must be"),
        ({"input": []}, "input", "input must be"),
        ({"input": [7]}, "input", "input[0]"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input", "'item_reference'"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input", "'arguments'"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "image"),
        ({"input": "a" * 3000}, "input", "max_model_len"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_not_supported_is_refused_by_name(live, fields, param, words):
    status, text = live.fetch("/v1/responses", {"input": "a"} | fields)
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, param)
    assert words in error["message"]
