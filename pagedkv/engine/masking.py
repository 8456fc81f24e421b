"""Give requests their constraints, and steps their masks."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, cast

import torch

from pagedkv.engine.model import LoadedModel
from pagedkv.engine.request import Request
from pagedkv.engine.sampling.params import SamplingParams
from pagedkv.engine.sampling.rows import Masks
from pagedkv.engine.structured import Constraint, StructuredOutputsParams
from pagedkv.errors import ConstraintError, EngineStoppedError
from pagedkv.scheduler import Step

if TYPE_CHECKING:
    from pagedkv.engine.structured.constraints import Constraints

_OPTIONS = ("structured_outputs", "allowed_token_ids", "bad_words", "constraint")


class Masker:
    """Any thread may call `compile` and `make`. Nothing is loaded until a request needs it.

    A constraint hears only of committed tokens, so preemption and recovery leave it right.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        self._tokenizer = loaded.tokenizer
        self._vocab_size = loaded.model.vocab_size
        self._eos_token_ids = loaded.eos_token_ids
        self._pins_memory = loaded.device.type == "cuda"
        self._lock = threading.Lock()
        self._constraints: Constraints | None = None
        self._is_closed = False

    def compile(self, params: StructuredOutputsParams) -> Future[Any]:
        """Once the future is done, `make` has no wait for this grammar."""
        return self._load().compile(params)

    def make(self, params: SamplingParams) -> Sequence[Constraint]:
        """One for each completion, or none."""
        given = {name: value for name in _OPTIONS if (value := getattr(params, name)) is not None}
        return self._load().make(params.n, **given) if given else ()

    def fill(self, step: Step) -> tuple[Masks | None, dict[Request, ConstraintError]]:
        """The masks for `step`, whose forerunners are all committed, and the requests that fail."""
        requests = cast(Sequence[Request], step.request_ids[: step.num_samples])
        entries, constraints = [], []
        for entry, (request, sample) in enumerate(zip(requests, step.samples, strict=False)):
            if request.constraints and request.state.is_running(sample):
                entries.append(entry)
                constraints.append(request.constraints[sample])
        if not entries:
            return None, {}
        bits = self._stage(len(entries), -(-self._vocab_size // 32))
        errors = self._load().fill_masks(constraints, bits.numpy())
        indices = self._stage(step.num_samples)
        lines = indices.numpy()
        lines[:] = -1
        lines[entries] = [-1 if line in errors else line for line in range(len(entries))]
        return Masks(bits, indices), {requests[entries[line]]: errors[line] for line in errors}

    def accept(self, request: Request, sample: int, token_id: int) -> ConstraintError | None:
        return self._load().accept(request.constraints[sample], token_id)

    def close(self) -> None:
        with self._lock:
            constraints, self._constraints, self._is_closed = self._constraints, None, True
        if constraints is not None:
            constraints.close()

    def _load(self) -> "Constraints":
        if (constraints := self._constraints) is not None:
            return constraints
        from pagedkv.engine.structured.constraints import Constraints

        with self._lock:
            if self._is_closed:
                raise EngineStoppedError("the engine has been shut down")
            self._constraints = self._constraints or Constraints(
                self._tokenizer, vocab_size=self._vocab_size, eos_token_ids=self._eos_token_ids
            )
            return self._constraints

    def _stage(self, *size: int) -> torch.Tensor:
        # torch's pool of pinned memory hands a buffer out again only once its copy has ended.
        return torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=self._pins_memory)
