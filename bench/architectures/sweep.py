"""What becomes of one architecture."""

from typing import Any, NamedTuple

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bench.architectures.compare import TOLERANCE, compare_crowded
from bench.architectures.tiny import tiny_model
from pagedkv.engine.model import StateSpec, load_model
from pagedkv.engine.model.checkpoint import describe
from pagedkv.errors import CheckpointError

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
RUNS, REFUSED, NOT_BUILT, WRONG = "run", "refused", "not built", "wrong"


class Result(NamedTuple):
    model_type: str
    outcome: str
    note: str
    error: float | None = None


def examine(model_type: str) -> Result:
    try:
        model = tiny_model(model_type)
        with torch.no_grad():
            model(input_ids=torch.arange(3, 12)[None], use_cache=False)
    except Exception as error:
        return Result(model_type, NOT_BUILT, describe(error))
    try:
        adapted = load_model(model).model
    except CheckpointError as error:
        return Result(model_type, REFUSED, str(error).partition(" is not supported: ")[2])
    try:
        found = compare_crowded(model)
    except Exception as error:  # it has passed the start-up check, so it has no excuse
        return Result(model_type, WRONG, describe(error))
    if not (found.error <= TOLERANCE and found.num_preemptions and found.num_cached_tokens):
        return Result(model_type, WRONG, str(found))
    return Result(model_type, RUNS, _features(adapted), found.error)


def _features(model: Any) -> str:
    features = set()
    for spec in model.layer_specs:
        if isinstance(spec, StateSpec):
            features.add("recurrent state")
            continue
        kinds = {
            "windows": spec.window,
            "chunks": spec.chunk,
            "latent cache": spec.latent,
            "shared K and V": spec.shares is not None,
        }
        features |= {name for name, is_used in kinds.items() if is_used}
    sync = model.find_sync()
    return ", ".join([*sorted(features), *[f"`enforce_eager` on a GPU ({sync})"] * bool(sync)])
