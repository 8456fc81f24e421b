"""Which tokens of which requests run in the next step."""

from pagedkv.scheduler.scheduler import Scheduler, SchedulerStats
from pagedkv.scheduler.step import (
    NO_TOKEN,
    PENDING_TOKEN,
    Admission,
    GroupBlock,
    NewBlock,
    Snapshot,
    Step,
    Update,
)

__all__ = [
    "NO_TOKEN",
    "PENDING_TOKEN",
    "Admission",
    "GroupBlock",
    "NewBlock",
    "Scheduler",
    "SchedulerStats",
    "Snapshot",
    "Step",
    "Update",
]
