"""Small templates that write tools, calls and thinking as each family of models does."""

from tokenizers import AddedToken

from pagedkv.engine.chat.reader import ChatReader
from pagedkv.engine.chat.reply import REPLY, ReplyOptions
from pagedkv.engine.model import toy
from pagedkv.engine.prompts import PromptReader

CITY = {"city": {"type": "string"}, "days": {"type": "integer"}}
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": CITY}}
TOOLS = [
    {"type": "function", "function": WEATHER},
    {"type": "function", "function": {"name": "now"}},
]
QUESTION = [{"role": "user", "content": "Rain?"}]


def _template(calls, *, check="", opening="assistant: "):
    return (
        "{% for t in tools or [] %}{{ t.function.description + t.function | tojson }}\n{% endfor %}"
        "{% for m in messages %}" + check + "{{ m.role }}: {{ m.content or '' }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}|{% endfor %}"
        "{% if add_generation_prompt %}" + opening + "{% endif %}"
    )


def _each(call):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"


_NINE = (
    "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}"
    "{{ raise_exception('An id has nine characters') }}{% endif %}{{ m.tool_call_id }}"
)
_HERMES = _each("<tool_call>\n{{ f | tojson }}\n</tool_call>")
_HARMONY_TOKENS = "<|start|> <|channel|> <|constrain|> <|message|> <|call|> <|return|>"
# The template, its special tokens, and its other added tokens.
DIALECTS = {
    "hermes": (
        _template(_HERMES, check="{{ m.reasoning_content }}"),
        "",
        "<tool_call> </tool_call> <think> </think>",
    ),
    "thinking": (_template(_HERMES, opening="assistant: <think>\n") + "{# </think> #}", "", ""),
    "qwen3_xml": (
        _template(_each("<tool_call>\n<function={{ f.name }}>{{ f.arguments.items() | list }}")),
        "",
        "<tool_call> </tool_call>",
    ),
    "llama3_json": (
        _template(
            "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call') }}{% endif %}"
            + _each('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
        ),
        "<|python_tag|>",
        "",
    ),
    "mistral_list": (
        _template("[TOOL_CALLS][" + _each("{{ f | tojson }}{{ c.id }}") + "]", check=_NINE),
        "[TOOL_CALLS]",
        "",
    ),
    "mistral_ids": (
        _template(_each("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments }}")),
        "[TOOL_CALLS] [CALL_ID] [ARGS]",
        "",
    ),
    "mistral": (
        _template(_each("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments }}")),
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        "",
    ),
    "openai": (
        _template(
            "{% if m.thinking and m.content %}{{ raise_exception('Not both') }}{% endif %}"
            "{% set f = m.tool_calls[0].function %}{{ m.thinking }} to=functions.{{ f.name }}"
            "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>",
            opening="<|start|>assistant",
        ),
        _HARMONY_TOKENS,
        "",
    ),
    "transformers": (_template(_each("<call {{ f.name }}>{{ f.arguments }}</call>")), "", ""),
    "unknown": (_template(_each("<call {{ f.name }}>{{ f.arguments }}</call>")), "", ""),
    "no_tools": (toy.CHAT_TEMPLATE, "", ""),
}
RESPONSE_TEMPLATE = {
    "start_anchor": "assistant: ",
    "fields": {
        "thinking": {"open": "<hm>", "close": "</hm>"},
        "tool_calls": {
            "open_pattern": r"<call (?P<name>\w+)>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


def make_tokenizer(dialect):
    """Bytes, an EOS and the dialect's markers. In gpt-oss `<|end|>` is no EOS."""
    template, special, others = DIALECTS[dialect]
    tokenizer = toy.make_tokenizer()
    tokenizer.chat_template, tokenizer.split_special_tokens = template, False
    tokenizer.add_tokens([AddedToken(each, special=True) for each in special.split()])
    tokenizer.add_tokens(others.split())
    if dialect == "openai":
        tokenizer.eos_token = "<|return|>"
    if dialect == "transformers":
        tokenizer.response_template = RESPONSE_TEMPLATE
    return tokenizer


def ask(tokenizer, messages=QUESTION, tools=TOOLS, variables=None, **options):
    """A prompt, and the format of its reply."""
    reader = ChatReader(tokenizer, PromptReader(tokenizer, vocab_size=10**6, max_model_len=4000))
    given = {"tools": tools, REPLY: ReplyOptions(**options), **(variables or {})}
    prompt = reader.read(messages, given)
    return prompt, prompt.pop(REPLY)
