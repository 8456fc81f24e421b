"""Each format's text becomes the same message however it is cut, and tools reach every model."""

import functools
import itertools
import json
import random
import re

import pytest

from pagedkv import SamplingParams
from pagedkv.engine.chat.pieces import fields_of
from pagedkv.errors import CheckpointError, InvalidArgumentError
from tests.engine.dialects import DIALECTS, QUESTION, TOOLS, ask, make_tokenizer

pytestmark = pytest.mark.filterwarnings("error:the chat template")

tokenizer_of = functools.cache(make_tokenizer)

OSLO = ("weather", '{"city": "Oslo"}')
NOW = ("now", "{}")
TRICKY = ("weather", r'{"city":"} \" </tool_call>[TOOL_CALLS] é\\","days":1.10e400}')


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def llama(name, arguments):
    return f'{{"name": "{name}", "parameters": {arguments}}}'


def xml(**values):
    lines = (f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=weather>\n{''.join(lines)}</function>\n</tool_call>"


ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
# The dialect, the model's text, and the thinking, content and calls in it.
CASES = [
    ("hermes", hermes(*OSLO), None, None, [OSLO]),
    ("hermes", hermes(*TRICKY), None, None, [TRICKY]),
    ("hermes", f"So:\n{hermes(*OSLO)}\n{hermes(*NOW)}\n", None, "So:", [OSLO, NOW]),
    ("hermes", f"<think>\nA\n\nB\n</think>\n\n{hermes(*NOW)} Done", "A\n\nB", "Done", [NOW]),
    ("hermes", f"<think>{hermes(*NOW)}</think>\nNo ", hermes(*NOW), "No ", []),
    ("hermes", "\n<think>\n\n</think>\n\nYes", None, "Yes", []),
    ("hermes", "<think>Cut </thi", "Cut </thi", "", []),
    ("hermes", '<tool_call>[{"name": "now"}, {"name": "now"}]', None, None, [NOW, NOW]),
    ("hermes", hermes("weather", json.dumps(OSLO[1])), None, None, [OSLO]),
    ("hermes", hermes("other", "{}"), None, None, [("other", "{}")]),
    (
        "hermes",
        "<tool_call>{]</tool_call>" + hermes(*NOW),
        None,
        "<tool_call>{]</tool_call>",
        [NOW],
    ),
    ("thinking", f"Hm</think>{hermes(*NOW)}", "Hm", None, [NOW]),
    ("thinking", "<think>Hm</think>Yes", "Hm", "Yes", []),
    ("no_tools", hermes(*OSLO), None, None, [OSLO]),
    ("openai", "No.<|end|><|start|>assistant<|channel|>final<|message|>Hi", None, "No.\nHi", []),
    ("openai", "No. <|channel|>final<|message|>Hi", None, "No. Hi", []),
    ("openai", "<|channel|>final No<|end|>" + ANALYSIS, "Hm", "<|channel|>final No", []),
    ("openai", "So <|channel|>commentary to=functions.now<|message|>{}", None, "So", [NOW]),
    ("qwen3_xml", xml(city=7, days=7), None, None, [("weather", '{"city": "7", "days": 7}')]),
    (
        "qwen3_xml",
        "So " + xml(a="x\n", b=True),
        None,
        "So",
        [("weather", r'{"a": "x\n", "b": true}')],
    ),
    ("llama3_json", " " + llama(*TRICKY), None, None, [TRICKY]),
    ("llama3_json", f"So <|python_tag|>{llama(*OSLO)}; {llama(*NOW)};", None, "So", [OSLO, NOW]),
    ("llama3_json", llama(*NOW) + " Done", None, "Done", [NOW]),
    (
        "mistral_list",
        '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "a"}]',
        None,
        None,
        [NOW],
    ),
    ("mistral_ids", "[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}", None, None, [NOW]),
    (
        "mistral",
        f"[THINK]Hm[/THINK]So[TOOL_CALLS]weather[ARGS]{TRICKY[1]}[TOOL_CALLS]now{{}}",
        "Hm",
        "So",
        [TRICKY, NOW],
    ),
    ("openai", ANALYSIS + "<|channel|>final<|message|>Yes", "Hm", "Yes", []),
    ("openai", ANALYSIS + ANALYSIS + "<|channel|>fin", "Hm\nHm", "", []),
    (
        "openai",
        ANALYSIS + "<|channel|>commentary<|message|>So<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{TRICKY[1]}",
        "Hm",
        "So",
        [TRICKY],
    ),
    (
        "openai",
        " to=functions.now<|channel|>commentary json<|message|>{}<|call|>",
        None,
        None,
        [NOW],
    ),
    ("transformers", f"<hm> Hm </hm>\nSo <call weather>{OSLO[1]}</call>", "Hm", "So", [OSLO]),
    ("transformers", "<call now>{}</call><call now>{</call>!", None, "<call now>{</call>!", [NOW]),
]
NO_CALLS = [
    ("hermes", " a < b, <tool_ and <think> stay \n"),
    ("hermes", "So " + hermes(*OSLO)[:-20]),
    ("hermes", hermes("weather", '{"days": NaN}')),
    ("hermes", hermes("weather", "[]")),
    ("hermes", hermes("weather", json.dumps('{"a": "\ud800"}'))),
    ("hermes", hermes("a b", "{}")),
    ("hermes", '<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>'),
    ("hermes", '<tool_call>{"name": "now"} and so on</tool_call>'),
    ("hermes", "<tool_call>[]</tool_call><tool_call>[1]</tool_call>"),
    ("qwen3_xml", xml(city="Oslo").replace("</parameter>", "")),
    ("llama3_json", '{"name": "Ann"} is {"name": "now"}'),
    ("llama3_json", "<|python_tag|>print({})"),
    ("mistral", "[TOOL_CALLS]now[ARGS]{ and [TOOL_CALLS]"),
    ("openai", "<|channel|>analysis to=python<|message|>print(1)"),
    ("openai", "No header"),
    ("transformers", "So <call now>{1}</call> <ca"),
    ("transformers", "So <call now>[]</call>"),
]


def summary(fields):
    calls = [each["function"] for each in fields.get("tool_calls") or []]
    calls = [(each["name"], each["arguments"]) for each in calls]
    return fields.get("reasoning_content"), fields.get("content"), calls


def streamed(form, text, cuts):
    parser = form.parser()
    parts = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
    pieces = [piece for part in parts[:-1] for piece in parser.add(part)]
    return summary(fields_of(pieces + parser.add(parts[-1], "stop")))


@pytest.mark.parametrize(
    ("dialect", "text", "thinking", "content", "calls"),
    CASES + [(dialect, text, None, text, []) for dialect, text in NO_CALLS],
    ids=lambda value: str(value)[:24],
)
def test_a_reply_is_the_same_however_it_is_cut(dialect, text, thinking, content, calls):
    _, form = ask(tokenizer_of(dialect))
    message, finish_reason = form.parse(text, "stop")
    assert summary(message) == (thinking, content, calls)
    assert finish_reason == ("tool_calls" if calls else "stop")

    places, draw = range(len(text) + 1), random.Random(0)
    some = (sorted(draw.choices(places, k=draw.randint(2, 20))) for _ in range(30))
    for cuts in [places, *([place] for place in places), *some]:
        assert streamed(form, text, cuts) == (thinking, content or None, calls), cuts


@pytest.mark.parametrize("dialect", sorted({case[0] for case in CASES}))
def test_so_is_a_garbled_one(dialect):
    _, form = ask(tokenizer_of(dialect))
    draw, texts = random.Random(0), [case[1] for case in CASES + NO_CALLS if case[0] == dialect]
    for _ in range(100):
        words = re.findall(r"<[^<>]*>|\[[A-Z_/]+\]|\w+|\W", "".join(draw.choices(texts, k=2)))
        for _ in range(draw.randint(0, 3)):
            words[draw.randrange(len(words))] = draw.choice(["", *words])
        text = "".join(words)
        whole = streamed(form, text, [])
        assert streamed(form, text, range(len(text) + 1)) == whole, text
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])


