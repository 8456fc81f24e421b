"""What an engine needs in order to speculate: another runner, and a pacer for its loop."""

import torch

from pagedkv.engine.limits import Limits
from pagedkv.engine.model import LoadedModel
from pagedkv.engine.model.specs import StateSpec, read_layer_specs
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.policy import AttentionPolicy
from pagedkv.engine.runner import NewRunner, Runner
from pagedkv.engine.speculation.backlog import Backlog
from pagedkv.engine.speculation.config import SpeculativeConfig
from pagedkv.engine.speculation.draft_model import load_draft
from pagedkv.engine.speculation.draft_runner import DraftModelRunner
from pagedkv.engine.speculation.runner import SpeculativeRunner
from pagedkv.engine.speculation.shapes import DraftShapes
from pagedkv.engine.speculation.tuner import Fixed, Tuner
from pagedkv.errors import InvalidArgumentError


def step_sizes(config: SpeculativeConfig, limits: Limits) -> set[int]:
    return {shape.num_tokens for shape in DraftShapes(limits, config.max_drafts).all()}


def prepare(
    config: SpeculativeConfig, loaded: LoadedModel, limits: Limits, options: EngineOptions
) -> tuple[NewRunner, Fixed | Tuner]:
    for layer, spec in enumerate(read_layer_specs(loaded.model)):
        if isinstance(spec, StateSpec):
            raise InvalidArgumentError(
                f"speculative_config cannot be used with this model: layer {layer} is recurrent, "
                "and its state cannot give a rejected draft back"
            )
    shapes = DraftShapes(limits, config.max_drafts)
    if not shapes.choices:
        raise InvalidArgumentError("speculative_config needs a max_num_batched_tokens of 2 or more")
    draft = load_draft(config, loaded, options, limits) if config.method == "draft_model" else None
    backlog = Backlog()  # without a draft model it stays empty

    def new_runner(
        main: LoadedModel, limits: Limits, options: EngineOptions, stream: torch.cuda.Stream | None
    ) -> Runner:
        if draft is not None:
            return DraftModelRunner(
                main, limits, options, stream,
                config=config, shapes=shapes, draft=draft, backlog=backlog,
            )  # fmt: skip
        policy = AttentionPolicy(main, limits, options)
        return SpeculativeRunner(
            main, limits, options, policy, stream, config=config, shapes=shapes
        )

    return new_runner, Tuner(shapes, backlog) if config.is_adaptive else Fixed(shapes)
