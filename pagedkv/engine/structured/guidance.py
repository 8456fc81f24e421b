"""Our grammars and tokenizers in llguidance's terms."""

import json
import re
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from pagedkv.engine.structured.params import ANSWER, JSON_LAYOUT, GrammarSource

MAX_CAUSE_LENGTH = 500
# Or fixed text is held to the tokenizer's own ids, which are no text if it spells a control token.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_NOT_THE_CAUSE = re.compile(r"<backtrace>.*|<non-verbose/>", re.DOTALL)
# A schema's fault, between a place in the grammar around it and that grammar's numbered lines.
_IN_A_SCHEMA = re.compile(r"failed to compile JSON schema: .*?(?=\n *\d+ \| |\Z)", re.DOTALL)


class TokenizerSource(NamedTuple):
    text: str  # a tokenizer.json
    vocab_size: int  # the model's
    eos_token_ids: list[int]


def load_tokenizer(source: TokenizerSource) -> LLTokenizer:
    """Ids that only the model has are never allowed. Nor are added tokens that it lacks."""
    fields = json.loads(source.text) | {"padding": None, "truncation": None}
    added = fields["added_tokens"]
    fields["added_tokens"] = [token for token in added if token["id"] < source.vocab_size]
    text = json.dumps(fields)
    return LLTokenizer(text, n_vocab=source.vocab_size, eos_token=source.eos_token_ids)


def translate(source: GrammarSource) -> str:
    """It raises `ValueError` for what it cannot read."""
    if source.kind == "json":
        layout: Any = JSON_LAYOUT
        grammar = LLMatcher.grammar_from_json_schema(source.text, defaults=layout)
    elif source.kind == "choice":  # as one terminal, since a rule has room for few alternatives
        choices = " | ".join(map(json.dumps, json.loads(source.text)))
        grammar = f"start: CHOICE\nCHOICE: {choices}"
    else:
        grammar = grammar_from("regex" if source.kind == "regex" else "grammar", source.text)
    frame = _NO_FORCING + (source.frame or f"start: @{ANSWER}")
    [answer] = (
        json.loads(grammar)["grammars"] if grammar[:1] == "{" else [{"lark_grammar": grammar}]
    )
    return json.dumps({"grammars": [{"lark_grammar": frame}, answer | {"name": ANSWER}]})


def start_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """With its first mask computed, which finds more faults and leaves less work to each copy."""
    limits = LLParserLimits(verbose_errors=False)  # they would repeat the grammar
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher


def cause_in(message: str) -> str:
    if fault := _IN_A_SCHEMA.search(message):
        message = fault[0]
    cause = _NOT_THE_CAUSE.sub("", message).strip()[:MAX_CAUSE_LENGTH]
    return "no text fits it" if cause.startswith("NoExtension") else cause
