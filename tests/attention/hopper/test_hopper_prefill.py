"""The Hopper kernel on its own. The operators' tests also pass through it on such a card."""

import itertools
import math
import random

import pytest
import torch

from pagedkv.attention.backends import hopper_choice
from pagedkv.attention.launch import hopper_prefill
from tests.attention.hopper.calls import LONG_CONTEXTS, RAGGED, UNTOUCHED, dense_call, paged_call
from tests.attention.reference import assert_close


def attend(call, row, q, k, v):
    """The definition, in float64, over [len, heads, dim] tensors."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * call.scale
    if call.soft_cap is not None:
        scores = call.soft_cap * torch.tanh(scores / call.soft_cap)
    first = len(k) - len(q) if call.query_offset is None else call.query_offset
    ahead = torch.arange(len(k)).to(q.device) - first - torch.arange(len(q)).to(q.device)[:, None]
    if call.alibi_slopes is not None:
        scores -= call.alibi_slopes[row, :, None, None] * ahead.abs()
    if call.reach is not None:
        scores.masked_fill_(ahead > call.reach, -math.inf)
    if call.window is not None:
        scores.masked_fill_(ahead <= -call.window, -math.inf)
    if call.sinks is not None:
        scores = torch.cat([scores, call.sinks[:, None, None].expand(-1, len(q), 1)], -1)
        v = torch.cat([v, v.new_zeros(1, *v.shape[1:])])
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(), v), scores.logsumexp(-1).T


def assert_right(call, min_queries=1):
    out, lse = (torch.full_like(x, UNTOUCHED, dtype=torch.float64) for x in (call.out, call.lse))
    for row in range(call.batch_size):
        queries, length = row, None
        if call.query_starts is not None:
            queries, length = slice(*call.query_starts[row : row + 2]), int(call.seq_lens[row])
        blocks = [row]
        if call.block_tables is not None:
            blocks = call.block_tables[row, : math.ceil(length / call.k_cache.shape[1])]
        k, v = (cache[blocks].flatten(0, 1)[:length] for cache in (call.k_cache, call.v_cache))
        if len(call.q[queries]) >= min_queries:
            out[queries], lse[queries] = attend(call, row, call.q[queries], k, v)
    tolerance = 2 * torch.finfo(call.q.dtype).eps
    torch.testing.assert_close(call.out.double(), out, atol=tolerance, rtol=tolerance)
    assert_close((call.out, call.lse), (out, lse))


def check(call, min_queries=1):
    assert hopper_prefill.supports(call)
    hopper_prefill.run(call, min_queries=min_queries)
    assert_right(call, min_queries)


@pytest.fixture
def hopper():
    if reason := hopper_choice.why_not(torch.device("cuda", 0)):
        pytest.skip(reason)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
class TestSmallPages:
    @pytest.mark.parametrize(
        "options",
        [{}, {"causal": False}, {"causal": False, "lookahead": 9}, {"query_offset": 11}],
    )
    def test_ragged_rows_with_nan_in_unused_slots(self, options):
        check(paged_call(RAGGED, **options))

    @pytest.mark.parametrize("min_queries", [2, 41, 1000])
    def test_short_rows_are_left_alone(self, min_queries):
        check(paged_call(RAGGED), min_queries)

    def test_many_rows_and_many_items_for_each_program(self):
        draw = random.Random(0).randint
        check(paged_call([(draw(0, 200), draw(0, 700)) for _ in range(300)]), min_queries=9)

    @pytest.mark.parametrize("rows", LONG_CONTEXTS)
    def test_few_queries_over_many_keys(self, rows):
        check(paged_call(rows), min_queries=2)
        check(paged_call(rows, query_offset=-20), min_queries=2)  # whose parts are mostly empty

    def test_one_graph_serves_any_lengths(self):
        call = paged_call([(200, 640), (200, 640), (200, 640)])
        check(call)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            hopper_prefill.run(call, min_queries=1)
        for starts, lens in [
            ([0, 1, 1, 590], [3, 0, 601]),
            ([0, 0, 0, 0], [9, 9, 9]),
            ([0, 90, 99, 300], [90, 640, 333]),
        ]:
            call.query_starts.copy_(torch.tensor(starts))
            call.seq_lens.copy_(torch.tensor(lens))
            call.out.fill_(UNTOUCHED)
            call.lse.fill_(UNTOUCHED)
            graph.replay()
            assert_right(call)

    def test_new_shapes_do_not_compile(self, monkeypatch):
        import triton

        check(paged_call(RAGGED))
        compiled = []
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **x: compiled.append(x))
        for rows in ([(1, 1)], [(16, 240)] * 16, [(11, 0)] * 17, [(9, 5000)]):
            check(paged_call(rows))
        assert not compiled

    def test_fused_and_interleaved_buffers(self):
        call = paged_call(RAGGED)
        fused = torch.cat([call.q, call.q], 1)
        pages = torch.stack([call.k_cache.transpose(1, 2), call.v_cache.transpose(1, 2)], 1)
        k_cache, v_cache = pages.transpose(2, 3).unbind(1)
        out = torch.cat([call.out, call.out], 2)[..., 128:]
        check(call._replace(q=fused[:, 8:], k_cache=k_cache, v_cache=v_cache, out=out))

    def test_blocks_past_two_to_the_31_elements(self):
        call = paged_call([(100, 300)])
        first = 2**31 // call.k_cache.stride(0)
        cache = call.k_cache.new_empty(first + len(call.k_cache), *call.k_cache.shape[1:])
        cache[first:] = call.k_cache
        tables = call.block_tables.clamp(max=2**20) + first
        check(call._replace(k_cache=cache, v_cache=cache, block_tables=tables))


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
class TestShapes:
    @pytest.mark.parametrize(
        ("heads", "dims", "block_size"),
        [
            ((8, 2), (128, 128), 128),
            ((7, 1), (64, 64), 256),
            ((12, 2), (80, 96), 48),
            ((16, 1), (128, 64), 8),
            ((2, 2), (192, 128), 64),
            ((4, 2), (256, 256), 32),
            ((8, 1), (512, 512), 16),
            ((2, 2), (320, 64), 128),
        ],
    )
    def test_heads_and_block_sizes(self, heads, dims, block_size):
        for rows in (RAGGED, LONG_CONTEXTS[0]):
            check(paged_call(rows, heads=heads, dims=dims, block_size=block_size))

    @pytest.mark.parametrize("block_size", [16, 128])
    def test_a_busy_card_gives_the_same_bits_each_time(self, block_size):
        """Races between loaders and consumers show only with many items for each program."""
        call = paged_call([(1024, 1024)] * 24 + [(40, 30_000)], block_size=block_size)
        check(call)
        first = call.out.clone()
        for _ in range(100):
            hopper_prefill.run(call, min_queries=1)
            assert torch.equal(call.out, first)

    def test_windows_with_a_soft_cap(self):
        for window, causal in itertools.product([1, 4, 130, 3000, 2**40], [True, False]):
            options = {"window": window, "causal": causal, "soft_cap": 2.0}
            for rows in (RAGGED, LONG_CONTEXTS[0]):
                check(paged_call(rows, dtype=torch.float16, index=torch.int64, **options))

    @pytest.mark.parametrize("dim", [128, 512])
    def test_sinks_and_alibi(self, dim):
        sinks = torch.tensor([3.0, -math.inf, 9.0, -1.0] * 2, device="cuda")
        for rows, causal in itertools.product((RAGGED, LONG_CONTEXTS[0]), (True, False)):
            slopes = 2 ** -torch.linspace(0, 12, 8 * len(rows), device="cuda").view(-1, 8)
            options = {"causal": causal, "sinks": sinks, "alibi_slopes": slopes}
            check(paged_call(rows, dims=(dim, dim), **options))

    def test_contiguous_cache(self):
        call = paged_call([(50, 50), (150, 300), (9, 129)], block_size=300)
        k_cache, v_cache = (x[call.block_tables[:, 0]] for x in (call.k_cache, call.v_cache))
        check(call._replace(k_cache=k_cache, v_cache=v_cache, block_tables=None))

    def test_dense(self):
        for shape in [
            (1, 1, 1),
            (3, 200, 200),
            (2, 3, 128),
            (2, 257, 100),
            (2, 40, 5000),
            (9, 512, 1000),
        ]:
            check(dense_call(*shape, causal=False))
            check(dense_call(*shape, causal=True))
