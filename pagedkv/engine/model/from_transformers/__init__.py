"""Run transformers' model code, with the engine behind its attention interface.

Importing this package imports transformers, so the loader does it only for a model that needs it.
"""

from pagedkv.engine.model.from_transformers.model import TransformersModel, adapt
from pagedkv.engine.model.from_transformers.objects import Owned, inspect_object
from pagedkv.engine.model.from_transformers.pretrained import Pretrained

__all__ = ["Owned", "Pretrained", "TransformersModel", "adapt", "inspect_object"]
