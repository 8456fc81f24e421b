"""The start-up check of a model whose code is not ours: it gives right tokens, or is refused."""

from pagedkv.engine.model.check.compare import check_model
from pagedkv.engine.model.check.dense import state_tensors

__all__ = ["check_model", "state_tensors"]
