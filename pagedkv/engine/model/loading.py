"""Turn whatever a user passes as `model` into a model, a tokenizer and the ids that end a text."""

import os
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from pagedkv.engine.checks import is_integer
from pagedkv.engine.model import toy
from pagedkv.engine.model.checkpoint import GENERATION_CONFIG, Checkpoint, describe
from pagedkv.engine.model.config import (
    DTYPE_NAMES,
    DTYPES,
    has_decoder,
    is_plain_mixture,
    read_config,
    stored_dtype,
    with_text_part,
)
from pagedkv.engine.model.decoder import Decoder
from pagedkv.engine.model.protocols import Model
from pagedkv.engine.model.schemes import QUANTIZATIONS
from pagedkv.engine.model.settings import Settings, warn
from pagedkv.engine.model.tokenizer import read_tokenizer, resolve_tokenizer
from pagedkv.engine.model.weights import random_weights, read_weights
from pagedkv.engine.options import LOAD_FORMATS, MODEL_IMPLS, resolve_device
from pagedkv.errors import CheckpointError, InvalidArgumentError, PagedKVError
from pagedkv.gpu import cuda_driver, runtime, toolchain

if TYPE_CHECKING:
    from pagedkv.engine.model.shard import Shard

MODEL_SIZES = ("num_layers", "num_heads", "num_kv_heads", "head_dim", "vocab_size", "max_model_len")


class LoadedModel(NamedTuple):
    """A model that is ready to run. Without a `tokenizer`, prompts must be token ids."""

    model: Model
    tokenizer: Any
    eos_token_ids: tuple[int, ...]
    device: torch.device
    dtype: torch.dtype
    stand_in: Model | None = None  # runs in its place, over the same weights
    arithmetic: str | None = None  # if the bits of its results are promised: what they depend on


class _Source(NamedTuple):
    """A checkpoint and its config, and how the user wants it loaded."""

    checkpoint: Checkpoint
    given: Settings
    tokenizer: Any
    device: torch.device
    dtype: torch.dtype | None
    dummy_seed: int | None
    shard: "Shard | None"


def load_model(
    model: "str | os.PathLike[str] | Model",
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = "auto",
    load_format: str = "auto",
    seed: int = 0,
    model_impl: str = "auto",
    trust_remote_code: bool = False,
    enforce_eager: bool = False,
    quantization: str | None = None,
    calculate_kv_scales: bool = False,
    shard: "Shard | None" = None,
) -> LoadedModel:
    """Load a hub name, a folder or "toy", or check a user's model object. See docs/models.md.

    With `load_format="dummy"` only the config is needed, and the weights are drawn from `seed`.
    docs/quantization.md describes `quantization` and `calculate_kv_scales`. A `shard` is for a
    model that is given by name, and only that of rank 0 comes with a tokenizer.
    """
    if load_format not in LOAD_FORMATS:
        raise InvalidArgumentError(f"load_format must be in {LOAD_FORMATS}, not {load_format!r}")
    if model_impl not in MODEL_IMPLS:
        raise InvalidArgumentError(f"model_impl must be in {MODEL_IMPLS}, not {model_impl!r}")
    if quantization not in QUANTIZATIONS:
        raise InvalidArgumentError(f"quantization must be in {QUANTIZATIONS}, not {quantization!r}")
    is_named = isinstance(model, str | os.PathLike)
    if quantization and not is_named:
        raise InvalidArgumentError(
            f"quantization is {quantization!r}, which needs a checkpoint and not a model object"
        )
    if not isinstance(revision, str | None):
        raise InvalidArgumentError(f"revision must be text, not {revision!r}")
    asked_dtype = _parse_dtype(dtype)
    if tokenizer is not None:
        tokenizer = resolve_tokenizer(tokenizer)
    model = _without_compile(model)
    if _is_from_transformers(model):
        if model_impl not in ("auto", "transformers"):
            raise InvalidArgumentError(
                f"model_impl is {model_impl!r}, which needs a checkpoint and not a model object"
            )
        loaded = _adopt_from_transformers(model, tokenizer, device, asked_dtype, enforce_eager)
    elif model_impl == "transformers" and (not is_named or model == toy.NAME):
        raise InvalidArgumentError(
            "model_impl is 'transformers', which needs a checkpoint or one of its model objects"
        )
    elif not isinstance(model, str | os.PathLike):
        if calculate_kv_scales:
            raise InvalidArgumentError(
                "calculate_kv_scales does not change a model of your own: give each KVSpec in its "
                "layer_specs a k_scale and a v_scale"
            )
        loaded = _adopt(model, tokenizer, device, asked_dtype)
    elif model == toy.NAME:
        loaded = _load_toy(tokenizer, resolve_device(device), asked_dtype, quantization, shard)
    else:
        device = resolve_device(device)
        if runtime.has_triton(device):
            toolchain.hash_ahead()
            cuda_driver.make_context_ahead(device)
        checkpoint = Checkpoint(os.fspath(model), revision)
        dummy_seed = seed if load_format == "dummy" else None
        source = _Source(
            checkpoint, checkpoint.config(), tokenizer, device, asked_dtype, dummy_seed, shard
        )
        loaded = _choose_code(source, model_impl, quantization, trust_remote_code, enforce_eager)
    if calculate_kv_scales:
        from pagedkv.engine.model.calibration import calibrate

        calibrate(loaded.model, loaded.device, loaded.tokenizer)
    return loaded


