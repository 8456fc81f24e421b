"""What generation_config.json says about sampling."""

import math
from typing import Any

from pagedkv.engine.model.loading import LoadedModel
from pagedkv.engine.model.settings import Settings

_NUMBERS = {
    "temperature": (lambda value: 0 <= value < math.inf, "a number from 0 up"),
    "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "min_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda value: 0 < value < math.inf, "a positive number"),
}
_LEAST_COUNTS = {"top_k": -1, "max_new_tokens": 1}


def read_sampling_defaults(loaded: LoadedModel) -> dict[str, Any]:
    """Whichever the checkpoint sets of `temperature`, `top_p`, `top_k`, `min_p`,
    `repetition_penalty` and `max_new_tokens`. As in vLLM, `do_sample` is not read.

    The toy and a user's own model set none. A bad value raises `CheckpointError`.
    """
    settings = getattr(loaded.model, "generation_config", None)
    if not isinstance(settings, Settings):
        return {}
    defaults: dict[str, Any] = {}
    for key, (is_valid, expected) in _NUMBERS.items():
        if (value := settings.get(key)) is not None:
            if type(value) not in (int, float) or not is_valid(value):
                raise settings.wrong(key, expected)
            defaults[key] = float(value)
    for key, least in _LEAST_COUNTS.items():
        if settings.get(key) is not None:
            defaults[key] = settings.count(key, least=least)
    return defaults
