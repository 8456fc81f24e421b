"""From options to a started runner. The optional features are chosen here, and imported if used."""

from typing import TYPE_CHECKING, Any, Protocol

from pagedkv.engine.graphs import Buckets
from pagedkv.engine.limits import Limits
from pagedkv.engine.loop import Pacer
from pagedkv.engine.model import LoadedModel, load_model
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.pool import allocated_bytes, start_runner
from pagedkv.engine.runner import NewRunner, Runner, new_runner

if TYPE_CHECKING:
    import torch

    from pagedkv.engine.model.shard import Shard


class Rank(Protocol):
    """One of several processes that each hold a part of the model, and must agree on sizes."""

    device: "torch.device"

    def shard(self) -> "Shard": ...

    def share_limits(self, limits: Limits) -> Limits: ...

    def smallest_pool(self, num_blocks: int) -> int: ...


class Assembly:
    """A loaded model, and how to run it. `start` is apart, since compiling takes long."""

    def __init__(self, model: Any, options: EngineOptions, rank: Rank | None = None) -> None:
        self._options, self._rank, self._others_bytes = options, rank, allocated_bytes()
        drafting = None
        if options.speculative_config not in (None, {}):
            from pagedkv.engine.speculation import config, speculator

            drafting = config.read_config(options)
        loaded = _load(model, options, rank)
        limits = Limits.choose(options, loaded.device, loaded.model)
        if rank is not None:
            limits = rank.share_limits(limits)
        if options.deterministic:
            from pagedkv.engine.deterministic.choice import make_deterministic

            sizes = {shape.num_tokens for shape in Buckets(limits).largest_first()}
            if drafting is not None:
                sizes |= speculator.step_sizes(drafting, limits)
            loaded = make_deterministic(loaded, options, limits, sizes)
        self.loaded, self.limits = loaded, limits
        self.new_runner: NewRunner = new_runner
        self.pacer: Pacer | None = None
        if drafting is not None:
            self.new_runner, self.pacer = speculator.prepare(drafting, loaded, limits, options)

    def start(self) -> tuple[Runner, int]:
        """A runner that is ready for steps, and the number of its blocks."""
        loaded, limits, options = self.loaded, self.limits, self._options
        runner = self.new_runner(loaded, limits, options, None)
        used_bytes = max(0, allocated_bytes() - self._others_bytes)
        agree = self._rank.smallest_pool if self._rank else None
        return runner, start_runner(runner, loaded, options, limits, used_bytes, agree=agree)


def _load(model: Any, options: EngineOptions, rank: Rank | None) -> LoadedModel:
    return load_model(
        model,
        tokenizer=options.tokenizer,
        revision=options.revision,
        device=rank.device if rank else options.device,
        dtype=options.dtype,
        load_format=options.load_format,
        seed=options.seed,
        model_impl=options.model_impl,
        trust_remote_code=options.trust_remote_code,
        enforce_eager=options.enforce_eager,
        quantization=options.quantization,
        calculate_kv_scales=options.calculate_kv_scales and options.kv_cache_dtype != "auto",
        shard=rank.shard() if rank else None,
    )
