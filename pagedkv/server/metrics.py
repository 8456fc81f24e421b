"""Prometheus metrics, under vLLM's names with our prefix."""

import collections
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from pagedkv.engine.outputs import RequestOutput
from pagedkv.server.served import ServedEngine

PREFIX = "pagedkv:"
LABEL = "model_name"
SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5, 7.5)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics(Collector):
    """One app's metrics, in a registry of their own."""

    def __init__(self, engine: ServedEngine, model_name: str) -> None:
        self._engine = engine
        self._model_name = model_name
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._successes = Counter(
            PREFIX + "request_success",
            "Completions that were sent to their end.",
            [LABEL, "finished_reason"],
            registry=self.registry,
        )
        self.first_token = self._histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token.", SECONDS
        )
        self.per_token = self._histogram(
            "request_time_per_output_token_seconds", "A request's mean gap between tokens.", SECONDS
        )
        self.latency = self._histogram(
            "e2e_request_latency_seconds", "From a request's arrival to its last token.", SECONDS
        )
        self.prompt_tokens = self._histogram("request_prompt_tokens", "Prompt lengths.", TOKENS)
        self.output_tokens = self._histogram(
            "request_generation_tokens", "Completion lengths.", TOKENS
        )

    def count_success(self, finish_reason: str) -> None:
        self._successes.labels(self._model_name, finish_reason).inc()

    def collect(self) -> Iterator[Metric]:
        """What the engine counts itself is read when it is asked for."""
        stats = self._engine.stats()
        usage = 1 - stats.num_free_blocks / stats.num_blocks
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, description, value in [
            (gauge, "num_requests_running", "Sequences in the batch.", stats.num_running),
            (gauge, "num_requests_waiting", "Sequences in the queue.", stats.num_waiting),
            (gauge, "kv_cache_usage_perc", "Share of the blocks in use, from 0 to 1.", usage),
            (counter, "num_preemptions", "Sequences preempted.", stats.num_preemptions),
            (counter, "prompt_tokens", "Prompt tokens admitted.", stats.num_prompt_tokens),
            (counter, "generation_tokens", "Tokens generated.", stats.num_generated_tokens),
            (counter, "prefix_cache_queries", "Prompt tokens looked up.", stats.num_prompt_tokens),
            (counter, "prefix_cache_hits", "Prompt tokens found.", stats.num_cached_tokens),
            (counter, "host_cache_hits", "Those from host memory.", stats.num_host_cached_tokens),
            (counter, "store_cache_hits", "Those from the store.", stats.num_store_cached_tokens),
            (counter, "store_errors", "The store's failed calls.", stats.num_store_errors),
            (gauge, "num_pinned_blocks", "Blocks that pins hold.", stats.num_pinned_blocks),
            (gauge, "num_used_host_blocks", "Blocks in host memory.", stats.num_used_host_blocks),
            (counter, "spec_decode_num_draft_tokens", "Drafts verified.", stats.num_draft_tokens),
            (counter, "spec_decode_num_accepted_tokens", "Those kept.", stats.num_accepted_tokens),
        ]:
            family = kind(PREFIX + name, description, labels=[LABEL])
            family.add_metric([self._model_name], value)
            yield family

    def _histogram(self, name: str, description: str, buckets: list[float]) -> Histogram:
        family = Histogram(
            PREFIX + name, description, [LABEL], registry=self.registry, buckets=buckets
        )
        return family.labels(self._model_name)


class Stopwatch:
    """Measures the requests of one HTTP call, from the moment at which it is made."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._arrival = time.monotonic()
        # For each request, the tokens that each completion has had.
        self._lengths: dict[str, collections.Counter[int]] = {}

    def observe(self, output: RequestOutput) -> None:
        """`output` is a delta, or a request's only one."""
        metrics, first_time = self._metrics, output.first_token_time
        if first_time is None:  # aborted while it waited
            return
        if output.request_id not in self._lengths:
            self._lengths[output.request_id] = collections.Counter()
            metrics.first_token.observe(first_time - self._arrival)
        lengths = self._lengths[output.request_id]
        for completion in output.outputs:
            lengths[completion.index] += len(completion.token_ids)
            if completion.finish_reason is not None:
                metrics.count_success(completion.finish_reason)
                metrics.output_tokens.observe(lengths[completion.index])
        if output.finished:
            now = time.monotonic()
            metrics.latency.observe(now - self._arrival)
            metrics.prompt_tokens.observe(len(output.prompt_token_ids))
            if num_gaps := max(lengths.values()) - 1:
                metrics.per_token.observe((now - first_time) / num_gaps)
