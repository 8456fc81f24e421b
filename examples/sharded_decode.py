"""Decode over a cache that is spread over several GPUs, or over several processes on a CPU.

torchrun --standalone --nproc-per-node 2 examples/sharded_decode.py --validate
"""

import argparse
import os

import torch
import torch.distributed as dist

from pagedkv.attention import ShardedDecoder, write_kv
from pagedkv.cache import BlockTableManager, KVCache, RoundRobinTables

ON_GPU = torch.cuda.is_available()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--num-heads", type=int, default=96)
parser.add_argument("--num-kv-heads", type=int, default=12)
parser.add_argument("--head-dim", type=int, default=128)
parser.add_argument("--keys-per-rank", type=int, default=32_768 if ON_GPU else 256)
parser.add_argument("--block-size", type=int, default=1)
parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--fused", action="store_true", help="exchange through the GPUs' peer memory")
parser.add_argument("--validate", action="store_true", help="compare with unsharded attention")
args = parser.parse_args()

device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if ON_GPU else "cpu"
if ON_GPU:
    torch.cuda.set_device(device)
alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
dist.init_process_group("nccl" if ON_GPU else "gloo", **alone)
rank, num_ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)  # all ranks draw the same numbers, as copies of one model would compute them
dtype, rows = getattr(torch, args.dtype), range(args.batch_size)

width = (args.keys_per_rank + args.steps) // args.block_size + 2
num_blocks = args.batch_size * width
tables = RoundRobinTables(BlockTableManager(num_blocks, args.block_size) for _ in range(num_ranks))
ours = tables.shards[rank]
caches = KVCache(
    1, num_blocks, args.block_size, args.num_kv_heads, args.head_dim, dtype=dtype, device=device
).layer(0)
block_tables = torch.zeros(args.batch_size, width, dtype=torch.int32, device=device)
decoder = ShardedDecoder(
    max_batch_size=args.batch_size,
    num_heads=args.num_heads,
    v_head_dim=args.head_dim,
    fused=args.fused,
)
unsharded = [[] for _ in rows]  # kept only to validate


def random(*shape):
    return torch.randn(*shape, args.head_dim, dtype=dtype, device=device)


def append(row, num_tokens):
    """Every rank is offered all new tokens, and stores those that the tables give it."""
    kv, first = random(2, num_tokens, args.num_kv_heads), ours.length(row) // args.block_size
    write_kv(*kv, *caches, torch.tensor(tables.extend(row, num_tokens)[rank], device=device))
    blocks = ours.block_table(row, start=first)
    block_tables[row, first : first + len(blocks)] = torch.tensor(blocks)
    if args.validate:
        unsharded[row].append(kv)


def reference(q, row):
    k, v = torch.cat(unsharded[row], dim=1).float()
    groups = q[row].float().unflatten(0, (args.num_kv_heads, -1))
    weights = (torch.einsum("hgd,khd->hgk", groups, k) * args.head_dim**-0.5).softmax(-1)
    return torch.einsum("hgk,khd->hgd", weights, v).flatten(0, 1)


for row in rows:
    tables.add(row)
    append(row, args.keys_per_rank * num_ranks)

worst = 0.0
for _ in range(args.steps):
    for row in rows:
        append(row, 1)
    q = random(args.batch_size, args.num_heads)
    seq_lens = torch.tensor([ours.length(row) for row in rows], device=device)
    out = decoder(q, *caches, block_tables, seq_lens)
    decoder.check()
    if args.validate:
        expected = torch.stack([reference(q, row) for row in rows])
        error = float(((out - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
        assert error < 2 * torch.finfo(dtype).eps, f"a head is off by {error:.1e} of its norm"
        worst = max(worst, error)
        dist.broadcast(first_ranks := out.clone(), src=0)
        assert torch.equal(out, first_ranks), f"rank {rank} differs from rank 0"

report = f"rank {rank} of {num_ranks} holds {ours.length(0):,} of {tables.length(0):,} keys a row"
print(f"{report}; equals unsharded attention to {worst:.0e}" if args.validate else report)
dist.destroy_process_group()
