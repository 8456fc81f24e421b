"""What a GPU runs: there, or else in the interpreter with a model of the tensor cores."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional

from pagedkv import attention
from pagedkv.engine import runner
from pagedkv.engine.deterministic import check, cublas
from pagedkv.engine.deterministic.check import check_attention, check_sizes
from pagedkv.engine.experts import ops as expert_ops
from pagedkv.engine.graphs import Buckets
from pagedkv.engine.layers import ops
from pagedkv.engine.limits import Limits
from pagedkv.engine.model import KVSpec, load_model, toy
from pagedkv.engine.options import EngineOptions
from pagedkv.errors import InvalidArgumentError
from pagedkv.gpu import runtime
from tests.engine.deterministic.test_equal_bits import EXPERTS
from tests.engine.layers.fp8 import error
from tests.engine.model.dense import dense_logits
from tests.engine.model.quantised import compressed, keep_fp8
from tests.offline import TARGETS, compiled_kernels

pytest.importorskip("triton")

from pagedkv.engine.deterministic import products
from pagedkv.engine.deterministic.decoder import with_ordered_products
from pagedkv.engine.deterministic.row_sums import row_sums
from pagedkv.engine.experts import fused as fused_experts
from pagedkv.engine.layers import fused

SMALL = toy.CONFIG.values | {"num_hidden_layers": 1, "vocab_size": 128, "hidden_size": 128}
MODELS = {
    "fp16": ({}, {}),
    "float32": ({"attention_bias": True}, {"dtype": "float32"}),
    "fp8": ({}, {"quantization": "fp8"}),
    "fp8 weights alone": ({"quantization_config": compressed(inputs=False)}, {}),
    "experts": (EXPERTS, {}),
    "fp8 experts": (EXPERTS, {"quantization": "fp8"}),
}


class InterpretedH100(runtime.Hardware):
    has_pdl = False


@pytest.fixture
def kernels(device, monkeypatch):
    """NumPy sums by where a row lies in a tile. Tensor cores add 16 columns after another."""
    if device.type == "cuda":
        return
    from triton.runtime import interpreter

    def dot(self, a, b, total, *_settings):
        left, right = (
            self.create_fp_to_fp(x, total.dtype, None) if x.data.itemsize == 1 else x
            for x in (a, b)
        )
        left, right, out = left.data.astype(np.float64), right.data.astype(np.float64), total.data
        for k in range(0, len(right), 16):
            out = (out + left[:, k : k + 16] @ right[k : k + 16]).astype(np.float32)
        return interpreter.TensorHandle(out, total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
    monkeypatch.setattr(runtime, "hardware", lambda device: InterpretedH100(*TARGETS["sm_90"][1]))
    monkeypatch.setattr(ops, "implementation", lambda device: fused)
    monkeypatch.setattr(expert_ops, "implementation", lambda device: fused_experts)
    keep_fp8(monkeypatch)


def load(folder, device, config, options):
    (folder / "config.json").write_text(json.dumps(SMALL | config))
    settings = {"dtype": "float16", "load_format": "dummy", "model_impl": "native"} | options
    return load_model(folder, device=device, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_decoder_is_right_and_alike_at_every_size(name, kernels, device, tmp_path):
    loaded, sizes = load(tmp_path, device, *MODELS[name]), [1, 17]
    ordered = with_ordered_products(loaded.model, sizes)
    check_sizes(ordered, device, sizes)
    tokens = torch.arange(3, device=device)
    found, usual = (dense_logits(x, tokens) for x in (loaded._replace(model=ordered), loaded))
    assert error(found, usual) < (0.15 if "quantization" in MODELS[name][1] else 0.01)


@pytest.mark.slow
def test_the_check_refuses_the_usual_products(kernels, device, tmp_path):
    with pytest.raises(InvalidArgumentError, match="other states in a step of 1 tokens"):
        check_sizes(load(tmp_path, device, {}, {}).model, device, [1])


@pytest.mark.slow
@pytest.mark.parametrize("operator", [None, "paged_decode", "paged_prefill"])
def test_the_check_of_attention(operator, device, monkeypatch):
    def faulty(*inputs, **options):
        return getattr(attention, operator)(*inputs, **options) * (
            1 + ("batch_invariant" in options)
        )

    monkeypatch.setattr(check, "NUM_QUERIES", 3)
    inputs = KVSpec(2, 1, 32, window=40), torch.empty(0, device=device).half(), torch.float16, 16
    if operator is None:
        check_attention(*inputs)
        return
    monkeypatch.setattr(check, operator, faulty)
    with pytest.raises(InvalidArgumentError, match="other bits" if "decode" in operator else "off"):
        check_attention(*inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_at_the_shapes_of_qwen3_8b(name, device, tmp_path):
    config, options = MODELS[name]
    sizes = {"hidden_size": 4096, "intermediate_size": 12_288, "head_dim": 128}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "moe_intermediate_size": 768}
    model = load(tmp_path, device, config | sizes, {"dtype": "bfloat16"} | options).model
    steps = [1, 16, 32, 64, 128, 192, 256, 1024]
    check_sizes(with_ordered_products(model, steps), device, steps)


def test_gating_rounds_as_it_does_after_cublas(kernels, device):
    torch.manual_seed(0)
    x, weight = (torch.randn(rows, 64, device=device).half() / 2 for rows in (3, 128))
    projection = products.OrderedLinear(products.Matrix(weight), None, {})
    assert torch.equal(projection(x, gated=True), fused.silu_multiply(projection(x)))


@pytest.mark.skipif(not torch.version.cuda, reason="torch has no settings for cuBLAS")
def test_cublas_is_approved_only_where_it_sums_alike(device):
    def in_halves(x, weight):
        pairs = zip(x.float().chunk(2, 1), weight.float().chunk(2, 1), strict=True)
        return sum(functional.linear(*pair) for pair in pairs).to(x.dtype)

    def settings():
        matmul = torch.backends.cuda.matmul
        return (
            torch.backends.cuda.preferred_blas_library(),
            matmul.allow_bf16_reduced_precision_reduction_split_k,
        )

    weight, before = torch.empty(96, 2050, dtype=torch.bfloat16, device=device), settings()
    assert cublas.approve(weight, [40], functional.linear) == {40: cublas.CANDIDATES[0]}
    assert cublas.approve(weight, [40], in_halves) == {}
    assert settings() == before


@pytest.mark.parametrize("deterministic", [False, True])
def test_no_graph_is_the_first_to_call_cublas(deterministic, monkeypatch):
    """torch would take its workspace from the graphs' pool, where other graphs keep results."""
    asked = []
    monkeypatch.setattr(runner, "Graphs", lambda *_, warm_each: asked.append(warm_each))
    loaded, limits = load_model("toy", device="cpu"), Limits(16, 64, 2, 64)
    ours = runner.new_runner(loaded, limits, EngineOptions(deterministic=deterministic), None)
    ours._buckets = Buckets(limits)
    ours.start(4, use_graphs=True)
    assert asked == [deterministic]  # otherwise the largest shape calls it if any does


def test_row_sums(device):
    x = torch.arange(2 * 2100, dtype=torch.float32, device=device).view(2, 1, -1) % 97
    assert torch.equal(row_sums(x), x.sum(-1))


@pytest.mark.sm_90
def test_the_kernels_compile():
    names = compiled_kernels("sm_90", "tests.engine.deterministic.launches:everything")
    assert names >= {"fp8_matmul_kernel", "grouped_matmul_kernel", "row_sums_kernel"}
    assert not any("matvec" in name or "expert_" in name for name in names)
