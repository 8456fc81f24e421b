"""How far the engine's logprobs are from a transformers model's own, on a crowded pool."""

import random
import tempfile
from typing import Any, NamedTuple

import torch

from pagedkv import LLM, SamplingParams

TOLERANCE = 1e-3
BLOCK_SIZE = 4
NUM_TOP = 5
NEW_TOKENS = 14
ROOMY_BLOCKS = 512
CROWDED_SHARES = (0.7, 0.6, 0.5, 0.4)  # of the blocks that the requests would like
ENGINE = {
    "block_size": BLOCK_SIZE,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 11,  # so that prompts come in chunks, beside decodes
    "max_model_len": 48,
    "dtype": "float32",
}


class Comparison(NamedTuple):
    error: float  # the largest, over every step's likeliest tokens
    num_preemptions: int
    num_cached_tokens: int


def compare_crowded(model: Any, **options: Any) -> Comparison:
    """The object with room to spare, and then its checkpoint on a pool that is too small."""
    options = ENGINE | options
    roomy = LLM(model, num_blocks=ROOMY_BLOCKS, **options)
    first = compare(roomy, model)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        for share in CROWDED_SHARES:
            num_blocks = int(share * roomy.stats().num_blocks_at_peak)
            crowded = LLM(folder, model_impl="transformers", num_blocks=num_blocks, **options)
            second = compare(crowded, model)
            if second.num_preemptions or second.error > TOLERANCE:
                break
    cached = first.num_cached_tokens + second.num_cached_tokens
    return Comparison(max(first.error, second.error), second.num_preemptions, cached)


def compare(llm: LLM, reference: Any) -> Comparison:
    """Four prompts at once, one alone, and then two that begin as that one did."""
    draw, vocab_size = random.Random(0), reference.config.get_text_config().vocab_size
    prompts = [draw.choices(range(3, vocab_size), k=length) for length in (3, 9, 12, 19)]
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=NUM_TOP, ignore_eos=True)
    outputs = llm.generate(prompts, params, use_tqdm=False)
    last = draw.choices(range(3, vocab_size), k=4 * BLOCK_SIZE + 1)
    outputs += llm.generate([last], params, use_tqdm=False)
    outputs += llm.generate([last, [*last, 5, 6, 7]], params, use_tqdm=False)
    error = torch.stack([_error(output, reference) for output in outputs]).max().item()
    stats = llm.stats()
    return Comparison(error, stats.num_preemptions, stats.num_cached_tokens)


@torch.no_grad()
def _error(output: Any, reference: Any) -> torch.Tensor:
    prompt, [completion] = list(output.prompt_token_ids), output.outputs
    assert len(completion.token_ids) == NEW_TOKENS, completion
    tokens = torch.tensor([prompt + list(completion.token_ids[:-1])], device=reference.device)
    logits = reference(input_ids=tokens, use_cache=False).logits[0, len(prompt) - 1 :]
    errors = [
        abs(entry.logprob - expected[token])
        for expected, entries in zip(logits.log_softmax(1).cpu(), completion.logprobs, strict=True)
        for token, entry in entries.items()
    ]
    return torch.stack(errors).nan_to_num(torch.inf).max()
