"""Every output that ends by itself meets its constraint, and a bad one fails only its request."""

import copy
import json
import random
import re
import threading
from collections.abc import Callable

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from pagedkv.engine.structured import StructuredOutputsParams as Wanted
from pagedkv.engine.structured.constraints import Constraints
from pagedkv.engine.structured.masks import forbid, num_words
from pagedkv.errors import ConstraintError, GrammarError, InvalidArgumentError
from tests.engine.dialects import make_tokenizer
from tests.engine.structured.loop import Loop
from tests.engine.structured.schemas import random_schema
from tests.engine.text.vocabularies import word_marks
from tests.test_layout import run_without

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")

from pagedkv.engine.structured import compiler  # noqa: E402


def trained_tokenizer():
    """Many of its tokens span the end of a string or of a value."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    texts = [json.dumps(random_schema(random.Random(n)), ensure_ascii=False) for n in range(30)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"vocab_size": 500, "max_token_length": 5, "show_progress": False}
    backend.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, **options))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    tokenizer.add_tokens(["<think>"])
    return tokenizer


@pytest.fixture(scope="module")
def loop():
    return Loop(trained_tokenizer())


def check_schemas(loop, seeds):
    schemas = [random_schema(random.Random(seed)) for seed in seeds]
    made = [loop.constraints.make(1, structured_outputs=Wanted(json=each)) for each in schemas]
    texts = loop.run([constraint for [constraint] in made])
    assert texts.count(None) < len(texts) / 10
    checker = jsonschema.Draft202012Validator
    for schema, text in zip(schemas, texts, strict=True):
        if text is not None:
            checker(schema, format_checker=checker.FORMAT_CHECKER).validate(json.loads(text))


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 400), marks=pytest.mark.slow)]
)
def test_outputs_suit_their_schemas(loop, seeds):
    check_schemas(loop, seeds)


@pytest.mark.hub
@pytest.mark.slow
def test_also_with_a_real_tokenizer():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    loop = Loop(tokenizer)
    loop.bias *= 2
    check_schemas(loop, range(400, 500))


CHOICES = ["yes", "yes!", "", 'sa"y', "🚀", "a/b\n", *(f"n{number}" for number in range(3000))]
SUMS = r"[0-9](\+[0-9])*"


@pytest.mark.parametrize(
    ("wanted", "is_right"),
    [
        (Wanted(json_object=True), lambda text: isinstance(json.loads(text), dict)),
        (Wanted(json={}), lambda text: json.loads(text) is not Ellipsis),
        (Wanted(json='\ufeff{"enum": [7]}\r\n'), lambda text: text == "7"),
        (Wanted(regex=r"^(é|/){2}[0-9]+\.$"), re.compile(r"(é|/){2}[0-9]+\.").fullmatch),
        (Wanted(choice=CHOICES), CHOICES.__contains__),
        (Wanted(grammar='start: D ("+" D)*\nD: /[0-9]/'), re.compile(SUMS).fullmatch),
        (Wanted(grammar='root ::= [0-9] ("+" [0-9])*'), re.compile(SUMS).fullmatch),
        (Wanted(grammar='start: "a" <think> "b"'), "a<think>b".__eq__),
        (Wanted(grammar='start: "a" "b"\n%ignore ","'), re.compile("a,*b").fullmatch),
        (Wanted(regex="[ab]", frame='start: "(" @answer ")"'), re.compile(r"\([ab]\)").fullmatch),
        (Wanted(choice=["a<think>", "<|end|>b"]), ["a<think>", "<|end|>b"].__contains__),
        (Wanted(json={"const": "<|end|>"}), '"<|end|>"'.__eq__),
    ],
    ids=lambda value: str(getattr(value, "source", ""))[14:60],
)
def test_each_kind_of_grammar_holds_for_each_of_n(loop, wanted, is_right):
    texts = loop.sample(wanted, 12)
    assert [text for text in texts if not is_right(text)] == []


def test_a_grammar_allows_all_that_it_should(loop):
    pydantic = pytest.importorskip("pydantic")
    person = pydantic.create_model("Person", name=str, age=(int | None, None))
    assert loop.takes(Wanted(json=person), '{"name": "Å\\n", "age": 3}')
    assert not loop.takes(Wanted(json=person), '{"name": "Å"')
    assert all(loop.takes(Wanted(choice=CHOICES), each) for each in CHOICES[:8])


@pytest.mark.parametrize(
    "loop",
    [lambda: Loop(word_marks()), lambda: Loop(make_tokenizer("hermes"), padding=-2)],
    ids=["word marks", "a narrower model"],
)
def test_other_vocabularies(loop):
    assert set(loop().sample(Wanted(regex="a cat|é"), 12)) == {"a cat", "é"}


def test_once_it_is_met_any_eos_may_come_and_nothing_else(loop):
    endings = [loop.eos, loop.eos + 1]
    constraints = Constraints(loop.tokenizer, vocab_size=loop.size, eos_token_ids=endings)
    [constraint] = constraints.make(1, structured_outputs=Wanted(regex="a"))
    before = copy.deepcopy(constraint)
    for token_id in (*loop.tokenizer.encode("a"), *endings):  # as with ignore_eos
        constraint.accept(token_id)
        assert loop.allowed(constraint) == loop.allowed(copy.deepcopy(constraint)) == set(endings)
    assert loop.allowed(before) == set(loop.tokenizer.encode("a"))


class NoRepeats:
    def __init__(self):
        self.seen = []

    def fill_mask(self, out):
        forbid(out, self.seen)

    def accept(self, token_id):
        self.seen.append(token_id)


def test_constraints_of_all_kinds_hold_together():
    loop, own = Loop(make_tokenizer("no_tools")), NoRepeats()
    made = loop.constraints.make(
        60,
        structured_outputs=Wanted(regex="[a-z]{2}"),
        allowed_token_ids=np.array([*b"abc!", loop.eos]),
        bad_words=["ab", "ca"],
        constraint=own,
    )
    assert set(loop.run(made)) == {"ac", "ba", "bc", "cb"}
    assert own.seen == []
    assert loop.constraints.make(2, bad_words=[]) == []


def test_only_allowed_tokens_are_allowed(loop):
    token_ids = {0, 31, 32, 63, loop.size - 1}
    assert loop.allowed(*loop.constraints.make(1, allowed_token_ids=token_ids)) == token_ids


def test_a_bad_word_is_banned_with_and_without_a_space(loop):
    for text in ("type", " type", "zqzq"):
        [constraint] = loop.constraints.make(1, bad_words=["type", " zqzq"])
        *others, last = loop.tokenizer.encode(text)
        for token_id in (5, *others):
            assert token_id in loop.allowed(constraint)
            constraint.accept(token_id)
        assert last not in loop.allowed(constraint)


def test_a_constraint_that_fails_spoils_no_other(loop):
    class Broken(NoRepeats):
        def fill_mask(self, out):
            raise KeyError("oops")

    make, letter = loop.constraints.make, Wanted(regex="a")
    [good, derailed] = make(2, structured_outputs=letter)
    assert isinstance(loop.constraints.accept(derailed, 0), ConstraintError)
    [empty] = make(1, structured_outputs=letter, allowed_token_ids=[0])
    [full] = make(1, constraint=NoRepeats())
    full.seen = range(loop.size)
    bits = np.zeros((5, num_words(loop.size)), np.int32)
    errors = loop.constraints.fill_masks([derailed, empty, full, Broken(), good], bits)
    causes = ["cannot go on", "no token", "no token", "KeyError: 'oops'"]
    assert [causes[line] in str(errors.get(line)) for line in range(4)] == [True] * len(errors)
    assert np.unpackbits(bits[4].view(np.uint8)).sum() == 1


def chain(length):
    steps = {
        str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)
    }
    return {"$ref": "#/$defs/0", "$defs": steps | {str(length): {}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "exactly one"),
        ({"json": {}, "regex": "a"}, "exactly one"),
        ({"json_object": 1}, "True or False"),
        ({"json": [1]}, "must be a schema"),
        ({"json": {"const": float("nan")}}, "not JSON"),
        ({"json": "{"}, "EOF"),
        ({"json": {"type": "text"}}, "Invalid type: text"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "string", "minLength": 2, "maxLength": 1}}, "minLength"),
        ({"json": {"$ref": "#"}}, "no text fits"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": chain(5000)}, "too deeply nested"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"regex": "é" * 2**20}, "over 1,048,576 bytes"),
        ({"choice": "ab"}, "list of one or more"),
        ({"grammar": "start: gone"}, "gone"),
        ({"grammar": ""}, "structured_outputs"),
    ],
    ids=lambda value: str(value)[:30].encode(errors="replace").decode(),
)
def test_a_bad_grammar_is_refused_with_the_cause(loop, fields, cause):
    with pytest.raises(GrammarError, match=cause):
        loop.constraints.make(1, structured_outputs=Wanted(**fields))


def test_a_class_that_has_no_schema_is_refused_with_the_cause():
    pydantic = pytest.importorskip("pydantic")
    with pytest.raises(GrammarError, match=r"Job has no JSON schema.*Callable"):
        Wanted(json=pydantic.create_model("Job", run=(Callable, ...)))


def test_deep_nesting_within_reason_compiles(loop):
    assert loop.takes(Wanted(json=chain(64)), "[" * 70 + "]" * 70)


def test_a_slow_grammar_is_stopped_and_the_next_one_compiles(monkeypatch):
    monkeypatch.setattr(compiler, "MAX_COMPILE_SECONDS", 0.5)
    loop = Loop(make_tokenizer("no_tools"))
    with pytest.raises(GrammarError, match=r"over 0\.5 s"):
        loop.constraints.make(1, structured_outputs=Wanted(regex="a?" * 100_000))
    assert loop.takes(Wanted(regex="a?"), "a")


def test_a_grammar_compiles_once_in_the_background(monkeypatch):
    gate, run, sources = threading.Event(), compiler.Trial.run, []

    def held(trial, source):
        sources.append(source.text)
        assert gate.wait(60)
        return run(trial, source)

    monkeypatch.setattr(compiler.Trial, "run", held)
    monkeypatch.setattr(compiler, "NUM_CACHED", 2)
    constraints = Loop(make_tokenizer("no_tools")).constraints
    first, second = (constraints.compile(Wanted(regex="a")) for _ in range(2))
    assert (first.cancel(), second.done()) == (False, False)
    gate.set()
    for letter in "abacab":
        constraints.make(1, structured_outputs=Wanted(regex=letter))
    assert sources == [*"abcb"]

    psutil = pytest.importorskip("psutil")
    children = set(psutil.Process().children())
    constraints.close()
    assert children > set(psutil.Process().children())


@pytest.mark.parametrize(
    "options",
    [
        *({"allowed_token_ids": each} for each in ([], [-1], [10**6], [True], 7, "a")),
        *({"bad_words": each} for each in ("a", [" "], [7], ["a" * 257], ["\ud800"], ["a"] * 1025)),
        *({"constraint": each} for each in (print, NoRepeats)),
        {"structured_outputs": {"regex": "a"}},
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_options_are_refused_by_name(loop, options):
    with pytest.raises(InvalidArgumentError, match=next(iter(options))):
        loop.constraints.make(1, **options)


def test_a_grammar_needs_a_tokenizer_and_an_eos(loop):
    for tokenizer, endings in [(None, [0]), (loop.tokenizer, [])]:
        constraints = Constraints(tokenizer, vocab_size=loop.size, eos_token_ids=endings)
        with pytest.raises(GrammarError, match="a tokenizer and an EOS"):
            constraints.compile(Wanted(regex="a"))


def test_only_a_grammar_needs_llguidance():
    program = """
from pagedkv.engine.structured.constraints import Constraints

assert Constraints(None, vocab_size=9, eos_token_ids=[]).make(1, allowed_token_ids=[1])
"""
    run_without(["llguidance", "torch", "transformers"], program)
