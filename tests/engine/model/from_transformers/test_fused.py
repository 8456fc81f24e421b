"""Our layers take the place of a model's own where they are equal, and nowhere else."""

import collections
import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from bench.architectures.compare import ENGINE, TOLERANCE, compare
from bench.architectures.tiny import tiny_model
from pagedkv import LLM, SamplingParams
from pagedkv.engine import layers
from pagedkv.engine.experts import reference as experts_reference
from pagedkv.engine.graphs import Buckets
from pagedkv.engine.layers import Linear, Norm
from pagedkv.engine.model import load_model
from pagedkv.engine.model.check import state_tensors
from pagedkv.engine.model.from_transformers.fused import launch, ops, pending, reference
from pagedkv.errors import CheckpointError
from pagedkv.gpu import runtime
from tests import offline

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def swapped(model):
    """The kinds of our layers in the first decoder layer, by the last name of each module."""
    modules = load_model(model).model.module.model.layers[0].named_modules()
    kinds = {path: type(vars(module).get("forward")).__name__ for path, module in modules}
    return {path.rpartition(".")[2] for path, kind in kinds.items() if kind.startswith("Fused")}


def two_layers(model_type, **settings):
    return tiny_model(model_type, num_hidden_layers=2, **settings)


@pytest.mark.parametrize(
    ("model_type", "names"),
    [
        ("qwen3", "self_attn mlp q_norm k_norm input_layernorm"),
        ("gemma3_text", "self_attn mlp q_norm post_feedforward_layernorm"),
        ("olmo2", "self_attn mlp q_norm"),
        ("phi3", "self_attn mlp"),
        ("granite", "self_attn mlp"),
        ("gpt_oss", "self_attn experts"),
        ("qwen3_moe", "self_attn experts"),
        ("qwen3_5_text", "mlp norm input_layernorm"),
        ("deepseek_v3", "mlp kv_a_layernorm"),
    ],
)
def test_what_is_swapped(model_type, names):
    assert swapped(tiny_model(model_type)) >= set(names.split())


class Adapted(nn.Linear):
    """An adapter that adds nothing yet, as LoRA before training."""

    def forward(self, x):
        return super().forward(x) + self.extra * x[..., :1]


def adapt(layer):
    layer.self_attn.k_proj.__class__ = Adapted
    layer.self_attn.k_proj.extra = nn.Parameter(torch.zeros(32))


def hook(layer):
    layer.mlp.up_proj.register_forward_hook(lambda module, args, out: out.clamp(max=1e4))


def patch(layer):
    layer.mlp.act_fn.forward = lambda x: nn.functional.silu(x.clamp(max=1e4))


def override(name, change):
    def edit(layer):
        module = layer.get_submodule(name)
        module.gain = nn.Parameter(torch.ones(()))

        class Changed(type(module)):
            def forward(self, x):
                return change(self, super().forward, x)

        module.__class__ = Changed

    return edit


@pytest.mark.parametrize(
    ("edit", "left"),
    [
        (hook, {"mlp"}),
        (patch, {"mlp"}),
        (adapt, {"self_attn"}),
        (override("mlp", lambda self, run, x: run(x) * 1.001), {"mlp"}),
        (
            override("self_attn.q_norm", lambda self, run, x: run(x) * 1.001),
            {"q_norm", "self_attn"},
        ),
        (override("input_layernorm", lambda self, run, x: run(x) * self.gain), {"input_layernorm"}),
        (override("input_layernorm", lambda self, run, x: run(x * 2)), {"input_layernorm"}),
        (
            override("input_layernorm", lambda self, run, x: run(x).clamp(max=1e4)),
            {"input_layernorm"},
        ),
    ],
)
def test_a_module_that_may_differ_stays_as_it_is(edit, left):
    model = two_layers("qwen3")
    before = swapped(model)
    edit(model.model.layers[0])
    assert before - swapped(model) == left


