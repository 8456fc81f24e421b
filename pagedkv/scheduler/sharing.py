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
    if sequence.request.forks and not sequence.output:
        work.append(sequence.request)
    if prefix is not None:
        column = num_done // prefix.block_size
        if (column + 1) * prefix.block_size <= len(prefix.tokens):
            work.append(prefix.key(column))
    return work


@dataclass(slots=True)
class _Lead:
    prefix: Prefix | None
    work: list[Work] = field(default_factory=list)
    followers: dict[Sequence, int] = field(default_factory=dict)
    """Each waits until the leader has committed so many tokens."""


class Leaders:
    """The running sequences that are still catching up, and those that wait to reuse their work.

    A follower is let go when its leader has committed all that they share, or leaves, and then
    looks again. So it never holds a block that is not written, never waits for work that nobody is
    doing, and does not look a long prompt up after every chunk.
    """

    def __init__(self) -> None:
        self.num_followers = 0
        self._leads: dict[Epoch, _Lead] = {}
        self._by_work: dict[Work, Epoch] = {}

    def lead(self, epoch: Epoch, prefix: Prefix | None) -> None:
        """Let others wait for `epoch`. `prefix` is `None` without a prefix cache."""
        self._leads[epoch] = _Lead(prefix)
        self._announce(epoch, next_work(epoch.sequence, prefix, epoch.num_committed))

    def follow(self, sequence: Sequence, prefix: Prefix | None, work: list[Work]) -> bool:
        """Set `sequence` aside if one that is at least as urgent is doing any of `work`."""
        for item in work:
            leader = self._by_work.get(item)
            if leader and leader.sequence.request.priority <= sequence.request.priority:
                lead = self._leads[leader]
                if isinstance(item, Request):
                    lead.followers[sequence] = leader.num_admitted
                else:
                    assert prefix is not None
                    assert lead.prefix is not None
                    lead.followers[sequence] = prefix.num_findable_in(lead.prefix)
                self.num_followers += 1
                return True
        return False

    def advance(self, epoch: Epoch) -> list[Sequence]:
        """Note that `epoch` committed a chunk, and return the followers that wait no longer."""
        lead, num_done = self._leads[epoch], epoch.num_committed
        if num_done == epoch.num_admitted:
            return self.retire(epoch)
        self._announce(epoch, next_work(epoch.sequence, lead.prefix, num_done))
        served = [sequence for sequence, end in lead.followers.items() if end <= num_done]
        for sequence in served:
            del lead.followers[sequence]
        self.num_followers -= len(served)
        return served

    def retire(self, epoch: Epoch) -> list[Sequence]:
        """Note that `epoch` leads no more, if it did, and return its followers."""
        if epoch not in self._leads:
            return []
        self._announce(epoch, [])
        followers = self._leads.pop(epoch).followers
        self.num_followers -= len(followers)
        return list(followers)

    def _announce(self, epoch: Epoch, work: list[Work]) -> None:
        """Say what `epoch` computes next, in place of what it did."""
        lead = self._leads[epoch]
        for item in lead.work:
            if self._by_work.get(item) is epoch:
                del self._by_work[item]
        lead.work = work
        self._by_work.update(dict.fromkeys(work, epoch))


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
        if epoch.sequence.output and self._tables.has_windows:
            return  # it was preempted, and its windows may have left the prompt's end behind
        if request.forks and request.unstarted and request not in self._requests:
            self._tables.fork(epoch, request)
            self._tables.truncate(request, len(request.prompt) - 1)
            self._tables.release(request)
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