def _choose_code(
    source: _Source,
    model_impl: str,
    quantization: str | None,
    trust_remote_code: bool,
    enforce_eager: bool,
) -> LoadedModel:
    """For a mixture of experts, "auto" takes whichever code runs it, and trusted code first."""
    is_open = model_impl == "auto" and is_plain_mixture(source.given)
    has_own_code = is_open and trust_remote_code and source.given.get("auto_map")
    is_ours = has_decoder(source.given) if model_impl == "auto" else model_impl != "transformers"
    lack = None
    if is_ours and not has_own_code:
        try:
            return _load_checkpoint(*source, quantization)
        except CheckpointError as error:
            if not is_open:
                raise
            lack = str(error)
    loaded = _load_with_transformers(*source, quantization, trust_remote_code, enforce_eager)
    if lack is not None:
        warn(f"the model runs in transformers' code, since our decoder refuses it: {lack}")
    return loaded


def _load_toy(
    tokenizer: Any,
    device: torch.device,
    dtype: torch.dtype | None,
    quantization: str | None,
    shard: "Shard | None",
) -> LoadedModel:
    config = read_config(toy.CONFIG, quantization=quantization)
    dtype = dtype or _default_dtype(config.dtype, device)
    generator = torch.Generator("cpu").manual_seed(toy.SEED)  # the same model on every device
    weights = random_weights(config, device, dtype, generator, shard=shard)
    decoder = (shard.decoder if shard else Decoder)(config, weights, None)
    if _lacks(tokenizer, shard):
        tokenizer = toy.make_tokenizer()
    return _bundle(decoder, tokenizer, config.eos_token_ids, device, dtype)


def _load_checkpoint(
    checkpoint: Checkpoint,
    given: Settings,
    tokenizer: Any,
    device: torch.device,
    dtype: torch.dtype | None,
    dummy_seed: int | None,
    shard: "Shard | None",
    quantization: str | None,
) -> LoadedModel:
    config = read_config(given, quantization=quantization)
    generation_config = checkpoint.optional_settings(GENERATION_CONFIG)
    eos_token_ids = config.eos_token_ids + generation_config.token_ids("eos_token_id")
    if _lacks(tokenizer, shard):
        tokenizer = read_tokenizer(checkpoint)
    dtype = dtype or _default_dtype(config.dtype, device)
    if dummy_seed is None:
        weights = read_weights(config, device, dtype, checkpoint.weight_files(), shard=shard)
    else:
        generator = torch.Generator(device).manual_seed(dummy_seed)
        weights = random_weights(config, device, dtype, generator, shard=shard)
    decoder = (shard.decoder if shard else Decoder)(config, weights, generation_config)
    return _bundle(decoder, tokenizer, eos_token_ids, device, dtype)


