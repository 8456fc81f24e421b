"""A model of any `layer_specs`, and its logprobs with no cache at all."""

import itertools
import random

import pytest
import torch

from pagedkv import SamplingParams
from pagedkv.engine.model import KVSpec, StateSpec

HIDDEN, VOCAB = 16, 31
STATE = StateSpec(((HIDDEN,), (2, HIDDEN)), (torch.float32, torch.float64))


class Layered:
    """`per_head` names the options, such as "sinks", that its attention layers pass."""

    num_heads = num_kv_heads = head_dim = 1
    vocab_size, max_model_len = VOCAB, 256

    def __init__(self, *specs, per_head=(), device="cpu"):
        self.layer_specs, self.num_layers, self.device = specs, len(specs), torch.device(device)
        generator = torch.Generator().manual_seed(0)

        def draw(*shape):
            return (torch.randn(shape, generator=generator) * shape[0] ** -0.5).to(device)

        self.embedding, self.head = draw(VOCAB, HIDDEN) * 5, draw(HIDDEN, VOCAB)
        self.weights = {
            layer: (
                draw(HIDDEN, spec.num_heads, spec.head_dim),
                draw(HIDDEN, spec.num_kv_heads, spec.head_dim),
                draw(HIDDEN, spec.num_kv_heads, spec.value_dim),
                draw(spec.num_heads * spec.value_dim, HIDDEN),
                {name: draw(spec.num_heads).abs() for name in per_head},
            )
            for layer, spec in enumerate(specs)
            if isinstance(spec, KVSpec)
        }

    def forward(self, token_ids, positions, attend):
        x = self.embedding[token_ids] + (positions[:, None] * 0.7).sin() * 0.3
        for layer, spec in enumerate(self.layer_specs):
            if isinstance(spec, StateSpec):
                x = x + recur(x.tanh(), *attend.state(layer))
                continue
            *projections, output, options = self.weights[layer]
            q, k, v = (
                torch.einsum("ti,ihd->thd", x, weight).contiguous() for weight in projections
            )
            k = k if spec.shares is None else None
            v = v if spec.shares is None and not spec.latent else None
            x = x + attend(layer, q, k, v, window=spec.window, **options).flatten(1) @ output
        return x

    def compute_logits(self, hidden):
        return hidden @ self.head

    def logprobs(self, tokens):
        token_ids = torch.tensor(tokens, device=self.device)
        positions = torch.arange(len(tokens), device=self.device)
        hidden = self.forward(token_ids, positions, Textbook(self.layer_specs, positions))
        return self.compute_logits(hidden).log_softmax(-1)


def recur(x, states, indices, query_starts):
    """Two sums that decay slowly, so that a wrong state shows long after. It never syncs."""
    token = torch.arange(len(x), device=x.device)
    starts, ends = query_starts[:-1, None], query_starts[1:, None]
    owns = ((token >= starts) & (token < ends)).float()  # [entries, tokens]
    earlier = (owns.T @ owns).tril()
    out = torch.zeros_like(x)
    for state, decay in zip((states[0], states[1][:, 1]), (0.99, -0.9), strict=True):
        before, base = state[indices].float(), x.new_full((), decay)
        carried = (owns * base ** (token + 1 - starts).clamp(min=0)).T @ before
        sums = carried + (earlier * base ** (token[:, None] - token).clamp(min=0)) @ x
        state[indices] = ((owns * (token == ends - 1)) @ sums).to(state.dtype)
        out += sums
    return out * 0.2


class Textbook:
    """The `attend` of one whole sequence."""

    def __init__(self, specs, positions):
        self.specs, self.positions, self.written = specs, positions, {}

    def __call__(self, layer, q, k, v, *, window, sinks=None, alibi_slopes=None):
        spec, at = self.specs[layer], self.positions
        if spec.shares is None:
            self.written[layer] = k, k[..., : spec.v_head_dim] if spec.latent else v
        k, v = self.written[layer if spec.shares is None else spec.shares]
        k, v = (each.repeat_interleave(spec.num_heads // spec.num_kv_heads, 1) for each in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * spec.head_dim**-0.5
        distance, chunk = at[:, None] - at, at // (spec.chunk or len(at))
        if alibi_slopes is not None:
            scores -= alibi_slopes[:, None, None] * distance
        hidden = (distance < 0) | (distance >= (window or len(at))) | (chunk[:, None] != chunk)
        scores = scores.masked_fill(hidden, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks[:, None, None])
        return torch.einsum("hqk,khd->qhd", (scores - total).exp(), v)

    def state(self, layer):
        spec, at = self.specs[layer], self.positions
        pairs = zip(spec.shapes, spec.dtypes, strict=True)
        states = [at.new_zeros(1, *shape, dtype=dtype) for shape, dtype in pairs]
        return states, at[:1], at.new_tensor([0, len(at)])


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


def generate_and_check(llm, model, prompts, max_tokens=6, **options):
    """Hold the logprob of every sampled token to the model's own, and return the outputs."""
    params = SamplingParams(max_tokens=max_tokens, logprobs=0, seed=0, **options)
    outputs = llm.generate(prompts, params, use_tqdm=False)
    for prompt, output in zip(prompts, outputs, strict=True):
        for completion in output.outputs:
            tokens = list(completion.token_ids)
            assert len(tokens) == max_tokens
            expected = model.logprobs(prompt + tokens)
            right = [
                expected[i, t].item() for i, t in zip(itertools.count(len(prompt) - 1), tokens)
            ]
            ours = [found[t].logprob for found, t in zip(completion.logprobs, tokens, strict=True)]
            assert ours == pytest.approx(right, abs=1e-3)
    tables = llm.llm_engine._tables
    assert tables.num_free_blocks == tables.num_blocks
    return outputs
