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
from pagedkv.engine.model.decoder import Decoder
from pagedkv.engine.model_tensors import leaves, named_weights
from pagedkv.engine.options import EngineOptions
from pagedkv.errors import InvalidArgumentError

PIECE_BYTES = 2**26  # part of the files' format
MAX_THREADS = 8

Identity = dict[str, str]
"""Plain values and digests, in the order in which a difference is best explained."""


def identify(loaded: LoadedModel, options: EngineOptions, layout: Layout) -> Identity:
    """It reads every weight. The device, the back end and the engine's sizes do not count."""
    model, sampled = loaded.model, options.sampled_attention
    tensors, settings = _of_decoder(model) if isinstance(model, Decoder) else _of_any(model)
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


def _of_decoder(decoder: Decoder) -> tuple[dict[str, Tensor], Any]:
    """By the checkpoint's names, so that files outlast a change in how the weights are stacked."""
    tensors = named_weights(decoder) or {}
    named = {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
    values = set()
    for path, leaf in leaves(decoder.weights):
        if not isinstance(leaf, Tensor):
            values.add((path.rpartition(".")[2], repr(leaf)))
        elif leaf.untyped_storage().data_ptr() not in named:
            tensors[path] = leaf
    # Rounded, since the last bit of a power differs between processors.
    rotary = [*decoder._rotary.frequencies.tolist(), decoder._rotary.amplitude]
    return tensors, [sorted(values), [f"{value:.4e}" for value in rotary]]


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
