"""Choose settings by measurement.

Settings that are compiled in are chosen once for a head shape, over all sizes, so that a new batch
size never compiles the kernels anew. Only the schedule is chosen for each size.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pagedkv.attention.tiles import rules
from pagedkv.attention.tiles.rules import HeadShape
from pagedkv.attention.tiles.table import Entry, Tiles
from pagedkv.errors import PagedKVError
from pagedkv.gpu.runtime import Hardware
from pagedkv.tuning import candidates
from pagedkv.tuning.candidates import Settings
from pagedkv.tuning.cases import Case

MIN_GAIN = 1.02  # less is within the noise of a measurement
MAX_LOSS = 1.03  # on any one case
JITTER_US = 0.2  # of the shortest calls
MAX_CASE_BYTES = 2**29  # a larger cache is read at the same rate, only for longer
SHORT_ROW_FRACTION = 16


class Size(NamedTuple):
    batch_size: int
    length: int


@dataclass(frozen=True)
class Sweep:
    card: Hardware
    shape: HeadShape
    block_size: int
    time: Callable[[Case, Sequence[Tiles]], list[float]]  # as `Trials.time`
    log: Callable[[str], object]

    def decode(self, batch_sizes: Sequence[int], lengths: Sequence[int]) -> list[Entry]:
        sizes = [Size(batch_size, length) for batch_size in batch_sizes for length in lengths]
        cases = {size: self.decode_cases(size) for size in sizes}
        all_cases = [case for group in cases.values() for case in group]
        rule = rules.decode_rule(self.card, self.shape)
        self.log("decode: the split-KV kernel")
        best = self._choose(rule, candidates.split_kernels(self.card, self.shape, rule), all_cases)
        self.log("decode: the reduce kernel")
        best = self._choose(best, candidates.reduce_kernels(best), all_cases)
        self.log("decode: the schedule of each size")
        entries = []
        for size, group in cases.items():
            rule = rules.decode_rule(self.card, self.shape, batch_size=size.batch_size)
            leader = best._replace(pack=rule.pack)
            schedules = candidates.schedules(self.card, self.shape, leader)
            winner = self._choose(leader, schedules, group)
            entries.append(self._entry("decode", size, group[0], rule, winner))
        return entries

    def prefill(self, lengths: Sequence[int]) -> list[Entry]:
        cases = {Size(1, length): self.prefill_case(length) for length in lengths}
        rule = rules.prefill_rule(self.card, self.shape)
        self.log("prefill")
        variations = candidates.prefill_kernels(self.card, self.shape, rule)
        best = self._choose(rule, variations, list(cases.values()))
        return [self._entry("prefill", size, case, rule, best) for size, case in cases.items()]

    def decode_cases(self, size: Size) -> list[Case]:
        """The host knows only a bound on the lengths, so try full rows, and one among short."""
        affordable = MAX_CASE_BYTES // self._case((1,) * size.batch_size).num_bytes
        full = max(1, min(size.length, affordable))
        batches = [
            (size.length, *[others] * (size.batch_size - 1))
            for others in (full, math.ceil(full / SHORT_ROW_FRACTION))
        ]
        return [self._case(seq_lens) for seq_lens in dict.fromkeys(batches)]

    def prefill_case(self, length: int) -> Case:
        return self._case((length,), query_lens=(length,))

    def _case(self, seq_lens: tuple[int, ...], query_lens: tuple[int, ...] | None = None) -> Case:
        shape = self.shape
        return Case(
            shape.num_heads,
            shape.num_kv_heads,
            shape.head_dim,
            seq_lens,
            query_lens,
            v_head_dim=shape.v_head_dim,
            block_size=self.block_size,
            v_in_k=shape.values_in_keys,
            dtype=shape.dtype,
            kv_dtype=shape.kv_dtype,
        )

    def _choose(
        self, leader: Settings, challengers: Sequence[Settings], cases: Sequence[Case]
    ) -> Settings:
        """The challenger that gains most on average and loses nowhere, or else the leader."""
        gains: dict[Settings, list[float]] = {each: [] for each in challengers if each != leader}
        for case in cases:
            rivals: list[Settings] = list(gains)
            to_beat, *times = self.time(case, [leader, *rivals])
            if math.isinf(to_beat):
                raise PagedKVError(f"{leader} do not compile, or are wrong, on {case.name}")
            # One loss rules a challenger out, which also saves most of the time.
            for rival, time in zip(rivals, times, strict=True):
                gains[rival].append(to_beat / time)
                if time > MAX_LOSS * to_beat + JITTER_US:
                    del gains[rival]
            if not gains:
                return leader
        means = {each: statistics.geometric_mean(gains[each]) for each in gains}
        winner = max(means, key=means.__getitem__)
        return winner if means[winner] >= MIN_GAIN else leader

    def _entry(self, operator: str, size: Size, case: Case, rule: Tiles, winner: Tiles) -> Entry:
        """Timed afresh, since the figure that made a winner is likely to be a lucky one."""
        rule_us, us = (round(time, 2) for time in self.time(case, [rule, winner]))
        return Entry(operator, self.shape, *size, None if winner == rule else winner, us, rule_us)
