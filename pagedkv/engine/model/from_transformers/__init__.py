"""Run transformers' model code, with the engine behind its attention interface.

Importing this package imports transformers, so the loader does it only for a model that needs it.
"""

from pagedkv.engine.model.from_transformers.model import adapt
from pagedkv.engine.model.from_transformers.objects import inspect_object, warn_if_adapter_differs
from pagedkv.engine.model.from_transformers.pretrained import Pretrained

__all__ = ["Pretrained", "adapt", "inspect_object", "warn_if_adapter_differs"]
