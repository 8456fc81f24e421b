"""Constraints on which tokens may come next. Importing this loads no library."""

from pagedkv.engine.structured.params import Constraint, StructuredOutputsParams

__all__ = ["Constraint", "StructuredOutputsParams"]
