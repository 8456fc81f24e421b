"""One process computes a conversation's K and V, and another goes on from them."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from pagedkv import LLM, SamplingParams

OPTIONS = {"block_size": 16, "num_blocks": 64, "max_num_seqs": 4, "enforce_eager": True}
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
CONVERSATION = [
    {"role": "system", "content": "You answer questions about caches, briefly."},
    {"role": "user", "content": "What is a block?"},
    {"role": "assistant", "content": "Room for a fixed number of tokens."},
    {"role": "user", "content": "And how is one found again?"},
]


def prefill(path: Path) -> list[int]:
    """Export the prompt. It also answers it, so that the two answers can be compared."""
    llm = LLM("toy", **OPTIONS)
    prompt = llm.llm_engine.chat_prompt(CONVERSATION)
    print(f"exported {llm.export_kv(prompt, path)} tokens", flush=True)
    return llm.generate(prompt, GREEDY, use_tqdm=False)[0].outputs[0].token_ids


def decode(path: Path) -> list[int]:
    llm = LLM("toy", **OPTIONS)
    num_imported = llm.import_kv(path)
    [output] = llm.chat(CONVERSATION, GREEDY, use_tqdm=False)
    assert output.num_cached_tokens == num_imported > 0
    print(f"computed {len(output.prompt_token_ids) - num_imported} more of the prompt")
    return output.outputs[0].token_ids


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "conversation.safetensors")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            expected = process.submit(prefill, path).result()
        assert decode(path) == expected
    print("the same tokens in the other process")
