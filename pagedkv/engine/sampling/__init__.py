"""From logits to tokens. Only `params` is imported here, so that it loads without torch."""

from pagedkv.engine.sampling.params import RequestOutputKind, SamplingParams

__all__ = ["RequestOutputKind", "SamplingParams"]
