"""Constraints on which tokens may come next. Importing this loads no library."""

from pagedkv.engine.structured.errors import ConstraintError, GrammarError
from pagedkv.engine.structured.params import Constraint, StructuredOutputsParams

__all__ = ["Constraint", "ConstraintError", "GrammarError", "StructuredOutputsParams"]
