"""Under its grammar, a required or strict call always parses, and an answer follows thinking."""

import functools
import json

import pytest

from pagedkv.engine.model import toy
from pagedkv.engine.structured import StructuredOutputsParams as Wanted
from pagedkv.errors import GrammarError
from tests.engine.dialects import DIALECTS, QUESTION, ask, make_tokenizer
from tests.engine.structured.loop import Loop
from tests.engine.test_replies import ANALYSIS, hermes, llama, summary

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")


def tool(name, **properties):
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    return {"name": name, "parameters": schema | {"$defs": {"it": {"const": name}}}, "strict": True}


TOOLS = [tool("get", a={"$ref": "#/$defs/it"}), tool("get.all", b={"type": "string"}), tool("now")]
SCHEMAS = {each["name"]: each["parameters"] for each in TOOLS}
GET, NOW, WRONG = ("get", '{"a": "get"}'), ("now", "{}"), ("get", '{"a": 1}')


@functools.cache
def loop_of(dialect):
    return Loop(make_tokenizer(dialect))


@pytest.fixture(scope="module", autouse=True)
def end_the_compilers():
    yield
    loop_of.cache_clear()


def reply_format(dialect, tools=TOOLS, **options):
    return ask(loop_of(dialect).tokenizer, tools=tools, enforces_strict=True, **options)[1]


SOME = ("hermes", "llama3_json", "mistral", "openai")
OTHERS = [pytest.param(name, marks=pytest.mark.slow) for name in DIALECTS if name not in SOME]


@pytest.mark.parametrize("dialect", [*SOME, *OTHERS])
def test_a_required_call_always_parses_and_suits_its_tool(dialect):
    named = {"type": "function", "function": {"name": "get.all"}}
    for options, names in [
        ({"tool_choice": "required"}, {"get", "now"}),
        ({"tool_choice": named, "parallel_tool_calls": False}, {"get.all"}),
    ]:
        form, called = reply_format(dialect, **options), set()
        loop, wanted = loop_of(dialect), form.structured_outputs()
        constraints = loop.constraints.make(24, structured_outputs=wanted)
        begun = "Hm</think>" if dialect == "thinking" else ""  # chance would never spell the tag
        for constraint in constraints:
            for token_id in loop.tokenizer.encode(begun):
                constraint.accept(token_id)
        for text in filter(None, loop.run(constraints, 200)):
            message, finish_reason = form.parse(begun + text, "stop")
            assert (message["content"], finish_reason) == (None, "tool_calls"), text
            for name, arguments in summary(message)[2]:
                jsonschema.validate(json.loads(arguments), SCHEMAS[name])
                called.add(name)
        assert names <= called <= names | {"get.all"}


def test_a_named_function_is_called_exactly_once():
    loop, named = loop_of("hermes"), {"type": "function", "name": "now"}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [named]}
    for choice in named, allowed:
        wanted = reply_format("hermes", tool_choice=choice).structured_outputs()
        assert loop.takes(wanted, hermes(*NOW))
        assert loop.takes(wanted, f"{hermes(*NOW)}\n{hermes(*NOW)}") == (choice is allowed)


def test_a_model_that_knows_no_tools_makes_one_required_call():
    """SmolLM2 would repeat it until the context is full."""
    loop = loop_of("no_tools")
    wanted = reply_format("no_tools", tool_choice="required").structured_outputs()
    assert loop.takes(wanted, hermes(*NOW))
    assert not loop.takes(wanted, f"{hermes(*NOW)}\n{hermes(*NOW)}")


def mistral(name, arguments):
    return f"[TOOL_CALLS]{name}[ARGS]{arguments}"


