"""One rank's part of a transformers model, by the model's own tensor-parallel plan.

The plan says which layers go together. We cut them ourselves, into plain tensors, so that our
fused layers and graphs take them as they do a whole model's. What no rule here covers stays whole.
"""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from pagedkv.engine.layers import Linear, Projection
from pagedkv.engine.model.from_transformers.fused import pending
from pagedkv.engine.model.from_transformers.fused.experts import are_experts, weight_names
from pagedkv.engine.model.from_transformers.fused.probe import ProjectingModule
from pagedkv.engine.ranks.collectives import Collectives
from pagedkv.engine.ranks.place import unsupported
from pagedkv.engine.ranks.sharding.cuts import Cut, kv_heads_of, share_of
from pagedkv.engine.ranks.sharding.layers import Summed, join_outputs

_PAIRED = ("colwise", "rowwise")
_UNCUT = ("replicated_with_grad_allreduce", "mla_kv_a_proj")  # they differ only in training
_KV = ("k_proj", "v_proj")


class SummedLinear(ProjectingModule):
    """Takes this rank's share of the inputs."""

    def __init__(self, whole: nn.Linear, size: int, ranks: Collectives) -> None:
        super().__init__()
        self.in_features, self.out_features, self._ranks = size, whole.out_features, ranks
        self.weight = _own(Cut(1, ranks.rank * size, size).of(whole.weight))
        self.bias = None if whole.bias is None else _once(whole.bias, ranks)

    def projection(self) -> Projection:
        return Summed(Linear(self.weight, self.bias), self._ranks)

    def forward(self, x: Tensor) -> Tensor:
        return self._ranks.sum(nn.functional.linear(x, self.weight, self.bias).contiguous())


class _Around(nn.Module):
    """To the model's code it has the attributes of the module inside."""

    def __init__(self, own: nn.Module, ranks: Collectives) -> None:
        super().__init__()
        self.own, self._ranks = own, ranks

    def __getattr__(self, name: str) -> Any:
        if name == "own" or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self.own, name)


class GatheredLinear(_Around):
    """Computes a share of the outputs, and returns them all."""

    def __init__(self, whole: nn.Linear, ranks: Collectives) -> None:
        super().__init__(whole, ranks)
        self.out_features, size = whole.out_features, share_of(whole.out_features, ranks.size)
        _cut_outputs(whole, Cut(0, ranks.rank * size, size))

    def forward(self, x: Tensor) -> Tensor:
        return join_outputs(pending.evaluate(self.own(x)), self.out_features, self._ranks)


class SplittingLinear(_Around):
    """Takes all inputs, and multiplies a share of them."""

    def __init__(self, whole: nn.Linear, ranks: Collectives) -> None:
        size = share_of(whole.in_features, ranks.size)
        super().__init__(SummedLinear(whole, size, ranks), ranks)
        self.in_features, self._cut = whole.in_features, Cut(1, ranks.rank * size, size)

    def forward(self, x: Tensor) -> Tensor:
        own = self._cut.of(x.flatten(0, -2)).clone(memory_format=torch.contiguous_format)
        return self.own(own.view(*x.shape[:-1], -1))