@pytest.mark.parametrize(("dtype", "left"), [(torch.float32, set()), (torch.float16, {"mlp"})])
def test_the_branch_that_the_real_dtype_takes_is_the_one_proven(dtype, left):
    model = two_layers("qwen3").to(dtype)
    before = swapped(model)
    clip = override("mlp", lambda _, run, x: run(x.clamp(max=1e4) if x.dtype == torch.half else x))
    clip(model.model.layers[0])
    del model.model.layers[0].mlp.gain
    assert before >= {"self_attn", "mlp", "input_layernorm"}
    assert before - swapped(model) == left


class Sparse(nn.Module):
    """Its second expert gets only rare tokens, and so none at start-up."""

    def __init__(self, layer):
        super().__init__()
        self.usual, self.rare = layer.mlp, copy.deepcopy(layer.mlp)
        self.rare.act_fn, self.rare_norm = nn.GELU("tanh"), copy.deepcopy(layer.input_layernorm)

    def forward(self, x):
        is_rare = x[..., 0] > 1e4
        return self.usual(x).index_put((is_rare,), self.rare(self.rare_norm(x[is_rare])))


def test_a_module_that_got_no_token_stays_as_it_is():
    model = two_layers("qwen3")
    model.model.layers[0].mlp = Sparse(model.model.layers[0])
    assert swapped(model) & {"usual", "rare", "rare_norm"} == {"usual"}


def test_a_linear_layer_takes_its_input_by_name():
    layer = load_model(two_layers("qwen3")).model.module.model.layers[0].mlp.up_proj
    x = torch.randn(1, 2, layer.in_features)
    torch.testing.assert_close(layer(input=x), x @ layer.weight.T)


def test_experts_keep_a_gate_that_is_not_ours():
    model = two_layers("qwen3_moe")
    experts = model.model.layers[1].mlp.experts
    gate = experts._apply_gate
    experts._apply_gate = lambda x: gate(x.clamp(max=1e4))
    plain, clipped = (each.mlp.experts for each in load_model(model).model.module.model.layers)
    assert plain.forward.experts().activation is None
    assert clipped.forward.experts().activation == clipped._apply_gate


def test_gpt_oss_gets_our_gate_and_from_a_checkpoint_contiguous_rows(tmp_path):
    model = tiny_model("gpt_oss")
    model.save_pretrained(tmp_path)
    for given in model, tmp_path:
        layer = load_model(given, device="cpu").model.module.model.layers[0]
        experts = layer.mlp.experts.forward.experts()
        assert (experts.activation, experts.is_transposed) == ((1.702, 7), given is model)


def test_padding_wakes_no_expert(monkeypatch):
    def watch(x, choices, *others):
        awake.append((len(x), int((choices.experts >= 0).any(1).sum())))
        return expert_parts(x, choices, *others)

    llm = LLM(two_layers("qwen3_moe"), num_blocks=256, **ENGINE | {"max_num_batched_tokens": 32})
    awake, expert_parts, runner = [], experts_reference.expert_parts, llm.llm_engine._runner
    runner._buckets = Buckets(runner._limits)  # as on a GPU
    monkeypatch.setattr(experts_reference, "expert_parts", watch)
    llm.generate([[1, 2, 3]], SamplingParams(max_tokens=1))
    assert awake == [(32, 3)] * 2


def test_clipping_that_no_test_input_reaches_is_kept():
    assert "self_attn" in swapped(two_layers("olmo"))
    assert "self_attn" not in swapped(two_layers("olmo", clip_qkv=1e4))


