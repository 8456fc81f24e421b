"""A request as the engine holds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pagedkv.engine.outputs import Pause, RequestState
from pagedkv.engine.prompts import Prompt
from pagedkv.engine.sampling.params import RequestOutputKind, SamplingParams, first_scored
from pagedkv.engine.structured import Constraint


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
    constraints: Sequence[Constraint] = ()  # one for each completion, or none
    seed: int = 0  # drawn when it is submitted, if the params have none
    pause: Pause | None = None
    was_submitted: bool = False
    was_admitted: bool = False
    on_computed: Callable[[], None] | None = None
    """With `max_tokens=0`: called when the prompt is cached, before anything can be evicted."""

    def scheduler_options(self) -> dict[str, Any]:
        scored = first_scored(self.params)  # by the token before it, which must be computed
        return {
            "max_tokens": self.params.max_tokens,
            "min_tokens": self.params.min_tokens,
            "stop_token_ids": self.ending_token_ids,
            "n": 1 if self.params.max_tokens == 0 else self.params.n,  # all would be the same
            "priority": self.priority,
            "salt": self.prompt.salt,
            "max_cached_tokens": None if scored is None else scored - 1,
            "is_streamed": self.params.output_kind != RequestOutputKind.FINAL_ONLY,
        }
