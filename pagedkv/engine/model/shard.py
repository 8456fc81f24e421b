"""The seam through which one rank of several loads only its part of a model."""

from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor, nn

from pagedkv.engine.model.config import DecoderConfig
from pagedkv.engine.model.decoder import Decoder, Weights
from pagedkv.engine.model.protocols import Model
from pagedkv.engine.model.settings import Settings
from pagedkv.engine.model.storage import Stored


class Shard(Protocol):
    """A part of our decoder loads as a narrower model would, from a narrower checkpoint."""

    @property
    def rank(self) -> int: ...

    def config(self, whole: DecoderConfig) -> DecoderConfig: ...

    def stored(self, whole: DecoderConfig, stored: Stored) -> Stored: ...

    def values(self, whole: DecoderConfig, name: str, values: Tensor) -> Tensor: ...

    def decoder(
        self, whole: DecoderConfig, weights: Weights, generation_config: Settings | None
    ) -> Decoder:
        """Join the part's weights to those of the other ranks."""
        ...

    def reading(
        self, empty: nn.Module, tensors: dict[str, Tensor]
    ) -> AbstractContextManager[dict[str, Tensor]]:
        """Around transformers' loading of a model like `empty`. It gives the tensors to load."""
        ...

    def cut_modules(self, model: nn.Module) -> None:
        """Leave a transformers model, which is on the host, with only this part."""
        ...

    def adapted(self, model: Model) -> Model:
        """What the engine runs, once such a model is wrapped and checked."""
        ...
