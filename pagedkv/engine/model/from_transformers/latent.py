"""Multi-head latent attention (MLA), with only the latent in the cache.

The model would expand the latent into a key and a value for each head. Both expansions are linear,
so the key's moves onto the query, and the value's onto the output.
"""

from typing import Any

import torch
from torch import Tensor, nn

from pagedkv.engine.model.from_transformers.passes import AttentionCall, Pass


def keep_latents(model: nn.Module) -> None:
    """A layer whose expansion is more than a matrix, as with an adapter, caches whole heads."""
    for module in model.modules():
        expansion = getattr(module, "kv_b_proj", None)
        is_matrix = type(expansion) is nn.Linear and expansion.bias is None
        if is_matrix and hasattr(module, "expand_kv"):
            vars(module)["expand_kv"] = _join


def is_kept_by(module: nn.Module) -> bool:
    return vars(module).get("expand_kv") is _join


def attend(this: Pass, call: AttentionCall) -> Tensor:
    module: Any = call.module
    _, num_heads, _, head_dim = call.q.shape
    rank = call.v.shape[-1]
    plain_dim = head_dim - (call.k.shape[-1] - rank)  # the part of a head that is not rotated
    expansion = module.kv_b_proj.weight.view(num_heads, -1, rank)
    to_key, to_value = expansion[:, :plain_dim], expansion[:, plain_dim:]
    q = torch.cat([call.q[..., :plain_dim] @ to_key, call.q[..., plain_dim:]], dim=-1)
    options = {"scale": head_dim**-0.5, **call.options}
    out = this.attention(call._replace(q=q, options=options, is_latent=True))
    return (out.transpose(0, 1) @ to_value.mT).transpose(0, 1)


def _join(latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([latent, rotated], dim=-1), latent
