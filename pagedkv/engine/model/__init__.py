"""The built-in decoder, how checkpoints are loaded, and the seam for a user's own model."""

from pagedkv.engine.model.generation import read_sampling_defaults
from pagedkv.engine.model.loading import LoadedModel, load_model
from pagedkv.engine.model.protocols import Attend, Model
from pagedkv.engine.model.specs import KVSpec, StateSpec

__all__ = [
    "Attend",
    "KVSpec",
    "LoadedModel",
    "Model",
    "StateSpec",
    "load_model",
    "read_sampling_defaults",
]
