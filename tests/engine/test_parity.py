"""The whole engine beside transformers."""

import collections
import os
import random
from pathlib import Path

import pytest
import torch
import transformers

from bench.engine.models import CONFIGS
from pagedkv import LLM, SamplingParams
from pagedkv.engine.runner import Runner
from tests.engine.real_slice import MODEL, write_slice

STORY = "Once upon a time, a little robot lived at the edge of a great forest, far from any town. "
PROMPTS = [
    "Hi",
    "The capital of France is",
    "def fibonacci(n):\n",
    "1, 1, 2, 3, 5, 8,",
    "猫と犬 🙂 are",
    STORY,
    STORY + "One morning it found",
    STORY * 2 + "The end came when",
]


def greedy(max_tokens):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)


def generate(llm, prompts, max_tokens):
    outputs = llm.generate(prompts, greedy(max_tokens), use_tqdm=False)
    return [output.outputs[0].token_ids for output in outputs]


def load_reference(name, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


@pytest.fixture(scope="module")
def expected():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = load_reference(MODEL)
    model.generation_config.eos_token_id = None
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    return model.generate(**inputs, do_sample=False, max_new_tokens=32)[:, -32:].tolist()


@pytest.fixture(scope="module")
def real_slice(tmp_path_factory):
    if given := os.environ.get("PAGEDKV_REAL_SLICE"):
        return Path(given)
    folder = tmp_path_factory.mktemp("slice")
    write_slice(folder)
    return folder


@pytest.mark.hub
def test_greedy_output_equals_transformers_with_a_roomy_pool(expected):
    llm = LLM(MODEL, device="cpu", num_blocks=64)
    assert generate(llm, PROMPTS, 32) == expected
    assert llm.stats().num_preemptions == 0


@pytest.mark.hub
def test_greedy_output_equals_transformers_under_chunking_and_preemption(expected):
    llm = LLM(MODEL, device="cpu", block_size=8, num_blocks=32, max_num_batched_tokens=20)
    assert generate(llm, PROMPTS, 32) == expected
    assert llm.stats().num_preemptions > 0
    assert llm.stats().num_free_blocks == 32


@pytest.mark.hub
def test_greedy_output_equals_transformers_through_the_triton_kernels(expected, device):
    llm = LLM(
        MODEL,
        device=device,
        dtype="float32",
        attention_backend="triton",
        num_blocks=4,
        max_model_len=32,
        max_num_seqs=1,
    )
    assert generate(llm, PROMPTS[1:2], 3) == [expected[1][:3]]


@pytest.mark.gpu
@pytest.mark.hub
def test_bf16_logits_on_real_weights(real_slice, monkeypatch):
    assert_as_close_as_transformers(real_slice, monkeypatch)


@pytest.mark.gpu
def test_bf16_logits_on_a_full_size_seeded_qwen3(tmp_path, monkeypatch):
    config = transformers.AutoConfig.for_model(**CONFIGS["Qwen3-0.6B"])
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    del model
    assert_as_close_as_transformers(tmp_path, monkeypatch)


def assert_as_close_as_transformers(folder, monkeypatch):
    """Our error against float32 is at most twice that of transformers in bf16."""
    rng = random.Random(0)
    prompts = [rng.choices(range(20, 2048), k=length) for length in (1, 7, 128, 129, 300, 700)]
    prompts.append(prompts[-1][:400])  # a prefix hit
    llm = LLM(folder, dtype="bfloat16", num_blocks=32, max_num_seqs=8, max_num_batched_tokens=256)
    recorded = record_logits(monkeypatch)
    lengths = [24, 12, 20, 8, 16, 40, 16]
    outputs = llm.generate(prompts, list(map(greedy, lengths)), use_tqdm=False)
    assert llm.llm_engine._runner._graphs is not None
    assert outputs[-1].num_cached_tokens > 0
    ours = torch.cat([torch.stack(recorded[output.request_id]) for output in outputs]).float()
    llm.shutdown()
    exact, theirs = (
        teacher_forced(folder, dtype, outputs) for dtype in (torch.float32, torch.bfloat16)
    )
    for order in (2, torch.inf):
        our_error, their_error = (torch.dist(logits, exact, order) for logits in (ours, theirs))
        print(f"{order}-norm of the error: pagedkv {our_error:.4f}, transformers {their_error:.4f}")
        assert our_error <= 2 * their_error


def record_logits(monkeypatch):
    """The logits that each request samples from, as the graphs compute them."""
    recorded, run = collections.defaultdict(list), Runner._run

    def recording_run(runner, step):
        hidden, logits, tokens = run(runner, step)
        for request, line in zip(step.request_ids[: step.num_samples], logits, strict=False):
            recorded[request.request_id].append(line.clone())
        return hidden, logits, tokens

    monkeypatch.setattr(Runner, "_run", recording_run)
    return recorded


@torch.no_grad()
def teacher_forced(folder, dtype, outputs):
    model = load_reference(folder, dtype).cuda()
    parts = []
    for output in outputs:
        tokens = output.outputs[0].token_ids
        inputs = torch.tensor([output.prompt_token_ids + tokens[:-1]], device="cuda")
        parts.append(model(inputs, logits_to_keep=len(tokens)).logits[0].float())
    return torch.cat(parts)
