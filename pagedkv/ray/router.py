"""The prefix directory, as a request router of Ray Serve's.

Ray has a router for prefixes too, but it cannot be imported without vLLM or SGLang.
"""

import asyncio
import collections
import time
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from pagedkv.ray.prefixes import Directory

PATIENCE_SECONDS = 2  # for the best replica to say that it has room, before any other will do


class PrefixRouter(RequestRouter):
    """It reads a call's keyword `marks`."""

    def initialize_state(self, *, max_imbalance: int) -> None:
        self._directory: Directory[ReplicaID] = Directory(max_imbalance)
        self._unfinished: collections.Counter[ReplicaID] = collections.Counter()

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Ray would retry in a tight loop
        replicas = {each.replica_id: each for each in candidate_replicas}
        loads = {each: self._load(each) for each in replicas}
        marks = pending_request.kwargs.get("marks", ())
        ranked = self._directory.rank(marks, loads)
        if time.time() - pending_request.created_at < PATIENCE_SECONDS:
            ranked = ranked[:1]
            self._directory.note(marks, ranked[0])  # now, so that the rest of a burst sees it
        return [[replicas[each]] for each in ranked]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        self._directory.note(pending_request.kwargs.get("marks", ()), replica_id)
        self._unfinished[replica_id] += 1
        loop = asyncio.get_running_loop()
        result.add_done_callback(lambda _: loop.call_soon_threadsafe(self._finish, replica_id))

    def _finish(self, replica_id: ReplicaID) -> None:
        self._unfinished -= collections.Counter([replica_id])  # which drops a count of 0

    def _load(self, replica_id: ReplicaID) -> int:
        """Ray's count has the requests on their way, but lapses after 10 seconds without news."""
        return max(self.replica_queue_len_cache.get(replica_id) or 0, self._unfinished[replica_id])
