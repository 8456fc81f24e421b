"""A request as the engine holds it."""

from dataclasses import dataclass
from typing import Any

from pagedkv.engine.outputs import RequestState
from pagedkv.engine.prompts import Prompt
from pagedkv.engine.sampling import SamplingParams


@dataclass(eq=False, slots=True)
class Request:
    """A request that has passed every check.

    The object itself is the scheduler's id for it, so a late result can never reach a newer
    request with the same `request_id`.
    """

    request_id: str
    prompt: Prompt
    params: SamplingParams
    priority: int
    ending_token_ids: frozenset[int]
    state: RequestState
    seed: int = 0  # drawn when it is submitted, if the params have none
    was_submitted: bool = False
    was_admitted: bool = False

    def scheduler_options(self) -> dict[str, Any]:
        return {
            "max_tokens": self.params.max_tokens,
            "min_tokens": self.params.min_tokens,
            "stop_token_ids": self.ending_token_ids,
            "n": 1 if self.params.max_tokens == 0 else self.params.n,  # all would be the same
            "priority": self.priority,
            "salt": self.prompt.salt,
            "reuse_prefix": self.params.prompt_logprobs is None,  # a cached token has no logits
        }
