"""A smaller model as the source of drafts.

Its layers count as further layers of the main model, so its K and V lie in the same blocks.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pagedkv.engine.attend import PagedAttend
from pagedkv.engine.inputs import ModelInputs, Shape
from pagedkv.engine.limits import Limits
from pagedkv.engine.model import LoadedModel, Model, load_model
from pagedkv.engine.model.protocols import Attend
from pagedkv.engine.model.specs import KVSpec, read_layer_specs
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.sampling.sampler import Sampler
from pagedkv.engine.speculation.config import SpeculativeConfig
from pagedkv.errors import InvalidArgumentError

MakeAttend = Callable[[Sequence[ModelInputs], Shape], PagedAttend]


def load_draft(
    config: SpeculativeConfig, main: LoadedModel, options: EngineOptions, limits: Limits
) -> Model:
    try:
        draft = load_model(
            config.model,
            revision=config.revision,
            device=main.device,
            dtype=main.dtype,
            load_format=options.load_format,
            seed=options.seed,
            trust_remote_code=options.trust_remote_code,
            enforce_eager=options.enforce_eager,
            quantization=config.quantization,
        )
        _check_pair(main, draft, limits)
    except InvalidArgumentError as error:
        raise type(error)(f"speculative_config's model: {error}") from error
    return draft.model


def _check_pair(main: LoadedModel, draft: LoadedModel, limits: Limits) -> None:
    if draft.model.vocab_size != main.model.vocab_size:
        raise InvalidArgumentError(
            f"its vocabulary has {draft.model.vocab_size:,} tokens, and the main model's "
            f"{main.model.vocab_size:,}"
        )
    if main.tokenizer is not None and draft.tokenizer is not None:
        ids = main.tokenizer.get_vocab()
        for token, token_id in draft.tokenizer.get_vocab().items():
            if ids.get(token, token_id) != token_id:
                raise InvalidArgumentError(f"its vocabulary has another id for {token!r}")
    if draft.model.max_model_len < limits.max_model_len:
        raise InvalidArgumentError(
            f"it takes {draft.model.max_model_len:,} tokens, so max_model_len must be at most that"
        )
    for layer, spec in enumerate(read_layer_specs(draft.model)):
        if not isinstance(spec, KVSpec) or limits.binding(spec.chunk):
            raise InvalidArgumentError(f"layer {layer} is recurrent or has chunked attention")


class Pair:
    """The model of a step with drafts: the main one, and the draft model writes its K and V too."""

    def __init__(self, main: Model, draft: Model) -> None:
        self._main, self._draft = main, draft
        own = read_layer_specs(main)
        self.first_draft_layer = len(own)
        self.layer_specs = [*own, *map(self._shifted, read_layer_specs(draft))]
        self.num_layers = len(self.layer_specs)
        self.num_heads, self.num_kv_heads = main.num_heads, main.num_kv_heads
        self.head_dim, self.vocab_size = main.head_dim, main.vocab_size
        self.max_model_len = main.max_model_len

    def forward(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        self.read(token_ids, positions, attend)
        return self._main.forward(token_ids, positions, attend)

    def read(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The draft model's pass alone."""
        return self._draft.forward(
            token_ids, positions, _LaterLayers(attend, self.first_draft_layer)
        )

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self._main.compute_logits(hidden)

    def draft(
        self,
        batches: Sequence[ModelInputs],
        num_drafts: int,
        make_attend: MakeAttend,
        sampler: Sampler,
    ) -> Tensor:
        """Decode with the draft model, into the slots of a step that looks ahead.

        The requests' own sampler draws the drafts, and then forgets them. So a draft gets the
        noise, the penalties and the filters of the token that it is compared with.
        """
        step = batches[0]
        shape = Shape(len(step.rows), len(step.rows), is_decode=True)
        starts, num_queries = step.query_starts[:-1], step.query_starts.diff()
        tokens = step.token_ids.index_select(0, starts * (num_queries > 0))
        all_rows, all_tokens = [], []
        for offset in range(num_drafts):
            fits = num_queries > offset + 1
            lines, lengths = (starts + offset) * fits, (step.decode_lens + offset) * fits
            decodes = [
                batch._replace(
                    slots=batch.slots.index_select(0, lines).masked_fill_(lengths == 0, -1),
                    seq_lens=lengths,
                    decode_lens=lengths,
                )
                for batch in batches
            ]
            positions = step.positions.index_select(0, lines)
            hidden = self.read(tokens, positions, make_attend(decodes, shape))
            all_rows.append(step.sample_rows.masked_fill(lengths == 0, -1))
            tokens = sampler.sample(self._draft.compute_logits(hidden), all_rows[-1])
            all_tokens.append(tokens)
        sampler.take_back(torch.cat(all_rows), torch.cat(all_tokens))
        return torch.stack(all_tokens, dim=1)

    def _shifted(self, spec: Any) -> KVSpec:
        """It keeps the blocks behind a window, since catching up writes to them."""
        shares = None if spec.shares is None else spec.shares + self.first_draft_layer
        return dataclasses.replace(spec, shares=shares, window=None)


class _LaterLayers:
    """An `Attend` whose layer 0 is another's layer `first`."""

    def __init__(self, attend: Attend, first: int) -> None:
        self._attend, self._first = attend, first
        self.is_decode, self.slots = attend.is_decode, getattr(attend, "slots", None)

    def __call__(
        self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, **options: Any
    ) -> Tensor:
        return self._attend(layer + self._first, q, k, v, **options)

    def state(self, layer: int) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
        return self._attend.state(layer + self._first)
