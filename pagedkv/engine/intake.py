"""Turn what a caller gives into a request that suits the model."""

from typing import Any

from pagedkv.engine.chat.reader import ChatReader
from pagedkv.engine.limits import Limits
from pagedkv.engine.masking import Masker
from pagedkv.engine.model import LoadedModel, read_sampling_defaults
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.outputs import RequestState
from pagedkv.engine.prompts import PromptReader, PromptType
from pagedkv.engine.request import Request
from pagedkv.engine.sampling.params import (
    SamplingParams,
    checked_params,
    ending_token_ids,
    only_scores,
)
from pagedkv.engine.text.vocabulary import Vocabulary
from pagedkv.errors import CheckpointError, ContextLengthError, InvalidArgumentError


class Intake:
    """It knows nothing of the requests that run, so any thread may call it."""

    def __init__(
        self, loaded: LoadedModel, options: EngineOptions, limits: Limits, masker: Masker
    ) -> None:
        self._masker = masker
        self._vocab_size = loaded.model.vocab_size
        self._eos_token_ids = loaded.eos_token_ids
        self._vocabulary = None if loaded.tokenizer is None else Vocabulary(loaded.tokenizer)
        self._max_logprobs = options.max_logprobs
        self._max_model_len = limits.max_model_len
        self.defaults = _sampling_defaults(loaded) if options.generation_config == "auto" else {}
        self.prompts = PromptReader(
            loaded.tokenizer, vocab_size=self._vocab_size, max_model_len=limits.max_model_len
        )
        self.chats = ChatReader(
            loaded.tokenizer,
            self.prompts,
            chat_template=options.chat_template,
            allow_special_tokens=options.allow_special_tokens_in_messages,
        )

    def make_request(
        self, request_id: str, prompt: PromptType, params: SamplingParams, priority: int
    ) -> Request:
        checked_request_id(request_id)
        params = checked_params(
            params,
            vocab_size=self._vocab_size,
            max_logprobs=self._max_logprobs,
            defaults=self.defaults,
        )
        checked = self.prompts.read(prompt)
        if len(checked.token_ids) == self._max_model_len:
            if not only_scores(params):
                raise ContextLengthError(
                    f"prompt has {self._max_model_len:,} tokens, which leaves no room for output: "
                    f"max_model_len is {self._max_model_len:,}"
                )
            params.max_tokens = 0
        state = RequestState(
            request_id,
            checked.text,
            checked.token_ids,
            params,
            self._vocabulary,
            starts_message=checked.starts_message,
        )
        endings = ending_token_ids(params, self._eos_token_ids)
        return Request(
            request_id, checked, params, priority, endings, state, self._masker.make(params)
        )


def _sampling_defaults(loaded: LoadedModel) -> dict[str, Any]:
    defaults = read_sampling_defaults(loaded)
    if "max_new_tokens" in defaults:
        defaults["max_tokens"] = defaults.pop("max_new_tokens")
    try:
        SamplingParams(**defaults)
    except InvalidArgumentError as error:
        raise CheckpointError(f"generation_config.json: {error}") from None
    return defaults


def checked_request_id(request_id: object) -> str:
    if not isinstance(request_id, str):
        raise InvalidArgumentError(f"request_id must be a str, not {type(request_id).__name__}")
    return request_id