def harmony(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"


FINAL = "<|channel|>final<|message|>"
# Thinking, what begins an answer, a call, and what stands between two.
WAYS = {
    "hermes": ("<think>\nHm {\n</think>\n\n", "", hermes, "\n"),
    "thinking": ("Hm {</think>", "", hermes, "\n"),
    "no_tools": ("", "", hermes, "\n"),
    "llama3_json": ("", "", llama, "; "),
    "mistral": ("[THINK]Hm {[/THINK]", "", mistral, ""),
    "openai": (ANALYSIS, FINAL, harmony, None),
}


@pytest.mark.parametrize("dialect", WAYS)
def test_a_strict_tool_leaves_the_model_free_to_answer(dialect):
    thinking, opening, call, between = WAYS[dialect]
    takes = functools.partial(loop_of(dialect).takes, reply_format(dialect).structured_outputs())
    assert takes(f"{thinking}{opening}No <need> for [a] tool")
    assert takes(thinking + call(*GET))
    assert takes(thinking + call("get.all", '{"b": "}"}'))
    assert not takes(thinking + call(*WRONG))
    assert not takes(thinking + call("other", "{}"))
    assert not takes(list((thinking + call(*WRONG)).encode()))  # with its markers spelt out
    if call in (hermes, mistral):
        assert takes(f"{thinking}So {call(*GET)}")
    if between is not None:
        assert takes(two := thinking + call(*GET) + between + call(*NOW))
        only_one = reply_format(dialect, parallel_tool_calls=False).structured_outputs()
        assert not loop_of(dialect).takes(only_one, two)


@pytest.mark.parametrize("dialect", WAYS)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_format_starts_after_the_thinking(dialect, tools):
    thinking, opening, call, _ = WAYS[dialect]
    form = reply_format(
        dialect, tools, answer=Wanted(json=tool("", nice={"const": 1})["parameters"])
    )
    takes = functools.partial(loop_of(dialect).takes, form.structured_outputs())
    assert takes(text := thinking + opening + '{"nice": 1}')
    assert form.parse(text, "stop")[0]["content"] == '{"nice": 1}'
    assert takes(opening + '{"nice": 1}') == (dialect != "thinking")
    assert takes(thinking + call(*GET)) == bool(tools)
    assert not takes(thinking + opening + '{"nice": 2}')
    assert not takes(thinking[:12])


@pytest.mark.parametrize(
    "answer", [Wanted(regex="a+"), Wanted(choice=["a"]), Wanted(grammar='start: "a"')]
)
def test_there_is_no_thinking_once_the_prompt_has_ended_it(answer):
    loop = loop_of("hermes")
    closed = {"chat_template": toy.CHAT_TEMPLATE + "<think></think>\n"}
    for variables in (None, closed):
        wanted = ask(loop.tokenizer, QUESTION, None, variables, answer=answer)[
            1
        ].structured_outputs()
        assert loop.takes(wanted, "a")
        assert loop.takes(wanted, "<think>Hm</think>a") == (variables is None)


@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "[1]", "uniqueItems"),
        # As some releases of pydantic describe a Decimal.
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, '"1.5"', "look-around"),
        ({"type": "string", "pattern": r"(a)\1"}, '"aa"', "backreferences"),
        ({"type": "string", "pattern": r"\ba"}, '"a"', "lookarounds"),
        ({"type": "string", "pattern": r"^a\Z"}, '"a"', "escape"),
        ({"type": "string", "pattern": "^[^]$"}, '"a"', "character class"),
        (
            {"patternProperties": {"^(?!x)a$": {}}, "additionalProperties": False},
            '{"a": 1}',
            "look",
        ),
        # As Go and Java describe their numbers.
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "-1", "integer range"),
        ({"items": {"type": "number", "maximum": 3.4e38}}, "[1.5]", "float range"),
        ({"anyOf": [{"type": "number", "minimum": 5e-324}]}, "1.5", "regex"),
    ],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(schema, value, cause):
    loop, strict = loop_of("hermes"), tool("f", a=schema, pattern={"pattern": "^b$"})
    lax = [strict | {"strict": False}]
    assert reply_format("hermes", lax).structured_outputs() is None
    wanted = reply_format("hermes", lax, tool_choice="required").structured_outputs()
    assert loop.takes(wanted, hermes("f", f'{{"a": {value}, "pattern": "b"}}'))
    assert not loop.takes(wanted, hermes("f", f'{{"a": {value}, "pattern": "c"}}'))
    with pytest.raises(GrammarError, match=cause) as raised:
        loop.takes(reply_format("hermes", [strict]).structured_outputs(), "")
    assert "start:" not in str(raised.value)  # the grammar around the schema is ours


@pytest.mark.parametrize("name", ["a", "const", "properties"])
def test_a_lax_tools_data_is_not_taken_for_a_schema(name):
    data = {"pattern": r"\bx"}
    for schema, value in ({"const": data}, data), ({"enum": [data]}, data), (data, "a"):
        lax = [{"name": "f", "parameters": {"properties": {name: schema}}}]
        wanted = reply_format("hermes", lax, tool_choice="required").structured_outputs()
        text = json.dumps({name: value})
        assert loop_of("hermes").takes(wanted, hermes("f", text))
