"""Without the scheduler: take rejected draft tokens back with `truncate`, and `fork` beams.

The model is one attention layer with random weights. Needs no download.
"""

import itertools
import random

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from pagedkv.attention import paged_prefill, write_kv
from pagedkv.cache import BlockTableManager, KVCache

HEADS, HEAD_DIM, WIDTH, VOCAB, MAX_LEN, NUM_BLOCKS, BLOCK_SIZE = 4, 16, 64, 256, 128, 16, 16
PROMPT = list(b"Once upon a time there was")

torch.manual_seed(0)
torch.set_grad_enabled(False)
device = "cuda" if torch.cuda.is_available() else "cpu"
words, places = nn.Embedding(VOCAB, WIDTH).to(device), nn.Embedding(MAX_LEN, WIDTH).to(device)
qkv, head = nn.Linear(WIDTH, 3 * WIDTH).to(device), nn.Linear(WIDTH, VOCAB).to(device)
kv = KVCache(1, NUM_BLOCKS, BLOCK_SIZE, HEADS, HEAD_DIM, dtype=torch.float32, device=device)
tables = BlockTableManager(NUM_BLOCKS, block_size=BLOCK_SIZE)


def tensor(values):
    return torch.tensor(values, dtype=torch.int64, device=device)


def feed(new_tokens):
    """Append `{seq_id: token_ids}` in one batch. Returns the logprobs after each token."""
    token_ids, positions, slots, starts = [], [], [], [0]
    for seq_id, tokens in new_tokens.items():
        positions += range(tables.length(seq_id), tables.length(seq_id) + len(tokens))
        extension = tables.extend(seq_id, len(tokens))
        kv.copy_blocks(extension.copies)  # a block shared with another beam, before it is written
        slots += extension.slots
        token_ids += tokens
        starts.append(len(token_ids))
    block_tables = pad_sequence([tensor(tables.block_table(s)) for s in new_tokens], True)
    seq_lens = tensor([tables.length(seq_id) for seq_id in new_tokens])

    x = words(tensor(token_ids)) + places(tensor(positions))
    q, k, v = qkv(x).view(-1, 3, HEADS, HEAD_DIM).unbind(1)
    write_kv(k, v, *kv.layer(0), tensor(slots))
    out = paged_prefill(q, *kv.layer(0), block_tables, seq_lens, tensor(starts))
    return head(x + 8 * out.flatten(1)).log_softmax(-1)


def decode(count, draft):
    """Greedy decoding that checks `draft(output)`'s guesses. Returns the output and the passes."""
    tables.add("text")
    output, num_passes = [int(feed({"text": PROMPT})[-1].argmax())], 1
    while len(output) < count:
        guesses = draft(output)
        best = feed({"text": [output[-1], *guesses]}).argmax(-1).tolist()
        num_right = next((i for i, guess in enumerate(guesses) if guess != best[i]), len(guesses))
        tables.truncate("text", tables.length("text") - (len(guesses) - num_right))
        output += best[: num_right + 1]
        num_passes += 1
    tables.free("text")
    return output[:count], num_passes


def beam_search(count, width):
    """The `width` likeliest continuations that the search finds, and their logprobs."""
    ids = itertools.count()
    beams, scores = {next(ids): []}, torch.zeros(1, device=device)
    tables.add(0)
    logprobs = feed({0: PROMPT})[-1:]
    for _ in range(count):
        scores, picks = (scores[:, None] + logprobs).flatten().topk(width)
        parents, children = list(beams), {}
        for pick in picks.tolist():
            parent, child = parents[pick // VOCAB], next(ids)
            tables.fork(parent, child)  # shares every block, and copies none
            children[child] = [*beams[parent], pick % VOCAB]
        for parent in parents:
            tables.free(parent)
        beams = children
        logprobs = feed({beam: tokens[-1:] for beam, tokens in beams.items()})
    for beam in beams:
        tables.free(beam)
    return zip(beams.values(), scores.tolist(), strict=True)


plain, _ = decode(32, draft=lambda output: [])
luck = random.Random(0)


def careless_draft(output):
    """Stands in for a small model: it knows the answer, but gets one token in four wrong."""
    return [token ^ (luck.random() < 0.25) for token in plain[len(output) :][:4]]


drafted, num_passes = decode(32, careless_draft)
assert drafted == plain
print(f"with drafts, the same 32 tokens in {num_passes} passes")

for tokens, score in beam_search(12, width=3):
    tables.add("alone")
    alone = feed({"alone": PROMPT + tokens[:-1]})[len(PROMPT) - 1 :]
    tables.free("alone")
    assert abs(alone[range(12), tokens].sum() - score) < 1e-2
    print(f"beam {score:.2f} {tokens}")

tables.check()
print(f"{tables.num_free_blocks} of {NUM_BLOCKS} blocks are free again")
