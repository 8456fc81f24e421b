"""Refuse what cannot keep the promise, and choose how the rest is run."""

import dataclasses
import sys
from collections.abc import Collection
from typing import Any

import torch

from pagedkv.attention import backends
from pagedkv.attention.backends import hopper_choice
from pagedkv.engine.deterministic import guarded
from pagedkv.engine.deterministic.check import check_attention, check_sizes, refuse
from pagedkv.engine.limits import Limits
from pagedkv.engine.model import LoadedModel, Model
from pagedkv.engine.model.decoder import Decoder
from pagedkv.engine.model.specs import KVSpec, StateSpec, read_layer_specs
from pagedkv.engine.model_tensors import is_adapted
from pagedkv.engine.options import EngineOptions
from pagedkv.gpu import runtime

GPU_BLOCK_MULTIPLE = 8  # other blocks would get another attention kernel, and so other bits
CPU_SIZES = (1, 19)  # within one tile of a product, and past it


def make_deterministic(
    loaded: LoadedModel, options: EngineOptions, limits: Limits, step_sizes: Collection[int]
) -> LoadedModel:
    """`step_sizes` are the numbers of tokens to which a GPU's steps are padded."""
    model, device = loaded.model, loaded.device
    for layer, spec in enumerate(read_layer_specs(model)):
        if isinstance(spec, StateSpec):
            refuse(f"layer {layer} is recurrent, and sums a prompt otherwise than single tokens")
    on_gpu = device.type == "cuda"
    if on_gpu and not runtime.has_triton(device):
        refuse("a GPU needs Triton for it")
    if on_gpu and limits.block_size % GPU_BLOCK_MULTIPLE:
        refuse(f"on a GPU, block_size must be a multiple of 8, not {limits.block_size}")

    stand_in: Model
    if on_gpu and isinstance(model, Decoder):
        from pagedkv.engine.deterministic.decoder import with_ordered_products  # needs Triton

        stand_in = with_ordered_products(model, step_sizes)
    else:
        if is_adapted(model):
            from pagedkv.engine.deterministic.unfusing import unfuse

            unfuse(model)
        stand_in = guarded.Guarded(model)
    check_sizes(stand_in, device, step_sizes if on_gpu else CPU_SIZES)
    if on_gpu:
        _check_each_kind_of_attention(loaded, options, limits)
    return loaded._replace(stand_in=stand_in, arithmetic=_describe(loaded, options))


def _check_each_kind_of_attention(
    loaded: LoadedModel, options: EngineOptions, limits: Limits
) -> None:
    if backends.canonical_name(options.attention_backend, loaded.device) != "triton":
        return
    like = torch.empty(0, dtype=loaded.dtype, device=loaded.device)
    specs = (spec for spec in read_layer_specs(loaded.model) if isinstance(spec, KVSpec))
    for spec in {dataclasses.replace(x, shares=None, k_scale=None, v_scale=None) for x in specs}:
        check_attention(spec, like, options.kv_dtype(loaded.dtype), limits.block_size)


def _describe(loaded: LoadedModel, options: EngineOptions) -> str:
    """All that the bits depend on, beside the model and its types."""
    device = loaded.device
    backend = backends.canonical_name(options.attention_backend, device)
    version = sys.modules["pagedkv"].__version__  # an import would point upward
    facts: list[Any] = [f"pagedkv {version}", f"torch {torch.__version__}"]
    if device.type == "cuda":
        facts += (
            runtime.hardware(device).name,
            f"Triton {backends.load('triton', device).version()}",
        )
        if backend == "triton" and not hopper_choice.is_chosen(device):
            backend = "portable"
    else:
        facts += torch.backends.cpu.get_cpu_capability(), f"{torch.get_num_threads()} threads"
    code = "our decoder" if isinstance(loaded.model, Decoder) else "the model's code"
    return ", ".join([*facts, f"{backend} attention", code])
