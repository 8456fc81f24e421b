"""Which tokens of which requests run in the next step."""

from pagedkv.scheduler.scheduler import Scheduler, SchedulerStats
from pagedkv.scheduler.step import NO_TOKEN, PENDING_TOKEN, Admission, NewBlock, Step, Update

__all__ = [
    "NO_TOKEN",
    "PENDING_TOKEN",
    "Admission",
    "NewBlock",
    "Scheduler",
    "SchedulerStats",
    "Step",
    "Update",
]
