"""Learn a model's layers by watching one forward pass, since configs name them in many ways."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.masking_utils import eager_mask

from pagedkv.engine.model.check import state_tensors
from pagedkv.engine.model.from_transformers import passes
from pagedkv.engine.model.specs import KVSpec, StateSpec
from pagedkv.errors import CheckpointError

NUM_TOKENS = 3
KV_SCALES = "pagedkv_kv_scales"  # the attribute of an attention module that has its checkpoint's


class Trace(NamedTuple):
    specs: list[KVSpec | StateSpec]
    body: str  # the path of the submodule that turns tokens into hidden states
    body_output: type
    vocab_size: int


class _Mask(NamedTuple):
    tensor: Tensor
    as_made: Tensor
    reach: dict[str, int]

    def is_still(self, given: Any) -> bool:
        """Whether `given` is this mask or a whole view of it, unchanged."""
        is_view = isinstance(given, Tensor) and given.data_ptr() == self.tensor.data_ptr()
        return is_view and torch.equal(given, self.as_made)


def trace(model: nn.Module, device: torch.device) -> Trace:
    """`model` must have `traced_mask` as its mask function."""
    tracer = _Tracer(device)
    paths = {module: path for path, module in model.named_modules() if path}
    entered: list[int] = []  # for each module that is running, the layers before it
    bodies: dict[int, tuple[str, type]] = {}  # by the layers they hold; the outermost is last

    def enter(module: nn.Module, args: Any) -> None:
        entered.append(len(tracer.specs))

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        if entered.pop() == 0 and getattr(output, "last_hidden_state", None) is not None:
            bodies[len(tracer.specs)] = paths[module], type(output)

    hooks = [module.register_forward_pre_hook(enter) for module in paths]
    hooks += [module.register_forward_hook(leave) for module in paths]
    with passes.running(tracer):
        logits = model(input_ids=tracer.positions[None], use_cache=False).logits
    for hook in hooks:
        hook.remove()

    if not any(isinstance(spec, KVSpec) for spec in tracer.specs):
        raise CheckpointError("none of its layers calls transformers' attention interface")
    if len(tracer.specs) not in bodies:
        raise CheckpointError("it has no one module that turns tokens into a last_hidden_state")
    if logits.shape[:-1] != (1, NUM_TOKENS):
        raise CheckpointError("it does not give one row of logits for each token")
    return Trace(tracer.specs, *bodies[len(tracer.specs)], logits.shape[-1])


def traced_mask(**arguments: Any) -> Tensor | None:
    """The eager mask, with a note of what it was made for."""
    tracer = passes.current.get()
    assert isinstance(tracer, _Tracer)
    mask = eager_mask(**arguments)
    has_own_rule = arguments.get("use_vmap")  # transformers needs vmap only for those
    if mask is not None and not has_own_rule:
        reach = _reach(arguments.get("local_size"), arguments["config"])
        tracer.masks.append(_Mask(mask, mask.clone(), reach))
    return mask


def _reach(size: int | None, config: Any) -> dict[str, int]:
    if size is None:
        return {}
    keys = {"window": "sliding_window", "chunk": "attention_chunk_size"}
    reach = {kind: size for kind, key in keys.items() if getattr(config, key, None) == size}
    if len(reach) != 1:
        raise CheckpointError(f"its mask of {size} tokens may be a sliding window or a chunk")
    return reach


class _Tracer:
    """A pass that computes nothing, and notes what each layer would keep."""

    is_decode = False

    def __init__(self, device: torch.device) -> None:
        self.positions = torch.arange(NUM_TOKENS, device=device)
        self.specs: list[KVSpec | StateSpec] = []
        self.masks: list[_Mask] = []
        self._writers: dict[int, passes.AttentionCall] = {}

    def attention(self, call: passes.AttentionCall) -> Tensor:
        name = type(call.module).__name__
        if any(x.shape[::2] != (1, NUM_TOKENS) for x in (call.q, call.k, call.v)):
            raise CheckpointError(f"{name} does not have one query and one key for each token")
        (_, num_heads, _, head_dim), (_, num_kv_heads, _, v_head_dim) = call.q.shape, call.v.shape
        if call.k.shape[1] != num_kv_heads:
            raise CheckpointError(f"{name} does not have as many key heads as value heads")
        reach = self._reach_of(call)
        writers = self._writers.items()
        shares = next((j for j, old in writers if old.k is call.k and old.v is call.v), None)
        if shares is None:
            self._writers[len(self.specs)] = call
        sizes = num_heads, num_kv_heads, head_dim, v_head_dim
        k_scale, v_scale = getattr(call.module, KV_SCALES, None) or (None, None)
        options: dict[str, Any] = reach | {"k_scale": k_scale, "v_scale": v_scale}
        self.specs.append(KVSpec(*sizes, latent=call.is_latent, shares=shares, **options))
        return call.v.new_zeros(NUM_TOKENS, num_heads, v_head_dim)

    def state(self, spec: StateSpec) -> passes.States:
        self.specs.append(spec)
        layout = torch.tensor([0, NUM_TOKENS], dtype=torch.int32, device=self.positions.device)
        return state_tensors(spec, 1, layout.device), layout[:1], layout

    def _reach_of(self, call: passes.AttentionCall) -> dict[str, Any]:
        """The mask decides, as it does in transformers' eager attention."""
        name = type(call.module).__name__
        reach = next((mask.reach for mask in self.masks if mask.is_still(call.mask)), None)
        if reach is None and call.mask is not None:
            raise CheckpointError(f"{name} passes an attention_mask of its own making")
        reach = reach or {}
        if call.sliding_window not in (None, reach.get("window")):
            raise CheckpointError(
                f"{name} passes sliding_window={call.sliding_window}, which its mask does not have"
            )
        return reach
