"""One rank's part of our decoder."""

import dataclasses

from torch import Tensor

from pagedkv.engine.layers.values import SCALE_BLOCK
from pagedkv.engine.model.config import DecoderConfig
from pagedkv.engine.model.decoder import Decoder, Weights
from pagedkv.engine.model.protocols import Attend
from pagedkv.engine.model.settings import Settings
from pagedkv.engine.ranks.collectives import Collectives
from pagedkv.engine.ranks.sharding.cuts import Cut, kv_heads_of, share_of
from pagedkv.engine.ranks.sharding.layers import Summed, SummedFeedForward, join_outputs


class DecoderPlan:
    """The part's config, and where each of its weights lies in the whole."""

    def __init__(self, whole: DecoderConfig, rank: int, size: int) -> None:
        self._rank = rank
        self._kv_heads = kv_heads_of(whole.num_heads, whole.num_kv_heads, rank, size)
        unit = SCALE_BLOCK if whole.scheme is not None and whole.scheme.has_blocks else None
        if (experts := whole.experts) is not None:
            shared = experts.shared_inner_size
            experts = experts._replace(
                inner_size=share_of(experts.inner_size, size, unit),
                shared_inner_size=shared and share_of(shared, size, unit),
            )
        self.config = dataclasses.replace(
            whole,
            vocab_size=share_of(whole.vocab_size, size, unit),
            intermediate_size=share_of(whole.intermediate_size, size, unit),
            num_heads=whole.num_heads // size,
            num_kv_heads=len(self._kv_heads),
            experts=experts,
        )

    def cut(self, name: str) -> Cut | None:
        """`None` for a tensor that every rank has whole."""
        config, rank = self.config, self._rank
        module, parameter = ["", *name.split(".")][-2:]
        if parameter not in ("weight", "bias"):
            return None
        if module in ("k_proj", "v_proj"):
            heads = self._kv_heads
            return Cut(0, heads.start * config.head_dim, len(heads) * config.head_dim)
        if module in ("embed_tokens", "lm_head"):
            size = config.vocab_size
        elif module in ("q_proj", "o_proj"):
            size = config.num_heads * config.head_dim
        elif module in ("gate_proj", "up_proj", "down_proj"):
            size = self._inner_size(name)
        else:
            return None
        if module not in ("o_proj", "down_proj"):
            return Cut(0, rank * size, size)
        if parameter == "bias":  # it is added once, so the other ranks get zeros
            return Cut(0, rank * config.hidden_size, config.hidden_size)
        return Cut(1, rank * size, size)

    def _inner_size(self, name: str) -> int:
        experts = self.config.experts
        if experts is not None and ".experts." in name:
            return experts.inner_size
        if experts is not None and experts.shared_inner_size and ".shared_expert." in name:
            return experts.shared_inner_size
        return self.config.intermediate_size


class DecoderPart(Decoder):
    """It has its own heads, but all of the hidden state and of the logits."""

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        generation_config: Settings | None,
        *,
        vocab_size: int,
        ranks: Collectives,
    ) -> None:
        layers = [
            layer._replace(
                output=Summed(layer.output, ranks), mlp=SummedFeedForward(layer.mlp, ranks)
            )
            for layer in weights.layers
        ]
        super().__init__(config, weights._replace(layers=layers), generation_config)
        self.vocab_size, self._ranks = vocab_size, ranks

    def forward(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Only rank 0's tokens count, so no difference between the samplers can do harm."""
        return super().forward(self._ranks.from_first(token_ids), positions, attend)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return join_outputs(super().compute_logits(hidden), self.vocab_size, self._ranks)

    def _embed(self, token_ids: Tensor) -> Tensor:
        share = self.config.vocab_size
        rows = token_ids - self._ranks.rank * share
        own = rows.clamp(0, share - 1)
        return self._ranks.sum(super()._embed(own).masked_fill_((own != rows)[:, None], 0))