def test_text_is_held_back_only_while_it_may_be_a_marker():
    parser = ask(tokenizer_of("hermes"))[1].parser()
    shown = [fields_of(parser.add(part)).get("content") for part in ["So", " <tool", "box"]]
    assert shown == ["So", None, " <toolbox"]


def test_deep_nesting_is_text():
    text = hermes("now", '{"a":' * 5000 + "1" + "}" * 5000)
    assert summary(ask(tokenizer_of("hermes"))[1].parse(text, "stop")[0]) == (None, text, [])


@pytest.mark.parametrize(
    ("dialect", "call"), [("hermes", hermes(*NOW)), ("transformers", "<call now>{}</call>")]
)
def test_calls_that_are_not_allowed_come_back_as_text(dialect, call):
    def parsed(**options):
        return summary(ask(tokenizer_of(dialect), **options)[1].parse(call * 2, "stop")[0])

    assert parsed(parallel_tool_calls=False) == (None, call, [NOW])
    assert parsed(tool_choice="none") == (None, call * 2, [])


def test_a_reply_that_is_cut_short_says_so_and_has_no_half_call():
    assert ask(tokenizer_of("hermes"))[1].parse(hermes(*NOW), "length")[1] == "length"
    message, _ = ask(tokenizer_of("transformers"))[1].parse("<call now>{}", "length")
    assert summary(message) == (None, "<call now>{}", [])


