"""How a constraint fails: before its request runs, or while it does."""

from pagedkv.errors import InvalidArgumentError, PagedKVError


class GrammarError(InvalidArgumentError):
    """A schema, regex or grammar is wrong, is not supported, or is past a limit."""


class ConstraintError(PagedKVError):
    """A constraint allows no further token, or has raised. Its request cannot go on."""
