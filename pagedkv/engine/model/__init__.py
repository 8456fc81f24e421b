"""The built-in decoder, how checkpoints are loaded, and the seam for a user's own model."""

from pagedkv.engine.model.generation import read_sampling_defaults
from pagedkv.engine.model.loading import LoadedModel, load_model
from pagedkv.engine.model.protocols import Attend, Model

__all__ = ["Attend", "LoadedModel", "Model", "load_model", "read_sampling_defaults"]