def _load_with_transformers(
    checkpoint: Checkpoint,
    given: Settings,
    tokenizer: Any,
    device: torch.device,
    dtype: torch.dtype | None,
    dummy_seed: int | None,
    shard: "Shard | None",
    quantization: str | None,
    trust_remote_code: bool,
    enforce_eager: bool,
) -> LoadedModel:
    from pagedkv.engine.model.from_transformers import Pretrained, adapt

    pretrained = Pretrained(checkpoint, given, trust_remote_code, quantization, shard=shard)
    generation_config = checkpoint.optional_settings(GENERATION_CONFIG)
    eos_token_ids = _eos_token_ids(pretrained.config, generation_config)
    if _lacks(tokenizer, shard):
        tokenizer = read_tokenizer(checkpoint)
    top, text = with_text_part(given)
    names_dtype = top.get("dtype") or top.get("torch_dtype")
    dtype = dtype or _default_dtype(stored_dtype(top if names_dtype else text), device)
    if dummy_seed is None:
        original = pretrained.read(device, dtype)
    else:
        original = pretrained.random(device, dtype, dummy_seed)
    try:
        model = adapt(
            original,
            generation_config,
            device,
            dtype,
            enforce_eager=enforce_eager,
            config_file=given,
            storage=pretrained.storage,
        )
    except CheckpointError as error:
        if shard is None:
            raise
        raise CheckpointError(
            f"{error}. It was cut for tensor_parallel_size, which may be the cause"
        ) from error.__cause__
    joined = shard.adapted(model) if shard else model
    return _bundle(joined, tokenizer, eos_token_ids, device, dtype)


def _lacks(tokenizer: Any, shard: "Shard | None") -> bool:
    return tokenizer is None and (shard is None or shard.rank == 0)


def _is_from_transformers(model: Any) -> bool:
    """A subclass that follows the `Model` protocol is a user's own model."""
    library = sys.modules.get("transformers.modeling_utils")  # without it there is no such object
    is_instance = library is not None and isinstance(model, library.PreTrainedModel)
    return is_instance and not hasattr(model, "compute_logits")


def _without_compile(model: Any) -> Any:
    """The transformers model inside `torch.compile`'s wrapper. Anything else stays as it is."""
    inner = getattr(model, "_orig_mod", None)
    return inner if _is_from_transformers(inner) and not hasattr(model, "compute_logits") else model


def _adopt_from_transformers(
    original: Any,
    tokenizer: Any,
    device: str | torch.device | None,
    dtype: torch.dtype | None,
    enforce_eager: bool,
) -> LoadedModel:
    from pagedkv.engine.model.from_transformers import adapt, inspect_object

    config, generation_config, origin = inspect_object(original)
    device, dtype = _place_of(original, device, dtype)
    eos_token_ids = _eos_token_ids(config, generation_config)
    if tokenizer is None and origin is not None:
        tokenizer = read_tokenizer(origin)
    model = adapt(original, generation_config, device, dtype, enforce_eager=enforce_eager)
    return _bundle(model, tokenizer, eos_token_ids, device, dtype)


def _eos_token_ids(config: Settings, generation_config: Settings) -> list[int]:
    sources = (*with_text_part(config), generation_config)
    return [token for source in sources for token in source.token_ids("eos_token_id")]


def _adopt(
    model: Any, tokenizer: Any, device: str | torch.device | None, dtype: torch.dtype | None
) -> LoadedModel:
    _check_protocol(model)
    device, dtype = _place_of(model, device, dtype)
    if tokenizer is None and getattr(model, "tokenizer", None) is not None:
        tokenizer = resolve_tokenizer(model.tokenizer)
    eos_token_ids = getattr(model, "eos_token_ids", ())
    if not isinstance(eos_token_ids, Collection) or not all(map(is_integer, eos_token_ids)):
        raise InvalidArgumentError(
            f"model.eos_token_ids must be a list of token ids, not {eos_token_ids!r}"
        )
    _check_own_model(model, device, dtype)
    return _bundle(model, tokenizer, eos_token_ids, device, dtype)


