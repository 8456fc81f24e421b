"""Formats and required calls hold over HTTP, even for a model that writes noise."""

import asyncio
import json
from typing import Literal

import pytest

from tests.server.live import IGNORE_DEPRECATED, serve, wait_until

pydantic = pytest.importorskip("pydantic")
openai = pytest.importorskip("openai")

from tests.engine.dialects import QUESTION  # noqa: E402
from tests.server.scripted import serve_scripted  # noqa: E402

pytestmark = IGNORE_DEPRECATED
REQUEST = {"model": "toy", "messages": QUESTION}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


class Answer(pydantic.BaseModel):
    is_wet: bool


@pytest.fixture(scope="module")
def live(way):
    with serve("toy") as live:
        yield live


def tool_loop(client, stream):
    def ask(messages, **request):
        request |= {"model": "toy", "messages": messages, "max_tokens": 200, "seed": 0}
        if not stream:
            return client.chat.completions.parse(**request).choices[0]
        with client.chat.completions.stream(**request) as events:
            return events.get_final_completion().choices[0]

    tools = [openai.pydantic_function_tool(Weather)]
    first = ask(QUESTION, tools=tools, tool_choice="required")
    [call] = first.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    assert first.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.id, "content": "Wet"}
    history = [*QUESTION, first.message, result]
    last = ask(history, tools=tools, tool_choice="none", response_format=Answer)
    assert isinstance(last.message.parsed, Answer)


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_helpers_complete_a_tool_loop(live, stream):
    tool_loop(live.client, stream)


def test_responses_take_formats_and_required_calls(live):
    request = {"model": "toy", "input": "Rain?"}
    response = live.client.responses.parse(**request, text_format=Answer)
    assert isinstance(response.output_parsed, Answer)
    assert response.text.format.schema_["required"] == ["is_wet"]
    request |= {"tools": [openai.pydantic_function_tool(Weather)], "parallel_tool_calls": False}
    with live.client.responses.stream(**request, tool_choice="required") as events:
        [call] = events.get_final_response().output
    assert isinstance(call.parsed_arguments, Weather)


def test_the_answer_begins_after_the_thinking():
    with serve_scripted("hermes") as live:
        live.replies[:] = ['<think>Hm</think>{"is_wet": true} and so on']
        [choice] = live.client.chat.completions.parse(**REQUEST, response_format=Answer).choices
    assert (choice.message.reasoning, choice.message.parsed) == ("Hm", Answer(is_wet=True))


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"structured_outputs": {"choice": ["yes"], "disable_fallback": False}}, "yes"),
        ({"structured_outputs": {"regex": "a{3}"}, "response_format": {"type": "text"}}, "aaa"),
        ({"structured_outputs": {"json": {"const": [None]}}}, "[null]"),
        ({"structured_outputs": {"grammar": 'start: "ab"'}}, "ab"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"125": 99}}, "{}"),
        ({"allowed_token_ids": [97, 98], "bad_words": ["a"], "max_tokens": 3}, "bbb"),
    ],
    ids=str,
)
def test_both_kinds_of_completion_take_vllms_fields(live, fields, text):
    chat = live.client.chat.completions.create(**REQUEST, extra_body=fields)
    plain = live.client.completions.create(model="toy", prompt="a", extra_body=fields)
    assert chat.choices[0].message.content == plain.choices[0].text == text


def schema(value):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}


BAD = {"type": "object", "properties": {"a": {"type": "colour"}}}
BAD_TOOL = {"type": "function", "function": {"name": "f", "parameters": BAD, "strict": True}}
CHOICE = {"structured_outputs": {"choice": ["ab"]}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"response_format": schema(BAD)}, "response_format", "colour"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "has a schema"),
        ({"response_format": {"type": "xml"}}, "response_format.type", "json_object"),
        ({"response_format": schema({}), **CHOICE}, "structured_outputs", "not both"),
        ({"structured_outputs": {}}, "structured_outputs", "exactly one"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs", "regex"),
        ({"structured_outputs": {"frame": "a"}}, "structured_outputs.frame", "not supported"),
        ({"tools": [BAD_TOOL]}, "tools", "colour"),
        ({"allowed_token_ids": [999]}, "allowed_token_ids", "0 to 256"),
        ({"bad_words": "a"}, "bad_words", "a list"),
        ({"allowed_token_ids": [97], **CHOICE}, None, "allow no token"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_one_gets_its_cause(live, fields, param, words):
    status, text = live.fetch("/v1/chat/completions", REQUEST | fields)
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, param)
    assert words in error["message"]


def test_a_constraint_that_fails_in_mid_stream_ends_it_with_an_error(live):
    body = {"prompt": ["a", "b"], "allowed_token_ids": [97], "stream": True, **CHOICE}
    *_, last, done, _ = live.fetch("/v1/completions", body)[1].split("\n\n")
    assert json.loads(last.removeprefix("data: "))["error"]["code"] == "constraint_failed"
    assert done == "data: [DONE]"
    wait_until(lambda: (stats := live.engine.stats()).num_free_blocks == stats.num_blocks)


@pytest.fixture(scope="module")
def smol(way):
    with serve(SMOL, engine_options={"dtype": "float32"}) as live:
        yield live


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("stream", [False, True])
def test_smollm2_completes_the_tool_loop(smol, stream):
    tool_loop(smol.client, stream)


@pytest.mark.slow
@pytest.mark.hub
def test_pydantic_ai_completes_a_tool_loop_with_smollm2(smol):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    cities = []

    def weather(city: Literal["Oslo", "Rome"]) -> str:
        cities.append(city)
        return f"It is wet in {city}"

    async def in_turn(context, tools):
        """So small a model cannot be left to choose: it gets the tool, and then the answer's."""
        return [tool for tool in tools if (tool.name == "weather") != bool(cities)]

    async def run():
        http_client = openai.DefaultAsyncHttpxClient(trust_env=False)
        url = smol.client.base_url
        async with openai.AsyncOpenAI(base_url=url, api_key="a", http_client=http_client) as client:
            agent = pydantic_ai.Agent(
                OpenAIChatModel("toy", provider=OpenAIProvider(openai_client=client)),
                output_type=Answer,
                tools=[weather],
                model_settings={"temperature": 0, "parallel_tool_calls": False},
                capabilities=[
                    pydantic_ai.capabilities.PrepareTools(in_turn),
                    pydantic_ai.capabilities.PrepareOutputTools(in_turn),
                ],
            )
            return await agent.run("Is it raining in Oslo?")

    assert isinstance(asyncio.run(run()).output, Answer)
    assert cities == ["Oslo"]
