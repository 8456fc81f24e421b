"""A user's orders of admission and of eviction, as options of the engine."""

import functools
from typing import Any, cast

from pagedkv.cache import BlockTableManager
from pagedkv.cache.checks import check_policy
from pagedkv.cache.eviction import set_eviction_policy
from pagedkv.engine import named
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.request import Request
from pagedkv.scheduler.admission import AdmissionPolicy, RankedQueue, WaitingRequest


def install_policies(options: EngineOptions, tables: BlockTableManager) -> dict[str, Any]:
    """Set the tables' policy, and return the scheduler's options."""
    if options.eviction_policy is not None:
        set_eviction_policy(tables, _resolve("eviction_policy", options.eviction_policy))
    if options.admission_policy is None:
        return {}
    policy = _WithUsersIds(_resolve("admission_policy", options.admission_policy))
    return {"queue": functools.partial(RankedQueue, tables, policy)}


class _WithUsersIds:
    def __init__(self, policy: AdmissionPolicy) -> None:
        self._policy = policy

    def rank(self, request: WaitingRequest) -> float:
        request_id = cast(Request, request.request_id).request_id
        return self._policy.rank(request._replace(request_id=request_id))


def _resolve(option: str, policy: Any) -> Any:
    policy = named.resolve(policy, f"{option} ")
    check_policy(option, policy)
    return policy
