"""Run one short sequence whole, between neighbours and in pieces. Its logits must not change."""

import contextlib
import functools
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pagedkv.engine.model.check.dense import DenseRunner, Piece
from pagedkv.engine.model.check.mixing import first_mixer, recording
from pagedkv.engine.model.protocols import Model
from pagedkv.engine.model.settings import warn
from pagedkv.errors import InvalidArgumentError

PIECE_ENDS = (1, 3, 4, 7, 8)
NEIGHBOUR_TOKENS = 2
PADDING = 1  # the batch with both neighbours then has 13 tokens, which is seldom another size
# Errors are relative to the spread of a token's logits. Rounding alone stays within these, unless
# the model magnifies it, which is measured before a model is refused.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
NOISE_MARGIN = 5
BLIND = 0.5  # a tolerance at which the check shows nothing
MIN_JITTER = 1e-5
MASKED_LOGIT = 1e4
PROBE_SIZE = 128  # a product large enough for tensor cores


def check_model(
    model: Model,
    device: torch.device,
    dtype: torch.dtype,
    *,
    module: Any = None,
    reference: Callable[[Tensor], Tensor] | None = None,
) -> None:
    """Raise `InvalidArgumentError` if the engine would get other logits than the model means.

    An error names a part of `module`, by default the model itself. `reference` is the model's own
    forward pass, from one sequence's token ids to their logits.
    """
    module = model if module is None else module
    with _undisturbed(device):
        trial = _Trial(model, device, _precision(device, dtype), type(module).__name__)
        if trial.whole.isnan().any():
            warn(f"{type(module).__name__} could not be checked, since it gives NaN logits")
        else:
            trial.between_neighbours(module)
            trial.compare(
                trial.in_pieces(),
                "a sequence's logits change when it runs in pieces beside another: a layer mixes "
                "tokens outside attend, or takes a token's place in the batch for its position",
            )
        if reference is not None:
            trial.compare(
                reference(torch.tensor(trial.tokens, device=device)).float().cpu(),
                "its logits in the engine differ from those of its own forward pass",
            )


class _Trial:
    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype, name: str) -> None:
        self._runner = functools.partial(DenseRunner, model, device)
        self._dtype, self._name = dtype, name
        length = min(PIECE_ENDS[-1], model.max_model_len)
        draw = functools.partial(random.Random(0).choices, range(model.vocab_size), k=length)
        self.tokens, *self._others = draw(), draw(), draw()
        [self.whole] = self._runner().step([Piece(0, 0, self.tokens)])

    def between_neighbours(self, module: Any) -> None:
        """The neighbours swap places. No shape changes, so not even rounding should."""
        left, right = (Piece(i, 0, x[:NEIGHBOUR_TOKENS]) for i, x in enumerate(self._others, 1))
        ours = Piece(0, 0, self.tokens)
        rows = slice(len(left.token_ids), len(left.token_ids) + len(self.tokens))
        logits, values = [], []
        for pieces in [left, ours, right], [right, ours, left]:
            with recording(module, rows.stop + rows.start + PADDING, rows) as recorded:
                logits.append(self._runner().step(pieces, padding=PADDING)[1])
            values.append(recorded)
        if torch.equal(*logits) or not (mixer := first_mixer(*values)):
            return
        [again] = self._runner().step([ours])
        if torch.equal(again, self.whole):  # or else the module is only random, as dropout is
            raise InvalidArgumentError(
                f"{mixer} mixes tokens outside attend, so sequences would leak into each other"
            )

    def in_pieces(self) -> Tensor:
        runner, logits = self._runner(), []
        for start, stop in itertools.pairwise((0, *PIECE_ENDS)):
            if tokens := self.tokens[start:stop]:
                pieces = [Piece(1, start, self._others[0][start:stop]), Piece(0, start, tokens)]
                logits.append(runner.step(pieces, padding=PADDING)[1])
        return torch.cat(logits)

    def compare(self, logits: Tensor, fault: str) -> None:
        error = _error(self.whole, logits)
        if error <= TOLERANCES[self._dtype]:
            return
        if error > self._noise_limit:
            raise InvalidArgumentError(fault)
        if self._noise_limit > BLIND:
            warn(
                f"{self._name} could not be checked, since its logits are unstable, as they are "
                "with dropout or with random 16-bit weights"
            )

    @functools.cached_property
    def _noise_limit(self) -> float:
        """From what an error of the size of rounding in each attention does to the logits."""
        jitter = max(torch.finfo(self._dtype).eps, MIN_JITTER)
        [shaken] = self._runner(jitter=jitter).step([Piece(0, 0, self.tokens)])
        return NOISE_MARGIN * _error(self.whole, shaken)


def _precision(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """A host may let float32 products round their inputs: TF32 keeps as many bits as float16."""
    if dtype != torch.float32:
        return dtype
    identity = torch.eye(PROBE_SIZE, device=device, dtype=dtype)
    for kind in (torch.float32, torch.float16):
        probe = torch.full_like(identity, 1 + torch.finfo(kind).eps)
        if torch.equal(functional.linear(probe, identity), probe):
            return kind
    return torch.bfloat16


def _error(ours: Tensor, theirs: Tensor) -> float:
    """The median token's, since rounding may send a few tokens to other experts."""
    ours, theirs = (x.where(x.abs() < MASKED_LOGIT, 0) for x in (ours, theirs))
    ours, theirs = (x - x.mean(1, keepdim=True) for x in (ours, theirs))
    spreads = torch.maximum(ours.norm(dim=1), theirs.norm(dim=1)).clamp(min=1e-30)
    return ((ours - theirs).norm(dim=1) / spreads).quantile(0.5).item()


@contextlib.contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """Draw none of the host's random numbers, and compile nothing for the check's shapes."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.random.fork_rng([device.index] if device.type == "cuda" else []))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