def _check_own_model(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    from pagedkv.engine.model.check import check_model

    try:
        check_model(model, device, dtype)
    except PagedKVError:
        raise
    except Exception as error:  # it may not be ready to run yet; if it never is, a step says so
        warn(f"{type(model).__name__} could not be checked, since it raised {describe(error)}")
        return
    children = model.children() if isinstance(model, torch.nn.Module) else ()
    parts = [*children, *getattr(model, "__dict__", {}).values()]
    wrapped = [part for part in parts if _is_from_transformers(part) and part.can_generate()]
    if len(wrapped) == 1:
        from pagedkv.engine.model.from_transformers import warn_if_adapter_differs

        warn_if_adapter_differs(model, wrapped[0], device, dtype)


def _place_of(
    model: Any, device: str | torch.device | None, dtype: torch.dtype | None
) -> tuple[torch.device, torch.dtype]:
    """A user's object is never moved or converted: the engine goes where it is."""
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else []
    sample = next((tensor for tensor in parameters if tensor.is_floating_point()), None)
    own_device = getattr(model, "device", getattr(sample, "device", None))
    own_dtype = _parse_dtype(getattr(model, "dtype", getattr(sample, "dtype", "auto")))
    device = resolve_device(own_device if device in (None, "auto") else device)
    if own_device is not None and resolve_device(own_device) != device:
        raise InvalidArgumentError(f"device is {device}, but the model is on {own_device}")
    if dtype and own_dtype and dtype != own_dtype:
        raise InvalidArgumentError(f"dtype is {dtype}, but the model is in {own_dtype}")
    return device, dtype or own_dtype or torch.float32


def _check_protocol(model: Any) -> None:
    missing = [
        name for name in (*MODEL_SIZES, "forward", "compute_logits") if not hasattr(model, name)
    ]
    if missing:
        raise InvalidArgumentError(
            "model must be a hub name, a folder, 'toy', a transformers model or an object that "
            f"follows the Model protocol, but this {type(model).__name__} has no "
            + ", ".join(missing)
        )
    for name in MODEL_SIZES:
        size = getattr(model, name)
        if not is_integer(size) or size < 1:
            raise InvalidArgumentError(f"model.{name} must be a positive integer, not {size!r}")
    if model.num_heads % model.num_kv_heads:
        raise InvalidArgumentError("model.num_heads must be a multiple of model.num_kv_heads")


def _bundle(
    model: Model,
    tokenizer: Any,
    eos_token_ids: Collection[int],
    device: torch.device,
    dtype: torch.dtype,
) -> LoadedModel:
    named = [*eos_token_ids, getattr(tokenizer, "eos_token_id", None)]
    distinct = dict.fromkeys(int(token) for token in named if token is not None)
    possible = tuple(token for token in distinct if 0 <= token < model.vocab_size)
    if outside := [token for token in distinct if token not in possible]:
        warn(
            f"the EOS ids {outside} are outside the model's vocabulary of {model.vocab_size:,} "
            "tokens, so they end no text"
        )
    return LoadedModel(model, tokenizer, possible, device, dtype)


def _parse_dtype(dtype: Any) -> torch.dtype | None:
    """`None` for "auto"."""
    name = str(dtype).removeprefix("torch.")
    if name != "auto" and name not in DTYPE_NAMES:
        raise InvalidArgumentError(f"dtype must be auto, {', '.join(DTYPES)}, not {dtype!r}")
    return DTYPE_NAMES.get(name)


def _default_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    # Most CPUs have no fast 16-bit matrix product.
    return torch.float32 if device.type == "cpu" else stored
