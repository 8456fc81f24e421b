"""Computing a shared prefix once: who waits for whom, and prompts held for later samples."""

from dataclasses import dataclass, field

from pagedkv.cache import BlockTableManager
from pagedkv.cache.prefix import Prefix
from pagedkv.scheduler.request import Epoch, Request, Sequence

Work = bytes | Request
"""What one sequence can wait for another to compute: a block, by its key, or a whole prompt."""


def next_work(sequence: Sequence, prefix: Prefix | None, num_done: int) -> list[Work]:
    """What `sequence` computes after its first `num_done` tokens that others could use."""
    work: list[Work] = []
    if sequence.request.n > 1 and not sequence.output:
        work.append(sequence.request)
    if prefix is not None:
        column = num_done // prefix.block_size
        if (column + 1) * prefix.block_size <= len(prefix.tokens):
            work.append(prefix.key(column))
    return work


@dataclass(slots=True)
class _Lead:
    prefix: Prefix | None
    work: list[Work]
    followers: list[Sequence] = field(default_factory=list)


class Leaders:
    """The running sequences that are still catching up, and those that wait to reuse their work.

    A follower is let go whenever its leader commits a chunk or leaves, and then looks again. So
    it never holds a block that is not written, and never waits for work that nobody is doing.
    """

    def __init__(self) -> None:
        self.num_followers = 0
        self._leads: dict[Epoch, _Lead] = {}
        self._by_work: dict[Work, Epoch] = {}

    def lead(self, epoch: Epoch, prefix: Prefix | None) -> None:
        """Announce what `epoch` computes next. `prefix` is `None` without a prefix cache."""
        work = next_work(epoch.sequence, prefix, epoch.num_committed)
        self._leads[epoch] = _Lead(prefix, work)
        self._by_work.update(dict.fromkeys(work, epoch))

    def follow(self, sequence: Sequence, work: list[Work]) -> bool:
        """Set `sequence` aside if one that is at least as urgent is doing any of `work`."""
        for item in work:
            leader = self._by_work.get(item)
            if leader and leader.sequence.request.priority <= sequence.request.priority:
                self._leads[leader].followers.append(sequence)
                self.num_followers += 1
                return True
        return False

    def advance(self, epoch: Epoch) -> list[Sequence]:
        """Note that `epoch` committed a chunk, and return its followers."""
        prefix = self._leads[epoch].prefix
        followers = self.retire(epoch)
        if epoch.num_committed < epoch.num_admitted:
            self.lead(epoch, prefix)
        return followers

    def retire(self, epoch: Epoch) -> list[Sequence]:
        """Note that `epoch` leads no more, if it did, and return its followers."""
        lead = self._leads.pop(epoch, None)
        if lead is None:
            return []
        for item in lead.work:
            if self._by_work.get(item) is epoch:
                del self._by_work[item]
        self.num_followers -= len(lead.followers)
        return lead.followers


class HeldPrompts:
    """Computed prompts that are kept for their requests' other samples to fork.

    Each is a sequence in the block tables, under its request, and lacks the prompt's last token,
    which every sample computes to get logits. Unlike the prefix cache this also shares a partly
    filled block, and it lasts from one wave of samples to the next.
    """

    def __init__(self, tables: BlockTableManager) -> None:
        self._tables = tables
        self._requests: dict[Request, None] = {}

    def __contains__(self, request: Request) -> bool:
        return request in self._requests

    def hold(self, epoch: Epoch) -> None:
        """Keep the prompt that `epoch` has computed, if some sample has yet to start."""
        request = epoch.sequence.request
        if request.unstarted and request not in self._requests:
            self._tables.fork(epoch, request)
            self._tables.truncate(request, len(request.prompt) - 1)
            self._requests[request] = None

    def release(self, request: Request) -> None:
        if request in self._requests:
            del self._requests[request]
            self._tables.free(request)

    def release_one(self) -> bool:
        """Give up the newest prompt to make room, and say whether there was one."""
        if not self._requests:
            return False
        self.release(next(reversed(self._requests)))
        return True
