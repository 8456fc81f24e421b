"""The start-up check refuses a user's model that would give wrong tokens, and no other."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from pagedkv.engine.model import KVSpec, StateSpec, load_model
from pagedkv.engine.recurrent import causal_conv
from pagedkv.errors import InvalidArgumentError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


class Own(nn.Module):
    """Two attention layers. `between(x, positions, attend)` is added after the first."""

    num_layers, num_heads, num_kv_heads, head_dim, vocab_size, max_model_len = 2, 2, 2, 8, 50, 64

    def __init__(self, between=None, layers=(0, 1), **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.places = nn.Embedding(50, 16), nn.Embedding(64, 16)
        self.qkv, self.head = nn.Linear(16, 48), nn.Linear(16, 50)
        self.between, self.layers, self.options = between, layers, {}
        vars(self).update(attributes)

    def forward(self, token_ids, positions, attend):
        x = self.tokens(token_ids) + self.places(positions)
        for layer in self.layers:
            q, k, v = self.qkv(x).view(-1, 3, 2, 8).unbind(1)
            x = x + attend(layer, q, k, v, **self.options).flatten(1)
            if self.between is not None and layer == 0:
                x = x + self.between(x, positions, attend)
        return x

    def compute_logits(self, hidden):
        return self.head(hidden)


class FaintConv(nn.Conv1d):
    def __init__(self):
        super().__init__(16, 16, 3, padding=2)

    def forward(self, x, positions, attend):
        return 0.03 * super().forward(x.T).T[: len(x)]


def sum_within_a_piece(x, positions, attend):
    """Keeps sequences apart, but forgets the earlier steps of its own."""
    runs = (positions.diff(prepend=positions[:1]) != 1).cumsum(0)
    return (runs[:, None] == runs).tril().to(x.dtype) @ x


def place_in_batch(x, positions, attend):
    return (torch.arange(len(x))[:, None] * torch.arange(16)).sin().to(x.dtype)


@each_dtype
@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Own(FaintConv()), r"between \(FaintConv\) mixes tokens"),
        (lambda: Own(lambda x, *_: x.roll(1, 0)), "Own.forward mixes tokens"),
        (lambda: Own(lambda x, *_: x.mean(0)), "in pieces"),
        (lambda: Own(sum_within_a_piece), "in pieces"),
        (lambda: Own(place_in_batch), "place in the batch"),
        (lambda: Own(layers=(0, 0), num_layers=1), "in pieces"),
        (lambda: Own(layers=(0,)), "layer 1 never calls attend"),
        (lambda: Own(layers=(0, 1, 2)), "layer 2 is not one of"),
        (lambda: Own(options={"bias": 1}), "'bias' is not supported"),
        (lambda: Own(num_kv_heads=1), "k of layer 0 must have shape"),
        (lambda: Own(compute_logits=lambda hidden: hidden[None]), "compute_logits must return"),
    ],
)
def test_a_wrong_model_is_refused_by_name(make, named, dtype):
    with pytest.raises(InvalidArgumentError, match=named):
        load_model(make().to(dtype))


def test_a_state_must_be_asked_for_and_carried():
    def convolve(x, positions, attend, keep=True):
        [state], *layout = attend.state(2)
        return causal_conv(x, torch.ones(16, 3), None, state if keep else state.clone(), *layout)

    specs = [KVSpec(2, 2, 8), KVSpec(2, 2, 8), StateSpec(((2, 16),), torch.float32)]
    assert load_model(Own(convolve, layer_specs=specs)).model.layer_specs == specs
    with pytest.raises(InvalidArgumentError, match="in pieces"):
        load_model(Own(lambda *given: convolve(*given, keep=False), layer_specs=specs))
    with pytest.raises(InvalidArgumentError, match=r"layer 2 never calls attend\.state"):
        load_model(Own(layer_specs=specs))


@each_dtype
@pytest.mark.parametrize(
    "make",
    [
        Own,
        lambda: Own(max_model_len=2),
        lambda: Own(options={"scale": 30.0, "window": 3, "soft_cap": None}),
        lambda: Own(compute_logits=lambda hidden: torch.zeros(len(hidden), 50).log()),
        lambda: Own(lambda x, *_: x[(order := x[:, 0].argsort())].tanh()[order.argsort()]),
    ],
    ids=["plain", "short", "sharp", "masked logits", "sorts its tokens"],
)
def test_a_right_model_passes_and_is_left_as_it_was(make, dtype):
    model = make().to(dtype)
    assert load_model(model).model is model
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


class TensorCores(TorchFunctionMode):
    """As with TF32: all but the smallest float32 products keep 10 bits of their inputs."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is nn.functional.linear and len(args[0]) >= 8:
            args = (*(x.half().float() for x in args[:2]), *args[2:])
        return func(*args, **kwargs or {})


def test_float32_products_of_less_precision_get_no_right_model_refused():
    with TensorCores():
        load_model(Own())
        with pytest.raises(InvalidArgumentError, match="place in the batch"):
            load_model(Own(place_in_batch))


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda x, *_: torch.dropout(x, 0.5, True), "unstable"),
        (lambda x, *_: x * torch.nan, "NaN"),
        (lambda x, *_: {}["weights"], "KeyError"),
    ],
)
def test_a_model_that_cannot_be_checked_runs_with_a_warning(between, reason):
    model = Own(between)
    random_state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match=f"Own could not be checked.*{reason}"):
        load_model(model)
    assert torch.equal(torch.get_rng_state(), random_state)
