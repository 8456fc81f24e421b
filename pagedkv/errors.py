"""Every error that pagedkv raises on purpose."""

__all__ = [
    "BackendError",
    "CheckpointError",
    "ConstraintError",
    "ContextLengthError",
    "EngineAsleepError",
    "EngineStoppedError",
    "GrammarError",
    "InvalidArgumentError",
    "InvariantError",
    "KVFileError",
    "OutOfBlocksError",
    "PagedKVError",
    "PinLimitError",
    "QueueFullError",
    "RankLostError",
]


class PagedKVError(Exception):
    """The base of all pagedkv errors."""


class InvalidArgumentError(PagedKVError, ValueError):
    """An argument is wrong. The message names it, and the call has changed nothing."""


class OutOfBlocksError(PagedKVError):
    """The pool has too few free blocks. The call has changed nothing."""


class PinLimitError(OutOfBlocksError):
    """Pins would hold more than their share of the pool. Nothing was pinned."""


class EngineAsleepError(PagedKVError):
    """The engine has given its memory back, and computes nothing until `wake_up`."""


class EngineStoppedError(PagedKVError):
    """The engine has been shut down, or has failed, and takes no more work."""


class QueueFullError(PagedKVError):
    """The engine has too many unfinished requests. Nothing was queued; try again later."""


class RankLostError(PagedKVError):
    """A rank has ended, failed or stalled. The engine or sharded decoder takes no more work."""


class ConstraintError(PagedKVError):
    """A constraint allows no further token, or has raised. Its request cannot go on."""


class InvariantError(PagedKVError):
    """A `check()` found inconsistent state."""


class BackendError(InvalidArgumentError):
    """The attention back end is unknown, is not installed, or cannot do this call."""


class CheckpointError(InvalidArgumentError):
    """A model cannot be found, is damaged, or is of a kind that is not supported."""


class GrammarError(InvalidArgumentError):
    """A schema, regex or grammar is wrong, is not supported, or is past a limit."""


class KVFileError(InvalidArgumentError):
    """A file of K and V cannot be written or read, is damaged, or is of another model."""


class ContextLengthError(InvalidArgumentError):
    """A prompt is too long for `max_model_len`, or for the pool."""
