"""Continuous batching in a loop of your own: the scheduler, the cache and the operators.

The model is a stack of bare attention layers with random weights. Needs no download.
"""

import torch
from torch import nn
from torch.nn.functional import layer_norm, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from pagedkv.attention import paged_decode, paged_prefill, write_kv
from pagedkv.cache import BlockTableManager, KVCache
from pagedkv.scheduler import Scheduler

LAYERS, HEADS, HEAD_DIM, WIDTH, VOCAB, MAX_LEN = 2, 4, 16, 64, 256, 128
NUM_BLOCKS, BLOCK_SIZE = 8, 16

torch.manual_seed(0)
torch.set_grad_enabled(False)
device = "cuda" if torch.cuda.is_available() else "cpu"
words, places = nn.Embedding(VOCAB, WIDTH).to(device), nn.Embedding(MAX_LEN, WIDTH).to(device)
layers = [nn.Linear(WIDTH, 3 * WIDTH).to(device) for _ in range(LAYERS)]
head = nn.Linear(WIDTH, VOCAB).to(device)
kv = KVCache(LAYERS, NUM_BLOCKS, BLOCK_SIZE, HEADS, HEAD_DIM, dtype=torch.float32, device=device)


def tensor(values):
    return torch.tensor(values, dtype=torch.int64, device=device)


def model(token_ids, positions, attend):
    x = words(tensor(token_ids)) + places(tensor(positions))
    for index, layer in enumerate(layers):
        q, k, v = layer(x).view(-1, 3, HEADS, HEAD_DIM).unbind(1)
        x = layer_norm(x + 8 * attend(index, q, k, v).flatten(1), [WIDTH])
    return x


def run(step):
    """One forward pass over a step, and the tokens that it samples."""
    slots, seq_lens, starts = tensor(step.slots), tensor(step.seq_lens), tensor(step.query_starts)
    block_tables = pad_sequence([tensor(row) for row in step.block_tables], batch_first=True)

    def attend(index, q, k, v):
        k_cache, v_cache = kv.layer(index)
        write_kv(k, v, k_cache, v_cache, slots)
        if step.num_decodes == len(step.request_ids):
            return paged_decode(q, k_cache, v_cache, block_tables, seq_lens)
        return paged_prefill(q, k_cache, v_cache, block_tables, seq_lens, starts)

    kv.copy_blocks(step.copies)
    hidden = model(step.token_ids, step.positions, attend)
    return head(hidden[tensor(step.sample_indices)]).argmax(-1).tolist()


tables = BlockTableManager(NUM_BLOCKS, block_size=BLOCK_SIZE)
scheduler = Scheduler(tables, max_num_seqs=4, max_num_batched_tokens=32, max_model_len=MAX_LEN)
prompts = {name: list(b"All of these prompts start alike, " + name.encode()) for name in "abcd"}
outputs = {name: [] for name in prompts}
for name, prompt in prompts.items():
    scheduler.add(name, prompt, max_tokens=24)

while scheduler.has_unfinished_requests():
    step = scheduler.schedule()
    for update in scheduler.commit(step, run(step)):
        outputs[update.request_id].append(update.token_id)


def attend_without_cache(index, q, k, v):
    q, k, v = (part.transpose(0, 1) for part in (q, k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1)


for name, prompt in prompts.items():
    text = prompt + outputs[name][:-1]
    logits = head(model(text, list(range(len(text))), attend_without_cache))
    assert logits[len(prompt) - 1 :].argmax(-1).tolist() == outputs[name]
    print(name, outputs[name])
stats = scheduler.stats()
print(f"{stats.num_cached_tokens} cached tokens, {stats.num_preemptions} preemptions")
print("the same tokens as without a cache")
