"""Tool calls and thinking reach OpenAI's client, streamed and not."""

import asyncio

import pytest

from tests.engine.dialects import QUESTION, TOOLS
from tests.engine.test_replies import ANALYSIS, NOW, OSLO, hermes, llama, summary
from tests.server.scripted import serve_scripted
from tests.server.test_api import check_valid

REQUEST = {"model": "toy", "messages": QUESTION}
BOTH = f"<think>Hm</think>So {hermes(*OSLO)}{hermes(*NOW)}"


@pytest.fixture(scope="module")
def live(way):
    with serve_scripted("hermes") as live:
        yield live


def both_ways(live, text, **request):
    """The choices, from a whole reply and from the client's own joining of a stream."""
    live.replies[:] = [text]
    whole = live.client.chat.completions.create(**REQUEST | request)
    check_valid(whole)
    with live.client.chat.completions.stream(**REQUEST | request) as stream:
        for event in stream:
            if event.type == "chunk":
                check_valid(event.chunk)
        return whole.choices + stream.current_completion_snapshot.choices


def test_calls_come_in_each_choice_and_can_be_sent_back(live):
    choices = both_ways(live, BOTH, tools=TOOLS, n=2)
    assert len({call.id for each in choices for call in each.message.tool_calls}) == 8
    for choice in choices:
        assert summary(choice.message.to_dict()) == ("Hm", "So", [OSLO, NOW])
        assert (choice.message.reasoning, choice.finish_reason) == ("Hm", "tool_calls")

    for message in (choices[0].message, choices[-1].message):
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": "7"} for c in message.tool_calls
        ]
        messages = [*QUESTION, message.to_dict(), *results]
        for choice in both_ways(live, "Wet", tools=TOOLS, messages=messages):
            assert (choice.message.content, choice.finish_reason) == ("Wet", "stop")
        assert "Hmassistant: So<tool_call>\n{" in live.prompts[-1]
        assert live.prompts[-1].endswith("</tool_call>|tool: 7|tool: 7|assistant: ")


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("llama3_json", "<|python_tag|>" + llama(*OSLO)),
        ("mistral", f"[TOOL_CALLS]weather[ARGS]{OSLO[1]}"),
        (
            "openai",
            f"{ANALYSIS}<|channel|>commentary to=functions.weather<|message|>{OSLO[1]}<|call|>?",
        ),
        ("transformers", f"<call weather>{OSLO[1]}</call>"),
        ("no_tools", hermes(*OSLO)),
    ],
)
def test_the_format_is_found_from_the_checkpoint(dialect, text):
    with serve_scripted(dialect) as live:
        for choice in both_ways(live, text, tools=TOOLS):
            assert summary(choice.message.to_dict())[2] == [OSLO]
            assert (choice.message.content or None, choice.finish_reason) == (None, "tool_calls")
        assert "days" in live.prompts[0]


def test_a_call_that_is_cut_short_is_text_with_its_logprobs(live):
    for choice in both_ways(live, hermes(*OSLO), tools=TOOLS, max_tokens=8, logprobs=True):
        assert summary(choice.message.to_dict()) == (None, '<tool_call>\n{"name', [])
        assert "".join(each.token for each in choice.logprobs.content) == choice.message.content
        assert choice.finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (None, "<think>Hm</think>So", [])),
        ({"tools": [], "tool_choice": "auto"}, (None, "<think>Hm</think>So", [])),
        ({"tools": TOOLS, "tool_choice": "none"}, ("Hm", "So", [])),
        ({"reasoning_effort": "low"}, ("Hm", "So", [])),
        ({"extra_body": {"include_reasoning": True}}, ("Hm", "So", [])),
    ],
)
def test_thinking_comes_apart_only_on_request(live, options, expected):
    for choice in both_ways(live, "<think>Hm</think>So", **options):
        assert summary(choice.message.to_dict()) == expected


def test_or_if_the_server_has_a_reasoning_parser():
    with serve_scripted("openai", reasoning_parser="auto") as live:
        for choice in both_ways(live, ANALYSIS + "<|channel|>final<|message|>So"):
            assert summary(choice.message.to_dict()) == ("Hm", "So", [])


@pytest.mark.slow
@pytest.mark.parametrize("route", ["OpenAIChatModel", "OpenAIResponsesModel"])
@pytest.mark.parametrize("stream", [False, True])
def test_pydantic_ai_completes_a_tool_loop(live, route, stream):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    import openai
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    seen = []

    async def read_all(context, events):
        seen.extend([event async for event in events])

    def weather(city: str) -> str:
        return f"Wet in {city}"

    async def run():
        http_client = openai.DefaultAsyncHttpxClient(trust_env=False)
        url = live.client.base_url
        async with openai.AsyncOpenAI(base_url=url, api_key="a", http_client=http_client) as client:
            model = getattr(models, route)("toy", provider=OpenAIProvider(openai_client=client))
            agent = pydantic_ai.Agent(model, instructions="Be brief", tools=[weather])
            return await agent.run("Rain?", event_stream_handler=read_all if stream else None)

    live.replies[:] = [f"<think>Hm</think>{hermes(*OSLO)}", "<think>So</think>Yes"]
    assert asyncio.run(run()).output == "Yes"
    assert "tool: Wet in Oslo" in live.prompts[-1]
    assert bool(seen) == stream
