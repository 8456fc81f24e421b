"""What config.json says about a mixture of experts."""

from typing import NamedTuple

from pagedkv.engine.model.settings import Settings


class ExpertConfig(NamedTuple):
    layers: frozenset[int]  # the others have a plain MLP
    num_experts: int
    num_choices: int
    normalises: bool
    inner_size: int
    shared_inner_size: int | None  # of an expert that every token takes


def read_experts(config: Settings, num_layers: int, *, has_shared: bool) -> ExpertConfig | None:
    # transformers writes Qwen3-MoE's count under the second name, which wins when it reads both.
    key = (
        "num_experts"
        if has_shared or config.get("num_local_experts") is None
        else "num_local_experts"
    )
    num_experts = config.count(key, least=0)
    if not num_experts:
        return None
    num_choices = config.count("num_experts_per_tok")
    if num_choices > num_experts:
        raise config.wrong("num_experts_per_tok", f"at most the {num_experts} experts")
    plain = config.get("mlp_only_layers", [])
    if not isinstance(plain, list) or any(type(layer) is not int for layer in plain):
        raise config.wrong("mlp_only_layers", "a list of layer numbers")
    step = config.count("decoder_sparse_step", 1)
    return ExpertConfig(
        layers=frozenset(range(step - 1, num_layers, step)).difference(plain),
        num_experts=num_experts,
        num_choices=num_choices,
        normalises=config.flag("norm_topk_prob"),
        inner_size=config.count("moe_intermediate_size"),
        shared_inner_size=config.count("shared_expert_intermediate_size") if has_shared else None,
    )
