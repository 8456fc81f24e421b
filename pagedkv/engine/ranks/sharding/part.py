"""The `Shard` that the loader is given."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor, nn

from pagedkv.engine.model.config import DecoderConfig
from pagedkv.engine.model.decoder import Decoder, Weights
from pagedkv.engine.model.protocols import Attend, Model
from pagedkv.engine.model.settings import Settings
from pagedkv.engine.model.storage import Stored
from pagedkv.engine.ranks.collectives import Collectives
from pagedkv.engine.ranks.sharding.decoder import DecoderPart, DecoderPlan
from pagedkv.engine.ranks.sharding.stored import cut_checkpoint


class Part(NamedTuple):
    ranks: Collectives

    @property
    def rank(self) -> int:
        return self.ranks.rank

    def config(self, whole: DecoderConfig) -> DecoderConfig:
        return self._plan(whole).config

    def stored(self, whole: DecoderConfig, stored: Stored) -> Stored:
        plan = self._plan(whole)
        return cut_checkpoint(stored, {name: cut for name in stored if (cut := plan.cut(name))})

    def values(self, whole: DecoderConfig, name: str, values: Tensor) -> Tensor:
        cut = self._plan(whole).cut(name)
        return values if cut is None else cut.of(values)

    def decoder(
        self, whole: DecoderConfig, weights: Weights, generation_config: Settings | None
    ) -> Decoder:
        config, vocab_size = self.config(whole), whole.vocab_size
        return DecoderPart(
            config, weights, generation_config, vocab_size=vocab_size, ranks=self.ranks
        )

    def reading(
        self, empty: nn.Module, tensors: dict[str, Tensor]
    ) -> AbstractContextManager[dict[str, Tensor]]:
        from pagedkv.engine.ranks.sharding.experts import reading_narrow  # it imports transformers

        return reading_narrow(empty, tensors, self.ranks)

    def cut_modules(self, model: nn.Module) -> None:
        from pagedkv.engine.ranks.sharding.modules import cut_modules

        cut_modules(model, self.ranks)

    def adapted(self, model: Model) -> Any:
        return _WithFirstRanksTokens(model, self.ranks)

    def _plan(self, whole: DecoderConfig) -> DecoderPlan:
        return DecoderPlan(whole, self.ranks.rank, self.ranks.size)


class _WithFirstRanksTokens:
    def __init__(self, model: Model, ranks: Collectives) -> None:
        self._model, self._ranks = model, ranks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def forward(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self._model.forward(self._ranks.from_first(token_ids), positions, attend)