@pytest.mark.parametrize(
    ("dialect", "begun", "expected"),
    [
        ("hermes", "<think>So", ("a", "b", [])),
        ("hermes", "<think>So</think>", (None, "a</think>b", [])),
        ("openai", "So", (None, "a</think>b", [])),
    ],
)
def test_a_continued_message_goes_on_where_it_was(dialect, begun, expected):
    messages = [{"role": "user", "content": "<think>"}, {"role": "assistant", "content": begun}]
    _, form = ask(tokenizer_of(dialect), messages, variables={"continue_final_message": True})
    assert summary(form.parse("a</think>b", "stop")[0]) == expected


def test_a_parser_can_be_named():
    tokenizer = tokenizer_of("transformers")
    _, form = ask(tokenizer, tool_call_parser="llama3_json", reasoning_parser="mistral")
    assert summary(form.parse("[THINK]a[/THINK]" + llama(*NOW), "stop")[0]) == ("a", None, [NOW])


def test_calls_in_an_unknown_format_are_refused_unless_we_describe_the_tools():
    with pytest.raises(InvalidArgumentError, match=r"tools: .*'prompted'"):
        ask(tokenizer_of("unknown"))
    prompt, form = ask(tokenizer_of("unknown"), HISTORY, tool_call_parser="prompted")
    assert "<call" not in prompt["prompt"]
    assert summary(form.parse(hermes(*NOW), "stop")[0]) == (None, None, [NOW])
    with pytest.raises(InvalidArgumentError, match="leaves out the tools"):
        ask(tokenizer_of("no_tools"), tool_call_parser="mistral")


def test_a_faulty_response_template_is_refused():
    tokenizer = make_tokenizer("transformers")
    tokenizer.response_template = {"fields": {}}
    with pytest.raises(CheckpointError, match="response_template"):
        ask(tokenizer)


def test_special_markers_reach_the_text_only_where_they_are_needed():
    def params(dialect, **options):
        return ask(tokenizer_of(dialect), **options)[1].sampling_params(SamplingParams())

    assert params("hermes") == params("openai", tools=None) == SamplingParams()
    assert params("mistral") == SamplingParams(skip_special_tokens=False)
    assert params("openai").stop_token_ids == [tokenizer_of("openai").vocab["<|call|>"]]


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


HISTORY = [
    *QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [call("a", *OSLO), call("b", *NOW)]},
    {"role": "tool", "tool_call_id": "b", "content": "Noon"},
    {"role": "tool", "tool_call_id": "a", "content": "Wet<|end|>"},
    {"role": "user", "content": "Thanks"},
]


@pytest.mark.parametrize("dialect", sorted(DIALECTS.keys() - {"unknown"}))
@pytest.mark.parametrize("tools", [TOOLS, None])
def test_tools_calls_and_results_reach_every_model(dialect, tools):
    tokenizer = tokenizer_of(dialect)
    prompt, _ = ask(tokenizer, HISTORY, tools)
    for word in ("Oslo", "now", "Noon", "Wet<|end|>", "Thanks"):
        assert word in prompt["prompt"]
    assert ("days" in prompt["prompt"]) == bool(tools)
    assert tokenizer.vocab["<|end|>"] not in prompt["prompt_token_ids"]
    assert prompt == ask(tokenizer, HISTORY, tools)[0]


