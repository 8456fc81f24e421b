"""Which tokens of which requests run in the next step."""

from pagedkv.scheduler.scheduler import Scheduler, SchedulerStats
from pagedkv.scheduler.step import PENDING_TOKEN, Admission, NewBlock, Step, Update

__all__ = [
    "PENDING_TOKEN",
    "Admission",
    "NewBlock",
    "Scheduler",
    "SchedulerStats",
    "Step",
    "Update",
]