def test_an_object_is_unchanged_and_its_changes_are_seen():
    model = tiny_model("gemma3_text")
    adapt(model.model.layers[1])
    places = [weight.data_ptr() for weight in model.parameters()]
    llm = LLM(model, num_blocks=256, **ENGINE)
    assert [weight.data_ptr() for weight in model.parameters()] == places
    assert not any("forward" in vars(each) or each._forward_hooks for each in model.modules())
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    assert compare(llm, model).error < TOLERANCE


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_weights_that_move_are_followed(model_type):
    model = two_layers(model_type)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())  # siblings now lie end to end
    llm = LLM(model, num_blocks=256, **ENGINE)
    nn.utils.vector_to_parameters(flat + 0.05 * torch.randn_like(flat), model.parameters())
    assert compare(llm, model).error < TOLERANCE


def test_the_start_up_check_covers_the_swapped_model(monkeypatch):
    add_rms_norm = layers.reference.add_rms_norm
    monkeypatch.setattr(
        layers.reference, "add_rms_norm", lambda update, *rest: add_rms_norm(2 * update, *rest)
    )
    with pytest.raises(CheckpointError, match="its own forward pass"):
        load_model(two_layers("qwen3"), device="cpu")


def test_a_pending_tensor_acts_as_its_value():
    x, weight, residual = torch.randn(1, 3, 8), torch.randn(8, 8), torch.randn(1, 3, 8)
    uses = [
        lambda y: residual + y * 0.5,
        lambda y: y + residual[0, 0],
        lambda y: torch.add(residual, y, alpha=2),
        lambda y: torch.cat(tensors=[y, residual + y]),
        lambda y: (y.mul_(2), y + residual)[1],
        lambda y: pending.rms_norm(total := y + residual, Norm(weight[0], 0.1)).sin() + total,
    ]
    for use in uses:
        found = pending.evaluate(use(pending.linear(x, Linear(weight), defer=True)))
        assert type(found) is torch.Tensor
        torch.testing.assert_close(found, use(x @ weight.T))


class Launches(TorchDispatchMode):
    """Counts what an H100 would launch for one decoding step. An `attend` counts as one."""

    is_decode = True

    def __init__(self, model, num_tokens):
        super().__init__()
        self.counts = collections.Counter()
        tokens, specs = torch.arange(num_tokens), model.layer_specs
        self._layout = tokens, torch.arange(num_tokens + 1, dtype=torch.int32)
        self._specs = specs
        self._states = {
            layer: state_tensors(spec, num_tokens, tokens.device)
            for layer, spec in enumerate(specs)
            if hasattr(spec, "shapes")
        }
        h100 = runtime.Hardware(*offline.TARGETS["sm_90"][1])
        with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
            patch.setattr(runtime, "launch", lambda kernel, *_, **__: self.note(kernel.__name__))
            patch.setattr(runtime, "hardware", lambda device: h100)
            use_kernels(patch)
            with self:
                model.compute_logits(model.forward(tokens, tokens, self))

    def note(self, name):
        self.counts[name] += 1

    def __call__(self, layer, q, k, v, rope=None, **options):
        self.note("attend with rope" if rope else "attend")
        return q.new_empty(*q.shape[:2], self._specs[layer].value_dim)

    def state(self, layer):
        return self._states[layer], *self._layout

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        first = out[0] if isinstance(out, list | tuple) else out
        inputs = [x.untyped_storage().data_ptr() for x in args if isinstance(x, torch.Tensor)]
        is_view = first.untyped_storage().data_ptr() in inputs and not func._schema.is_mutable
        if not is_view and "empty" not in func.__name__:
            self.note(func.__name__)
        return out


def use_kernels(patch):
    from pagedkv.engine.experts import fused as experts
    from pagedkv.engine.layers import fused
    from pagedkv.engine.recurrent import launch as recurrent

    patch.setattr("pagedkv.engine.layers.ops.implementation", lambda device: fused)
    patch.setattr("pagedkv.engine.recurrent.ops._implementation", lambda device: recurrent)
    patch.setattr("pagedkv.engine.experts.ops.implementation", lambda device: experts)
    patch.setattr(ops, "implementation", lambda device: launch)


