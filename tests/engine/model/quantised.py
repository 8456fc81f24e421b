"""Rewrite a checkpoint in fp8, as the published tools do, with none of the engine's code."""

import itertools
import json

import torch
from safetensors.torch import load_file, save_file


def compressed(strategy="channel", *, inputs=True, weights=(), **others):
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": strategy, "block_structure": [128, 128]} | dict(weights),
        "input_activations": fp8 | {"strategy": "token", "dynamic": True} if inputs else None,
    }
    config = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return config | {"config_groups": {"group_0": group}, "sparsity_config": {}} | others


BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def quantise_folder(folder, model, config, strategy_of, scale_name="weight_scale"):
    """Give `model` the dequantised weights. `strategy_of(name)` is `None` for one that is kept."""
    tensors, plain = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        tensors[name], plain[name] = weight.clone(), weight.clone()
        if weight.ndim == 2 and "embed" not in name and (strategy := strategy_of(name)):
            tensors[name], scales, plain[name] = _quantise(weight, strategy)
            tensors[name.removesuffix("weight") + scale_name] = scales
    save_file(plain, folder / "model.safetensors")
    dequantised = type(model).from_pretrained(folder, dtype=torch.float32)
    model.load_state_dict(dequantised.state_dict())
    del dequantised
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=config)


def _quantise(weight, strategy):
    height, width = {"tensor": weight.shape, "channel": (1, 10**9), "block": (128, 128)}[strategy]
    tops, lefts = range(0, len(weight), height), range(0, weight.shape[1], width)
    values, scales = torch.empty_like(weight), torch.empty(len(tops), len(lefts))
    plain = torch.empty_like(weight)
    for (i, top), (j, left) in itertools.product(enumerate(tops), enumerate(lefts)):
        block = slice(top, top + height), slice(left, left + width)
        scales[i, j] = weight[block].abs().max() / 448 * (1 + (i + 2 * j) % 3)
        values[block] = (weight[block] / scales[i, j]).to(torch.float8_e4m3fn).float()
        plain[block] = values[block] * scales[i, j]
    return values.to(torch.float8_e4m3fn), scales[0] if strategy == "tensor" else scales, plain


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, changes):
    """`None` removes a tensor."""
    path = folder / "model.safetensors"
    tensors = load_file(path) | changes
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, path)


def keep_fp8(monkeypatch):
    """Have any device keep fp8 weights, which a CPU then multiplies in Triton's interpreter."""
    from pagedkv.engine.model import fp8_storage
    from tests.engine.layers.fp8 import mend_interpreter

    monkeypatch.setattr(fp8_storage, "has_fp8_products", lambda device, dtype: True)
    mend_interpreter(monkeypatch)
