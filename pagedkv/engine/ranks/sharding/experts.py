"""The experts of a transformers model. Every rank has each of them, with a share of its width."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from pagedkv.engine.model.from_transformers.checkpoint_names import checkpoint_views, on_meta
from pagedkv.engine.model.from_transformers.fused.experts import are_experts, weight_names
from pagedkv.engine.ranks.collectives import Collectives
from pagedkv.engine.ranks.sharding.cuts import Cut, share_of
from pagedkv.engine.ranks.sharding.wrappers import added_once, own_copy

_IS_NARROW = "pagedkv_is_narrow"


def can_cut(module: Any) -> bool:
    """They must have nothing but their two products, and no norm after them."""
    if not are_experts(module) or getattr(module, "has_post_expert_norm", False):
        return False
    return len(list(module.parameters())) == (4 if module.has_bias else 2)


def narrow(module: Any, ranks: Collectives) -> None:
    """A second call does nothing."""
    if hasattr(module, _IS_NARROW):
        return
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

    setattr(module, up, own_copy(cut_up(getattr(module, up), outputs)))
    setattr(module, down, own_copy(Cut(inputs, ranks.rank * size, size).of(getattr(module, down))))
    if module.has_bias:
        setattr(module, f"{up}_bias", own_copy(cut_up(getattr(module, f"{up}_bias"), 1)))
        setattr(module, f"{down}_bias", added_once(getattr(module, f"{down}_bias"), ranks))
    setattr(module, _IS_NARROW, True)


@contextlib.contextmanager
def reading_narrow(
    empty: nn.Module, tensors: dict[str, Tensor], ranks: Collectives
) -> Iterator[dict[str, Tensor]]:
    """Around `from_pretrained`, which is to be given the result in place of `tensors`.

    It leaves other weights mapped, but copies experts that are stored one by one, to stack them.
    So those are cut first, and the modules are made narrow as it builds them.
    """
    cuts = _stored_cuts(empty, tensors, ranks)
    thread = threading.current_thread()

    def on_built(_parent: nn.Module, _name: str, module: nn.Module) -> None:
        if cuts and threading.current_thread() is thread and can_cut(module):
            narrow(module, ranks)

    with register_module_module_registration_hook(on_built):
        yield tensors | {name: cut.of(tensors[name]) for name, cut in cuts.items()}


def _stored_cuts(empty: Any, tensors: dict[str, Tensor], ranks: Collectives) -> dict[str, Cut]:
    """None at all, unless every expert is stored as plain matrices of the right shapes."""
    wanted: dict[str, tuple[Cut, int]] = {}  # of each stacked weight, with the width that is cut
    for path, module in empty.named_modules():
        if can_cut(module):
            if module.has_bias or module.is_transposed or not module.is_concatenated:
                return {}
            size = share_of(width := module.down_proj.shape[2], ranks.size)
            for axis, name in enumerate(weight_names(module)):
                wanted[f"{path}.{name}"] = Cut(axis, ranks.rank * size, size), width
    cuts, weights = {}, on_meta(empty)
    for name, (owner, view) in checkpoint_views(empty, weights).items() if wanted else ():
        if owner in wanted:
            cuts[name], width = wanted[owner]
            is_matrix = view.ndim == 2 and view.is_contiguous()
            is_stored = name in tensors and tensors[name].shape == view.shape
            if not (is_matrix and is_stored and view.shape[cuts[name].axis] == width):
                return {}
    num_values = sum(tensors[name].numel() for name in cuts)
    return cuts if num_values == sum(weights[name].numel() for name in wanted) else {}
