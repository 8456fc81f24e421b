"""What only a real card shows: graphs, races, compilation, and the costs as they are shipped."""

import random

import pytest
import torch

from pagedkv.attention import paged_decode
from pagedkv.attention.tiles.prefixes import MAX_ROWS
from tests.attention.reference import FP8, assert_close, make_plan
from tests.attention.sharing.families import found_cascades, make_family, random_rows

pytestmark = pytest.mark.gpu

LLAMA = {"heads": (32, 8), "dims": (128, 128), "dtype": torch.bfloat16}
MLA = {"heads": (8, 1), "dims": (576, 512), "dtype": torch.bfloat16, "mla": True}


def test_one_graph_serves_shared_and_unshared_batches(device):
    """Steps and layers follow one another with no sync, as kernels that start early must bear."""
    batch = make_family(device, [2100] + [(2050 + i, 0, 2048) for i in range(39)], **LLAMA)
    plan, rows = make_plan(batch, share_prefixes=True), batch.rows
    lengths = [batch.seq_lens.tolist(), [2000] + [0] * 39, [700 + 30 * i for i in range(40)]] * 2
    steps = torch.tensor(lengths, dtype=torch.int32, device=device)

    def run():
        results = []
        for seq_lens in steps:
            plan.update(batch.block_tables, seq_lens)
            arguments = *batch.decode[:-1], seq_lens
            results += [paged_decode(*arguments, plan=plan, return_lse=True) for _ in range(3)]
        return results

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run()
    steps.copy_(steps.roll(-1, 0))
    for _ in range(20):
        graph.replay()
    assert [len(members) for _, _, members in found_cascades(plan)] == [32, 8]
    for step, seq_lens in enumerate(steps.tolist()):
        batch.rows = [(k[:n], v[:n]) for (k, v), n in zip(rows, seq_lens, strict=True)]
        expected = batch.expected()
        for result in results[3 * step : 3 * step + 3]:
            assert_close(result, expected)


def test_new_sizes_neither_compile_nor_sync(device, monkeypatch):
    import triton

    sizes = [(3, 37), (1, 16), (16, 224), (130, 17)]
    batches = [make_family(device, [n] + [(n, 0, 16)] * (b - 1), **LLAMA) for b, n in sizes]
    plan = make_plan(batches[-1], share_prefixes=True, max_seq_len=2**15)
    compiled = []
    for batch in batches:
        torch.cuda.set_sync_debug_mode("error")
        try:
            plan.update(batch.block_tables, batch.seq_lens)
            paged_decode(*batch.decode, plan=plan)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **x: compiled.append(x))
    assert [job["repr"] for job in compiled] == []


@pytest.mark.usefixtures("eager_to_cascade")
@pytest.mark.parametrize(
    ("shape", "window"),
    [(LLAMA, None), (LLAMA, 300), (LLAMA | {"kv_dtype": FP8}, None), (MLA, None)],
    ids=["gqa", "window", "fp8", "mla"],
)
def test_random_families(device, shape, window):
    draw = random.Random(0)
    for batch_size, longest in [(5, 3000), (70, 700), (200, 150)]:
        batch = make_family(device, random_rows(draw, batch_size, longest), **shape)
        plan = make_plan(batch, share_prefixes=True, window=window)
        plan.update(batch.block_tables, batch.seq_lens)
        result = paged_decode(*batch.decode, plan=plan, window=window, return_lse=True)
        assert_close(result, batch.expected(window=window))
        assert batch_size < 70 or found_cascades(plan)


def test_the_largest_batch_that_is_searched(device):
    rows = [(250 + row % 40, row % 3, 240) if row > 2 else 260 for row in range(MAX_ROWS)]
    batch = make_family(device, rows, heads=(8, 2), dims=(64, 64), dtype=torch.float16)
    plan = make_plan(batch, share_prefixes=True)
    plan.update(batch.block_tables, batch.seq_lens)
    assert_close(paged_decode(*batch.decode, plan=plan, return_lse=True), batch.expected())
    assert sum(len(members) for _, _, members in found_cascades(plan)) == MAX_ROWS
