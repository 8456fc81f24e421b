"""What a config's quantization_config says, and whether our decoder can follow it."""

import re
from typing import Any, NamedTuple

from pagedkv.engine.layers.values import SCALE_BLOCK
from pagedkv.engine.model.settings import Settings
from pagedkv.errors import CheckpointError

QUANTIZATIONS = (None, "fp8")  # the values of the option


class Scheme(NamedTuple):
    """fp8 weights. A checkpoint's tensors show which are quantised, and with what scales."""

    is_stored: bool = False  # or else they are quantised while loading
    rounds_inputs: bool = True
    # These two are for weights that are quantised here, such as random ones.
    has_blocks: bool = False
    ignored: tuple[re.Pattern[str], ...] = ()

    def ignores(self, module: str) -> bool:
        return any(pattern.match(module) for pattern in self.ignored)


def read_scheme(config: Settings) -> Scheme | None:
    """`None` if no weight is quantised. Any scheme but fp8 is refused by name."""
    given = config.section("quantization_config")
    if not given.values:
        return None
    method = _choice(given, "quant_method", "fp8", "compressed-tensors")
    return _read_fp8(given) if method == "fp8" else _read_compressed_tensors(given)


def _read_fp8(given: Settings) -> Scheme:
    _choice(given, "fmt", "e4m3", None)
    _choice(given, "expert_dtype", "fp8", None)
    block = _choice(given, "weight_block_size", [SCALE_BLOCK] * 2, None)
    # A name stands for a module and all inside it, and may leave out the modules around it.
    names = _names(given, "modules_to_not_convert") + _names(given, "ignored_layers")
    ignored = [_compile(given, rf"(.*\.)?(?:{name})(\.|$)") for name in names]
    return Scheme(is_stored=True, has_blocks=block is not None, ignored=tuple(ignored))


def _read_compressed_tensors(given: Settings) -> Scheme | None:
    if given.get("transform_config"):  # such as rotations, which the inputs would need too
        raise given.wrong("transform_config", "empty")
    _choice(given.section("sparsity_config"), "format", "dense", None)
    if given.get("kv_cache_scheme"):
        _require_fp8(given.section("kv_cache_scheme"))
    groups = given.section("config_groups")
    strategies, rounds_inputs = set(), True
    for group in map(groups.section, groups.values):
        if group.get("input_activations"):
            _require_fp8(group.section("input_activations"))
        if group.get("weights"):
            strategies.add(_strategy(group.section("weights")))
            rounds_inputs &= bool(group.get("input_activations"))
    if not strategies:
        return None
    patterns = (
        name[3:] if name.startswith("re:") else f"{re.escape(name)}$"
        for name in _names(given, "ignore")
    )
    ignored = tuple(_compile(given, pattern) for pattern in patterns)
    return Scheme(True, rounds_inputs, "block" in strategies, ignored)


def _strategy(weights: Settings) -> str:
    _require_fp8(weights)
    strategy = _choice(weights, "strategy", "tensor", "channel", "block")
    if strategy == "block":
        _choice(weights, "block_structure", [SCALE_BLOCK] * 2)
    return strategy


def _require_fp8(arguments: Settings) -> None:
    _choice(arguments, "type", "float")
    _choice(arguments, "num_bits", 8, None)
    _choice(arguments, "symmetric", True, None)


def _choice(given: Settings, key: str, *allowed: Any) -> Any:
    if given.get(key) not in allowed:
        raise given.wrong(key, " or ".join(str(each) for each in allowed if each is not None))
    return given.get(key)


def _names(given: Settings, key: str) -> list[str]:
    names = given.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise given.wrong(key, "a list of names")
    return names


def _compile(given: Settings, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise CheckpointError(f"{given.source}: {pattern!r} is no pattern: {error}") from error
