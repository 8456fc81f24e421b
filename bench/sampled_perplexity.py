"""SmolLM2's perplexity with sampled attention, on Python's own reference manual. Runs on a CPU.

python -m bench.sampled_perplexity

The text is one sequence. Its beginning is attended to exactly, as a prompt is, and each later
token draws as it would when decoding. To take minutes and not hours, those tokens go through the
torch back end's `sampled_softmax` together, over one dense copy of the keys.
"""

import json
import math
import platform
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench.manual import LENGTH, MODEL, TOPICS
from pagedkv.attention.backends.torch_sampled import sampled_softmax
from pagedkv.attention.call import Sampling
from pagedkv.engine.layers import Rope, rope_and_write_kv
from pagedkv.engine.model import load_model

FORMAT = 1
NUM_SCORED = 1024
BUDGETS = [("prop", 32), ("prop", 128), ("prop", 512), ("flash", 256), ("flash", 2048)]
FLASH_TILE = 128  # for SmolLM2's heads
CHUNK = 32  # queries, whose scores then stay in the CPU's cache
OUTPUT = Path(__file__).parent / "results" / "sampled-perplexity.json"


class DenseAttend:
    """The `Attend` for consecutive `positions` of one sequence; exact without a `budget`."""

    def __init__(self, cache: Tensor, positions: Tensor, budget: tuple[str, int] | None) -> None:
        self._cache, self._positions, self._budget = cache, positions, budget
        self.errors: list[float] = []  # of the last chunk of queries, in each layer

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        rope: Rope = options["rope"]
        q = rope_and_write_kv(q, k, v, *self._cache[layer], self._positions, rope)
        keys, values = self._cache[layer, :, 0].transpose(1, 2).contiguous()
        outs = []
        for queries, positions in zip(q.split(CHUNK), self._positions.split(CHUNK), strict=True):
            end = int(positions[-1]) + 1
            grouped = queries.unflatten(1, (len(keys), -1)) / math.sqrt(q.shape[-1])
            scores = torch.einsum("qhgd,hkd->qhgk", grouped, keys[:, :end]).flatten(1, 2)
            scores.masked_fill_(torch.arange(end) > positions[:, None, None], -math.inf)
            outs.append(_apply(self._weights(scores, positions, layer), values))
        exact = _apply(scores.softmax(-1), values)
        self.errors.append(float(((outs[-1] - exact).norm(dim=-1) / exact.norm(dim=-1)).mean()))
        return torch.cat(outs)

    def _weights(self, scores: Tensor, positions: Tensor, layer: int) -> Tensor:
        if self._budget is None:
            return scores.softmax(-1)
        sampling = Sampling(*self._budget, torch.zeros_like(positions), layer, min_length=0)
        return sampled_softmax(scores, positions + 1, positions, sampling, FLASH_TILE)


def _apply(weights: Tensor, values: Tensor) -> Tensor:
    grouped = weights.unflatten(1, (len(values), -1))
    return torch.einsum("qhgk,hkd->qhgd", grouped, values[:, : weights.shape[-1]]).flatten(1, 2)


@torch.inference_mode()
def main() -> None:
    model, tokenizer, *_ = load_model(MODEL, device="cpu")
    ids = torch.tensor([n for name in TOPICS for n in tokenizer.encode(topics[name])[:LENGTH]])
    prompt, scored = torch.arange(len(ids) - 1).tensor_split([-NUM_SCORED])
    cache = torch.zeros(model.num_layers, 2, 1, len(ids), model.num_kv_heads, model.head_dim)
    model.forward(ids[prompt], prompt, DenseAttend(cache, prompt, None))

    results, exact = [], None
    for budget in [None, *BUDGETS]:
        attend = DenseAttend(cache, scored, budget)
        logprobs = model.compute_logits(model.forward(ids[scored], scored, attend)).log_softmax(-1)
        exact = logprobs if exact is None else exact
        method, num_samples = budget or ("exact", None)
        results.append(
            {
                "method": method,
                "samples": num_samples,
                "perplexity": round(math.exp(functional.nll_loss(logprobs, ids[scored + 1])), 3),
                "divergence": round(float((exact.exp() * (exact - logprobs)).sum(-1).mean()), 4),
                "error": round(statistics.fmean(attend.errors), 4),
            }
        )
        print(results[-1], flush=True)
    text = (
        f"the last {NUM_SCORED} of {len(ids)} tokens of Python {platform.python_version()}'s manual"
    )
    record = {"format": FORMAT, "model": MODEL, "text": text, "results": results}
    OUTPUT.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
