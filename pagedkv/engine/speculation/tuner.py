"""Choose the number of drafts that gives the most tokens a second, which may be none."""

import collections
import itertools
from collections.abc import Mapping, Sequence

from pagedkv.engine.speculation.backlog import Backlog
from pagedkv.engine.speculation.shapes import DraftShapes
from pagedkv.scheduler import Step

DECAY = 0.95  # of the evidence on acceptance, in each step
NUM_TIMES = 3  # a step costs the least of its latest times, since noise only ever adds
LEAST_COST_OF_DRAFTS = 0.02  # as a share of a plain step
TRIAL_SHARE = 0.01  # of the time, which may be lost to trying other numbers
LEAST_TRIAL_LOSS = 0.1  # in steps, so that even free trials are rare
FIRST_CREDIT = 8.0  # in plain steps, so that a new engine's draft model need not wait
MOST_CREDIT = 200.0


class Fixed:
    """As many drafts as the batch has room for."""

    def __init__(self, shapes: DraftShapes) -> None:
        self._shapes = shapes

    def choose(self, num_running: int) -> int:
        size = self._shapes.size_for(num_running)
        return 0 if size is None else self._shapes.choices[size][-1]

    def observe(self, step: Step, counts: Sequence[int] | None, seconds: float) -> None:
        """It has nothing to learn."""


class Tuner:
    """Weighs the recent acceptance against the measured time of each shape of step.

    Both go stale, above all while there are no drafts. So now and then a step tries none or a
    neighbouring number, as soon as the steps before it have saved up what that is likely to lose.

    A draft model must first catch up. While drafts seem to pay, that comes out of the credit: the
    time that they have gained before. The savings add what it lacks, and pay for all of a trial's.
    """

    def __init__(self, shapes: DraftShapes, backlog: Backlog) -> None:
        self._shapes, self._backlog = shapes, backlog
        self._times: dict[int, dict[int, collections.deque[float]]] = {
            size: {count: collections.deque(maxlen=NUM_TIMES) for count in (0, *counts)}
            for size, counts in shapes.choices.items()
        }
        # A run's first draft is right less often than one that follows a right draft.
        self._first, self._later = _Chance(2, 4), _Chance(0, 0)
        self._savings = 0.0  # in steps
        self._credit = FIRST_CREDIT  # negative once catching up has cost more
        self._num_trials = 0

    def choose(self, num_running: int) -> int:
        size = self._shapes.size_for(num_running)
        if size is None or not self._times[size][0]:
            return 0
        counts, costs = list(self._times[size]), self._costs(size)
        rates = [self._gain(count) / cost for count, cost in zip(counts, costs, strict=False)]
        best = rates.index(max(rates))
        price = self._backlog.price(costs[0])
        if best and price and (lacking := price - self._credit) > 0:
            if lacking > self._savings:
                return 0
            self._savings, self._credit = self._savings - lacking, price
        others = [i for i in sorted({0, best - 1, best + 1} - {best}) if 0 <= i < len(rates)]
        other = others[self._num_trials % len(others)]
        loss = (1 - rates[other] / rates[best]) * costs[other] / costs[best]
        due = max(0, -self._credit) + (0 if best else price)
        if self._savings < max(loss, LEAST_TRIAL_LOSS) + due:
            return counts[best]
        self._credit += due
        self._savings, self._num_trials = 0.0, self._num_trials + 1
        return counts[other]

    def observe(self, step: Step, counts: Sequence[int] | None, seconds: float) -> None:
        size = self._shapes.size_for(len(step.rows))
        assert size is not None
        self._times[size][step.num_lookahead].append(max(seconds, 1e-9))
        self._savings += TRIAL_SHARE
        self._first.fade()
        self._later.fade()
        for count, length in zip(counts or (), step.query_lens, strict=False):
            num_tried = min(count, length - 1)
            self._first.add(min(count - 1, 1), min(num_tried, 1))
            self._later.add(max(count - 2, 0), max(num_tried - 1, 0))
        if step.num_lookahead:
            self._update_credit(self._times[size], step.num_lookahead)

    def _update_credit(self, times: Mapping[int, Sequence[float]], num_drafts: int) -> None:
        """Add what such a step gains on average, and take off what catching up really took."""
        if times[0]:
            plain = min(times[0])
            gained = max(0, self._gain(num_drafts) - min(times[num_drafts]) / plain)
            credit = self._credit + gained - self._backlog.take_seconds_spent() / plain
            self._credit = max(-MOST_CREDIT, min(credit, MOST_CREDIT))

    def _costs(self, size: int) -> list[float]:
        """Of the numbers that were timed, and of the next, which is hoped to cost no more.

        A time from a longer context must not make fewer drafts look dearer than more.
        """
        costs = [min(times) for times in itertools.takewhile(len, self._times[size].values())]
        if len(costs) < len(self._times[size]):
            costs.append(costs[-1] * (1 + LEAST_COST_OF_DRAFTS))
        costs = list(itertools.accumulate(reversed(costs), min))[::-1]
        costs[0] = min(costs[0], costs[1] / (1 + LEAST_COST_OF_DRAFTS))
        return costs

    def _gain(self, num_drafts: int) -> float:
        """The tokens that an entry can expect."""
        first = self._first.hits / self._first.tries
        later = (self._later.hits + first) / (self._later.tries + 1)
        return 1 + first * sum(later**index for index in range(num_drafts))


class _Chance:
    """Counts in which old events weigh less."""

    def __init__(self, hits: float, tries: float) -> None:
        self.hits, self.tries = hits, tries

    def add(self, hits: int, tries: int) -> None:
        self.hits += hits
        self.tries += tries

    def fade(self) -> None:
        if self.tries > 1e-3:  # their ratio stays
            self.hits *= DECAY
            self.tries *= DECAY