class SummedMixture(_Around):
    """Every expert, with a share of its width."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._ranks.sum(self.own(*args, **kwargs).contiguous())


def cut_modules(model: Any, ranks: Collectives) -> None:
    experts = [path for path, module in model.named_modules() if _can_cut_experts(module)]
    was_cut = [_cut_block(block, styles, ranks) for block, styles in _blocks(model).items()]
    if not any(was_cut) and not experts:
        raise unsupported(f"{type(model).__name__}, for which transformers has no plan,")
    for path in experts:
        model.set_submodule(path, _cut_experts(model.get_submodule(path), ranks))
    if type(getattr(model, "lm_head", None)) is nn.Linear:
        model.lm_head = GatheredLinear(model.lm_head, ranks)


def _blocks(model: nn.Module) -> dict[nn.Module, dict[str, str]]:
    """Each module that has children in a plan, with the style of each."""
    blocks: dict[nn.Module, dict[str, str]] = defaultdict(dict)
    for body in model.modules():
        if not hasattr(body, "base_model_prefix"):
            continue
        plan = body.config.base_model_tp_plan or {}  # type: ignore[union-attr]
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
            _cut_outputs(each, Cut(0, ranks.rank * size, size))
    else:
        return False
    setattr(block, last_name, SummedLinear(output, size, ranks))
    return True


def _cut_heads(block: Any, first: dict[str, nn.Linear], num_heads: int, ranks: Collectives) -> None:
    has_kv = "k_proj" in first
    num_kv_heads = first["k_proj"].out_features // block.head_dim if has_kv else num_heads
    kv_heads = kv_heads_of(num_heads, num_kv_heads, ranks.rank, ranks.size)
    count = num_heads // ranks.size
    for name, linear in first.items():
        is_kv = has_kv and name in _KV
        width = linear.out_features // (num_kv_heads if is_kv else num_heads)
        start, size = (kv_heads.start, len(kv_heads)) if is_kv else (ranks.rank * count, count)
        _cut_outputs(linear, Cut(0, start * width, size * width))
    if isinstance(getattr(block, "sinks", None), Tensor):
        block.sinks = _own(Cut(0, ranks.rank * count, count).of(block.sinks))
    counts = {"num_heads": count, "num_attention_heads": count}
    if has_kv:
        counts["num_key_value_heads"] = len(kv_heads)
        counts["num_key_value_groups"] = count // len(kv_heads)
    vars(block).update({name: value for name, value in counts.items() if name in vars(block)})


def _can_cut_experts(module: Any) -> bool:
    """They must have nothing but their two products, and no norm after them."""
    if not are_experts(module) or getattr(module, "has_post_expert_norm", False):
        return False
    return len(list(module.parameters())) == (4 if module.has_bias else 2)


def _cut_experts(module: Any, ranks: Collectives) -> nn.Module:
    up, down = weight_names(module)
    outputs, inputs = (2, 1) if module.is_transposed else (1, 2)
    size = share_of(getattr(module, down).shape[inputs], ranks.size)

    def cut_up(whole: Tensor, axis: int) -> Tensor:
        if not module.has_gate:
            return Cut(axis, ranks.rank * size, size).of(whole)
        if not module.is_concatenated:  # gates and values take turns
            return Cut(axis, 2 * ranks.rank * size, 2 * size).of(whole)
        halves = whole.unflatten(axis, (2, -1))
        return Cut(axis + 1, ranks.rank * size, size).of(halves).flatten(axis, axis + 1)

    setattr(module, up, _own(cut_up(getattr(module, up), outputs)))
    setattr(module, down, _own(Cut(inputs, ranks.rank * size, size).of(getattr(module, down))))
    if module.has_bias:
        setattr(module, f"{up}_bias", _own(cut_up(getattr(module, f"{up}_bias"), 1)))
        setattr(module, f"{down}_bias", _once(getattr(module, f"{down}_bias"), ranks))
    return SummedMixture(module, ranks)


def _cut_outputs(linear: nn.Linear, cut: Cut) -> None:
    linear.weight, linear.out_features = _own(cut.of(linear.weight)), cut.size
    if linear.bias is not None:
        linear.bias = _own(cut.of(linear.bias))


def _once(bias: Tensor, ranks: Collectives) -> nn.Parameter:
    """For a bias of what the ranks add up."""
    return _own(bias if ranks.rank == 0 else torch.zeros_like(bias))


def _own(values: Tensor) -> nn.Parameter:
    """A copy, so that the whole can be freed."""
    copy = values.detach().clone(memory_format=torch.contiguous_format)
    return nn.Parameter(copy, requires_grad=False)
