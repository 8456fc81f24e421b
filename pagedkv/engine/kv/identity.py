"""All that decides a token's K and V, but for the tokens and the salt."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagedkv.engine.layout import Layout
from pagedkv.engine.model import LoadedModel
from pagedkv.engine.model.config import DecoderConfig
from pagedkv.engine.model.decoder import Decoder
from pagedkv.engine.model.settings import Settings
from pagedkv.engine.model_tensors import (
    is_adapted,
    leaves,
    module_weights,
    named_weights,
    storage_of,
)
from pagedkv.engine.options import EngineOptions
from pagedkv.errors import InvalidArgumentError

PIECE_BYTES = 2**26  # part of the files' format
MAX_THREADS = 8
# Of a config.json. They change no K or V, and the list is part of the format too.
INCIDENTAL_KEYS = (
    *("_name_or_path", "transformers_version", "use_cache", "dtype", "torch_dtype"),
    *("initializer_range", "attention_dropout"),
)

Identity = dict[str, str]
"""Plain values and digests, in the order in which a difference is best explained."""


def identify(loaded: LoadedModel, options: EngineOptions, layout: Layout) -> Identity:
    """It reads every weight. The device, the back end and the engine's sizes do not count."""
    model, sampled = loaded.model, options.sampled_attention
    tensors, settings = _of_model(model)
    if not tensors:
        raise InvalidArgumentError(
            f"stored K and V name the model's weights, but no tensor can be reached from the "
            f"attributes of this {type(model).__name__}"
        )
    if loaded.device.type == "cuda":
        torch.cuda.synchronize(loaded.device)  # other threads read them, on another stream
    return {
        "dtype": dtype_name(loaded.dtype),
        "kv_cache_dtype": dtype_name(layout.kv_dtype),
        "sampled_attention": "off" if sampled is None else repr(sampled),
        **({"deterministic": loaded.arithmetic} if loaded.arithmetic else {}),
        "layers": _digest([_given_fields(spec) for spec in layout.specs]),
        "config": _digest(settings),
        "weights": digest_tensors(tensors),
    }


def namespace(identity: Identity, layout: Layout) -> bytes:
    """For whole blocks as they lie in the pool, which also depend on the engine's sizes."""
    sizes = layout.block_size, layout.block_bytes, layout.is_uniform
    return _digest([identity, sizes, layout.groups, [*layout.places.items()]]).encode()


def digest_tensors(tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 over each tensor's name, dtype, shape, and the SHA-256 of each piece of its bytes."""
    digest = hashlib.sha256()
    with ThreadPoolExecutor(min(MAX_THREADS, torch.get_num_threads())) as threads:
        hashes = {
            name: threads.map(_hash_piece, _pieces(tensor)) for name, tensor in tensors.items()
        }
        for name, tensor in sorted(tensors.items()):
            shape = ",".join(map(str, tensor.shape))
            digest.update(f"{name} {dtype_name(tensor.dtype)} {shape}\n".encode())
            digest.update(b"".join(hashes[name]))
    return digest.hexdigest()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _of_model(model: Any) -> tuple[dict[str, Tensor], Any]:
    """What the engine has loaded is known by its checkpoint, and not by how it is held."""
    if isinstance(model, Decoder):
        tensors, settings = named_weights(model) or {}, _of_decoder(model.config)
    elif not is_adapted(model):
        return _of_any(model)
    elif not isinstance(model.origin, Settings):
        return _of_any(model.origin)
    else:
        from pagedkv.engine.model.from_transformers.checkpoint_names import under_checkpoint_names

        tensors = under_checkpoint_names(model.module, module_weights(model.module))
        settings = _without_incidentals(model.origin.values)
    if (storage := storage_of(model)) is not None:
        tensors |= storage.parts | storage.scales()
        if storage.rounds_inputs:
            settings["rounds_inputs"] = True
    return tensors, settings


def _of_decoder(config: DecoderConfig) -> dict[str, Any]:
    """What neither the weights nor the layers' specs show. The keys are part of the format."""
    # Rounded, since the last bit of a power differs between processors.
    rotary = [*config.rotary.frequencies.tolist(), config.rotary.amplitude]
    settings = {"rms_norm_eps": config.norm_eps, "rope": [f"{value:.4e}" for value in rotary]}
    if (experts := config.experts) is not None:
        settings |= {"num_experts_per_tok": experts.num_choices}
        settings |= {"norm_topk_prob": experts.normalises}
    return settings


def _without_incidentals(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_incidentals(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if key not in INCIDENTAL_KEYS
    }


def _of_any(model: Any) -> tuple[dict[str, Tensor], Any]:
    tensors, settings = {}, {"": type(model).__qualname__}
    for path, leaf in leaves(model):
        if isinstance(leaf, np.ndarray):
            settings[path] = (
                f"{leaf.dtype} {leaf.shape} {hashlib.sha256(leaf.tobytes()).hexdigest()}"
            )
        elif not isinstance(leaf, Tensor):
            settings[path] = repr(leaf)
        elif not leaf.is_meta:
            tensors[path] = leaf
    return tensors, settings


def _given_fields(spec: Any) -> dict[str, Any]:
    """Without those at their defaults, so that a new optional field changes no digest."""
    values = ((field, getattr(spec, field.name)) for field in dataclasses.fields(spec))
    return {field.name: value for field, value in values if value != field.default}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    if not tensor.numel():
        return ()
    flat = tensor.detach().contiguous().view(-1)
    if flat.is_cuda and not tensor.is_contiguous():
        torch.cuda.synchronize(flat.device)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).split(PIECE_BYTES)


def _hash_piece(piece: Tensor) -> bytes:
    # Always a copy: once NumPy has seen a storage, its owner can never resize it.
    return hashlib.sha256(piece.to("cpu", copy=True).numpy().data).digest()