@pytest.mark.parametrize("dialect", ["llama3_json", "openai"])
def test_a_template_that_takes_one_call_gets_each_before_its_result(dialect):
    text = ask(tokenizer_of(dialect), HISTORY, None)[0]["prompt"]
    assert re.findall("weather|now|Wet|Noon", text) == ["weather", "Wet", "now", "Noon"]


def test_short_ids_still_pair_calls_with_results():
    text = ask(tokenizer_of("mistral_list"), HISTORY, None)[0]["prompt"]
    first, second, *results = re.findall("[0-9a-f]{9}", text)
    assert results == [second, first] != [first, second]


def test_a_template_that_takes_everything_gets_the_conversation_as_it_is():
    tokenizer = tokenizer_of("mistral")
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": "Sky"}}]
    expected = tokenizer.apply_chat_template(
        HISTORY, tools=tools, tokenize=False, add_generation_prompt=True
    )
    assert ask(tokenizer, HISTORY, tools)[0]["prompt"] == expected


@pytest.mark.parametrize("dialect", ["hermes", "openai"])
def test_thinking_returns_under_the_templates_name_for_it(dialect):
    message = HISTORY[1] | {"content": "So", "reasoning": "Hmm", "reasoning_content": "Hmm"}
    text = ask(tokenizer_of(dialect), [*QUESTION, message, *HISTORY[2:]])[0]["prompt"]
    assert text.count("Hmm") == text.count("So") == 1


def test_tools_are_described_to_a_model_that_has_no_system_role():
    strict = (
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('Turns alternate') }}{% endif %}{{ m.content }}{% endfor %}"
    )
    tokenizer = make_tokenizer("no_tools")
    tokenizer.chat_template = strict
    text = ask(tokenizer, HISTORY)[0]["prompt"]
    assert " ".join(re.findall("days|Rain|Oslo|Noon|Thanks", text)) == "days Rain Oslo Noon Thanks"


def test_a_system_message_is_not_lost_after_a_result():
    tokenizer = make_tokenizer("mistral")
    only_for_users = "in messages if m.role != 'system' or messages[-1].role == 'user' %}"
    tokenizer.chat_template = tokenizer.chat_template.replace("in messages %}", only_for_users)
    messages = [{"role": "system", "content": "Be brief"}, *HISTORY[:-1]]
    assert "user: Be brief\n\nRain?" in ask(tokenizer, messages)[0]["prompt"]


def test_only_the_tools_that_may_be_called_are_shown():
    def shown(choice):
        text = ask(tokenizer_of("hermes"), tool_choice=choice)[0]["prompt"]
        return re.findall("weather|now", text)

    only_now = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert [shown(each) for each in ("auto", only_now, "none")] == [["weather", "now"], ["now"], []]


def test_a_template_that_is_only_for_tools_is_used_only_with_them():
    tokenizer = make_tokenizer("hermes")
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": tokenizer.chat_template}
    assert "weather" in ask(tokenizer)[0]["prompt"]
    assert ask(tokenizer, tool_choice="none")[0]["prompt"] == str(QUESTION)


def test_a_python_function_is_a_tool():
    def add(first: int):
        """Add one.

        Args:
            first: A number
        """

    assert '"first": {"type": "integer"' in ask(tokenizer_of("hermes"), tools=[add])[0]["prompt"]
    with pytest.raises(InvalidArgumentError, match=r"tools\[0\].*docstring"):
        ask(tokenizer_of("hermes"), tools=[lambda: None])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": "now"}, "tools must be a list"),
        ({"tools": TOOLS * 513}, "at most 1,024"),
        ({"tools": [{"name": "a b"}]}, r"tools\[0\] must have a name"),
        ({"tools": [{"function": 7}]}, r"tools\[0\] must have a name"),
        ({"tools": [{"name": "a", "parameters": "{}"}]}, "'parameters' must be"),
        ({"tools": [{"name": "a", "parameters": {"a": {1}}}]}, "must be JSON"),
        ({"tool_choice": {"type": "function", "name": "gone"}}, "named 'gone'"),
        ({"tool_choice": {"type": "allowed_tools", "tools": []}}, "tool_choice must be"),
    ],
)
def test_bad_tools_are_refused(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        ask(tokenizer_of("no_tools"), **options)
