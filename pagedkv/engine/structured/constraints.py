"""What an engine calls: make a request's constraints, fill a step's masks, and follow tokens."""

import copy
import importlib.util
import reprlib
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import numpy as np

from pagedkv.engine.checks import is_integer, kind_of
from pagedkv.engine.structured.masks import AllOf, AllowedTokens, BannedSequences
from pagedkv.engine.structured.params import Constraint, StructuredOutputsParams
from pagedkv.errors import ConstraintError, GrammarError, InvalidArgumentError

if TYPE_CHECKING:
    from pagedkv.engine.structured.compiler import Compiler, Grammar

MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256


class Constraints:
    """For one model. llguidance is loaded with the first grammar. Any thread may call it."""

    def __init__(self, tokenizer: Any, *, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = sorted(each for each in eos_token_ids if each < vocab_size)
        self._lock = threading.Lock()
        self._compiler: Compiler | None = None

    def compile(self, params: StructuredOutputsParams) -> "Future[Grammar]":
        """Once the future is done, `make` has no wait for this grammar."""
        if not isinstance(params, StructuredOutputsParams):
            raise GrammarError(
                f"structured_outputs must be a StructuredOutputsParams, not {kind_of(params)}"
            )
        with self._lock:
            self._compiler = compiler = self._compiler or self._start_compiler()
        return compiler.start(params.source)

    def make(
        self,
        count: int,
        *,
        structured_outputs: StructuredOutputsParams | None = None,
        allowed_token_ids: Sequence[int] | None = None,
        bad_words: Sequence[str] | None = None,
        constraint: Constraint | None = None,
    ) -> list[Constraint]:
        """One for each of a request's `count` completions, or none if it asks for nothing."""
        parts: list[Constraint] = []
        if allowed_token_ids is not None:
            parts.append(AllowedTokens(self._checked_ids(allowed_token_ids), self._vocab_size))
        if bad_words is not None and (sequences := self._spellings(bad_words)):
            parts.append(BannedSequences(sequences))
        if constraint is not None:
            parts.append(_checked_constraint(constraint))
        if structured_outputs is not None:
            parts.append(self.compile(structured_outputs).result())
        whole = parts[0] if len(parts) == 1 else AllOf(parts)
        return [copy.deepcopy(whole) for _ in range(count if parts else 0)]

    def fill_masks(
        self, constraints: Sequence[Constraint], out: np.ndarray
    ) -> dict[int, ConstraintError]:
        """Fill a line of `out`, a contiguous int32 [constraints, words], for each constraint.

        It returns the errors by line. Those lines can be sampled, but their tokens mean nothing.
        """
        grammars: dict[int, Any] = {}
        if self._compiler is not None:
            from pagedkv.engine.structured.compiler import Grammar

            grammars = {line: c for line, c in enumerate(constraints) if isinstance(c, Grammar)}
            if grammars:
                Grammar.fill_lines(grammars, out)
        errors = {}
        for line, constraint in enumerate(constraints):
            try:
                if line in grammars:
                    grammars[line].check()
                else:
                    self._fill(constraint, out[line])
            except Exception as error:  # a user's constraint may raise anything
                errors[line] = _as_failure(error)
        return errors

    @staticmethod
    def accept(constraint: Constraint, token_id: int) -> ConstraintError | None:
        """Like `fill_masks`, it returns an error, which is for that request alone."""
        try:
            constraint.accept(token_id)
        except Exception as error:
            return _as_failure(error)
        return None

    def close(self) -> None:
        if self._compiler is not None:
            self._compiler.close()

    def _fill(self, constraint: Constraint, out: np.ndarray) -> None:
        out.fill(-1)
        constraint.fill_mask(out)
        last_bits = (1 << (self._vocab_size - 32 * (len(out) - 1))) - 1
        if not (int(out[-1]) & last_bits or out[:-1].any()):
            raise ConstraintError("the constraints allow no token")

    def _start_compiler(self) -> "Compiler":
        if self._tokenizer is None or not self._eos_token_ids:
            raise GrammarError("structured_outputs: the model needs a tokenizer and an EOS token")
        if importlib.util.find_spec("llguidance") is None:
            raise GrammarError("structured_outputs: it needs llguidance: pip install llguidance")
        from pagedkv.engine.structured.compiler import Compiler
        from pagedkv.engine.structured.guidance import TokenizerSource

        text = self._tokenizer.backend_tokenizer.to_str()
        return Compiler(TokenizerSource(text, self._vocab_size, self._eos_token_ids))

    def _checked_ids(self, token_ids: Any) -> Collection[int]:
        size = self._vocab_size
        if not _is_list(token_ids) or not 0 < len(token_ids) <= size:
            raise InvalidArgumentError(f"allowed_token_ids must be a list of 1 to {size:,} ids")
        for each in token_ids:
            if not is_integer(each) or not 0 <= each < size:
                raise InvalidArgumentError(
                    f"each of allowed_token_ids must be an integer from 0 to {size - 1:,}"
                )
        return token_ids

    def _spellings(self, words: Any) -> list[list[int]]:
        """As in vLLM, a word is its tokens at the start of a text, and those after a space."""
        if not _is_list(words) or len(words) > MAX_BAD_WORDS:
            raise InvalidArgumentError(f"bad_words must be a list of at most {MAX_BAD_WORDS:,}")
        for word in words:
            is_text = isinstance(word, str) and word.encode(errors="ignore").decode() == word
            if not is_text or not word.strip() or len(word) > MAX_BAD_WORD_LENGTH:
                raise InvalidArgumentError(
                    f"each of bad_words must be text of 1 to {MAX_BAD_WORD_LENGTH} characters, "
                    f"got {reprlib.repr(word)}"
                )
        texts = [space + word.lstrip() for word in words for space in ("", " ")]
        if texts and self._tokenizer is None:
            raise InvalidArgumentError("bad_words: the model needs a tokenizer")
        spellings = (self._tokenizer.encode(text, add_special_tokens=False) for text in texts)
        return [each for each in spellings if each and max(each) < self._vocab_size]


def _checked_constraint(constraint: Any) -> Constraint:
    if not isinstance(constraint, Constraint) or isinstance(constraint, type):
        raise InvalidArgumentError("constraint must be an object with fill_mask and accept")
    try:
        return copy.deepcopy(constraint)
    except Exception as error:
        raise InvalidArgumentError(f"constraint: it cannot be copied: {error}") from error


def _is_list(value: Any) -> bool:
    is_scalar = isinstance(value, str | bytes) or getattr(value, "ndim", None) == 0
    return isinstance(value, Collection) and not is_scalar


def _as_failure(error: Exception) -> ConstraintError:
    if isinstance(error, ConstraintError):
        return error.with_traceback(None)  # whose frames would keep the step's tensors alive
    failure = ConstraintError(f"the constraint has raised {type(error).__name__}: {error}")
    failure.__cause__ = error
    return failure