def launches_per_layer(folder, model_type, model_impl, num_tokens):
    counts = []
    for num_layers in 1, 2:
        sizes = {"num_hidden_layers": num_layers, "intermediate_size": 128}
        if model_type == "qwen3_5_text":
            sizes["layer_types"] = ["full_attention", "linear_attention"][:num_layers]
            sizes["linear_value_head_dim"] = 16
        tiny_model(model_type, **sizes).save_pretrained(folder)
        model = load_model(folder, device="cpu", dtype="float16", model_impl=model_impl).model
        counts.append(Launches(model, num_tokens).counts)
    return counts[1] - counts[0]


@pytest.mark.parametrize("num_tokens", [1, 8])
def test_a_layer_launches_what_our_decoder_does(num_tokens, tmp_path):
    ours = launches_per_layer(tmp_path, "qwen3", "native", num_tokens)
    assert ours.total() == (5 if num_tokens == 1 else 7)
    for model_type in "qwen3", "phi3":
        assert launches_per_layer(tmp_path, model_type, "transformers", num_tokens) == ours


def test_a_delta_net_adds_three_kernels_to_its_products(tmp_path):
    counts = launches_per_layer(tmp_path, "qwen3_5_text", "transformers", 1)
    assert counts == {
        "matvec_kernel": 4,
        "conv_state_kernel": 1,
        "delta_rule_kernel": 1,
        "rows_kernel": 1,
    }


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the test in graphs below")
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "deepseek_v2"])
def test_the_kernels_together_pass_the_start_up_check(model_type, tmp_path, monkeypatch):
    kinds = {"layer_types": ["linear_attention", "full_attention"]} if "qwen" in model_type else {}
    two_layers(model_type, intermediate_size=128, **kinds).save_pretrained(tmp_path)
    use_kernels(monkeypatch)
    monkeypatch.setattr(
        "pagedkv.engine.layers.fused._is_skinny", lambda x, projection: x.shape[1] % 64 == 0
    )
    model = load_model(tmp_path, dtype="float16").model
    assert type(model.module.model.norm.forward).__name__ == "FusedNorm"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("shape", [(5, 3, 24), (1, 2, 1100)])
def test_the_kernel(shape, dtype, device):
    torch.manual_seed(0)
    x, gate = torch.randn(shape[1], shape[0], 2, shape[2]).to(device, dtype).unbind(2)
    x, gate = x.transpose(0, 1), gate.transpose(0, 1)
    norm = Norm(torch.randn(shape[2], device=device), 0.1)
    cos, sin = torch.randn(2, shape[0], 5, device=device)
    calls = [
        ("rms_norm", x, norm, None),
        ("rms_norm", x[0], norm, gate[0]),
        ("rms_norm", x[None], norm, gate[None]),
        ("rotate", x, norm, cos, sin),
        ("rotate", x, None, cos, sin),
        *(("apply_gate", gate, x, name) for name in ops.ACTIVATIONS),
    ]
    for name, *args in calls:
        torch.testing.assert_close(getattr(launch, name)(*args), getattr(reference, name)(*args))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model_type", ["qwen3", "gemma3_text", "qwen3_5_text", "deepseek_v2", "gpt_oss"]
)
def test_16_bit_kernels_in_graphs(model_type, tmp_path, device):
    """Only 16-bit weights reach the skinny products."""
    # With all experts chosen, rounding cannot change the choice.
    settings = {"num_experts_per_tok": 4} if model_type in ("deepseek_v2", "gpt_oss") else {}
    model = tiny_model(model_type, intermediate_size=128, **settings).to(device)
    model.save_pretrained(tmp_path)
    options = ENGINE | {"dtype": "float16", "model_impl": "transformers"}
    assert compare(LLM(tmp_path, device=device, num_blocks=256, **options), model).error < 0.2


@pytest.mark.parametrize("target", [offline.SM_90])
def test_kernels_compile(target):
    function = "tests.engine.model.from_transformers.launches:everything"
    assert offline.compiled_kernels(target, function) == {"rows_kernel"}
