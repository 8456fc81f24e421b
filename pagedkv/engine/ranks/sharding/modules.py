"""One rank's part of a transformers model, by the model's own tensor-parallel plan.

The plan says which layers go together. We cut them ourselves, into plain tensors, so that our
fused layers and graphs take them as they do a whole model's. What no rule here covers stays whole.
"""

import re
from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from pagedkv.engine.ranks.collectives import Collectives
from pagedkv.engine.ranks.place import unsupported
from pagedkv.engine.ranks.sharding.cuts import Cut, kv_heads_of, share_of
from pagedkv.engine.ranks.sharding.experts import can_cut, narrow
from pagedkv.engine.ranks.sharding.wrappers import (
    GatheredLinear,
    SplittingLinear,
    SummedLinear,
    SummedMixture,
    cut_outputs,
    own_copy,
)

_PAIRED = ("colwise", "rowwise")
_UNCUT = ("replicated_with_grad_allreduce", "mla_kv_a_proj")  # they differ only in training
_KV = ("k_proj", "v_proj")
_PER_HEAD = ("sinks", "gate_bias")


def cut_modules(model: Any, ranks: Collectives) -> None:
    experts = [path for path, module in model.named_modules() if can_cut(module)]
    was_cut = [_cut_block(block, styles, ranks) for block, styles in _blocks(model).items()]
    if not any(was_cut) and not experts:
        raise unsupported(f"{type(model).__name__}, which has no plan that we can follow,")
    for path in experts:
        narrow(module := model.get_submodule(path), ranks)
        model.set_submodule(path, SummedMixture(module, ranks))
    if type(getattr(model, "lm_head", None)) is nn.Linear:
        model.lm_head = GatheredLinear(model.lm_head, ranks)


def _blocks(model: Any) -> dict[nn.Module, dict[str, str]]:
    """Each module that has children in a plan, with the style of each."""
    blocks: dict[nn.Module, dict[str, str]] = defaultdict(dict)
    for body in model.modules():
        if not hasattr(body, "base_model_prefix"):
            continue
        plan = body.config.base_model_tp_plan or {}
        for path, _ in body.named_modules():
            if style := plan.get(re.sub(r"(?<=\.)\d+(?=\.)", "*", path)):
                parent, _, name = path.rpartition(".")
                blocks[body.get_submodule(parent)][name] = style
    return blocks


def _cut_block(block: Any, styles: dict[str, str], ranks: Collectives) -> bool:
    linears = {name: each for name in styles if type(each := getattr(block, name)) is nn.Linear}
    if not any(style in _PAIRED for style in styles.values()):
        kinds = {"colwise_gather_output": GatheredLinear, "rowwise_split_input": SplittingLinear}
        names = [name for name in linears if styles[name] in kinds]
        for name in names:
            setattr(block, name, kinds[styles[name]](linears[name], ranks))
        return bool(names)
    first, last = (
        {name: each for name, each in linears.items() if styles[name] == style} for style in _PAIRED
    )
    others = [style for name, style in styles.items() if name not in first and name not in last]
    if not first or len(last) != 1 or any(style not in _UNCUT for style in others):
        return False
    [(last_name, output)] = last.items()
    if head_dim := getattr(block, "v_head_dim", None) or getattr(block, "head_dim", None):
        _cut_heads(block, first, output.in_features // head_dim, ranks)
        size = output.in_features // ranks.size
    elif all(each.out_features == output.in_features for each in first.values()):
        if "Attention" in type(block).__name__:  # of heads whose size we do not know
            return False
        size = share_of(output.in_features, ranks.size)
        for each in first.values():
            cut_outputs(each, Cut(0, ranks.rank * size, size))
    else:
        return False
    setattr(block, last_name, SummedLinear(output, size, ranks))
    return True


def _cut_heads(block: Any, first: dict[str, nn.Linear], num_heads: int, ranks: Collectives) -> None:
    if "k_proj" in first:
        num_kv_heads = first["k_proj"].out_features // block.head_dim
    else:  # they come from a latent, or from an earlier layer
        num_kv_heads = num_heads // getattr(block, "num_key_value_groups", 1)
    kv_heads = kv_heads_of(num_heads, num_kv_heads, ranks.rank, ranks.size)
    count = num_heads // ranks.size
    for name, linear in first.items():
        is_kv = name in _KV
        width = linear.out_features // (num_kv_heads if is_kv else num_heads)
        start, size = (kv_heads.start, len(kv_heads)) if is_kv else (ranks.rank * count, count)
        cut_outputs(linear, Cut(0, start * width, size * width))
    own, own_kv = Cut(0, ranks.rank * count, count), Cut(0, kv_heads.start, len(kv_heads))
    for name in _PER_HEAD:
        if isinstance(values := getattr(block, name, None), Tensor) and len(values) == num_heads:
            setattr(block, name, own_copy(own.of(values)))
    for name, cut in ("q_norm", own), ("k_norm", own_kv):
        norm: Any = getattr(block, name, None)
        if isinstance(weight := getattr(norm, "weight", None), Tensor) and weight.ndim == 2:
            norm.weight = own_copy(cut.of(weight))  # [heads, head size]
    counts = {
        "num_heads": count,
        "num_attention_heads": count,
        "num_key_value_heads": len(kv_heads),
        "num_key_value_groups": count // len(kv_heads),
    }
    vars(block).update({name: value for name, value in counts.items() if name in vars(block)})
