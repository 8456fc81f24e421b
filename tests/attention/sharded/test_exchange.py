"""The fused exchange, with all ranks' inboxes on one device and a stream for each rank."""

import random

import pytest
import torch

pytest.importorskip("triton")

from pagedkv.attention import merge_states, paged_decode
from pagedkv.attention.sharded.part import empty_part
from pagedkv.errors import RankLostError
from tests.attention.reference import assert_close
from tests.attention.sharded.ends import connect
from tests.offline import compiled_kernels

NUM_CALLS = 1000


def random_part(shape, device):
    part = empty_part(torch.Size(shape), device)
    part.message.normal_()
    return part


def merged(parts):
    outs, lses = (torch.stack(each) for each in [*zip(*parts, strict=True)][1:])
    return [each.double() for each in merge_states(outs, lses, backend="torch")]


def empty_result(part, dtype=torch.float32):
    return torch.empty_like(part.out, dtype=dtype), torch.empty_like(part.lse)


def exchange(end, part):
    end.merge(part, *(result := empty_result(part)), None)
    return result


def test_a_late_rank_gets_a_right_result_or_nan_and_never_a_mixture(device):
    """Rank 0 gives up on call 1 and goes on. Its call 3 must not replace call 1 for rank 1."""
    early, late = connect(2, (2, 3, 32), device, timeout=0.02)
    calls = [[random_part((2, 3, 32), device) for _ in range(2)] for _ in range(3)]
    for parts in calls:
        assert all(each.isnan().all() for each in exchange(early, parts[0]))
    with pytest.raises(RankLostError, match=r"rank 1 .* within 0\.02 s"):
        early.check()
    assert_close(exchange(late, calls[0][1]), merged(calls[0]))
    late.check()
    assert exchange(late, calls[1][1])[0].isnan().all()
    with pytest.raises(RankLostError, match="rank 0"):
        late.check()


def test_a_part_of_another_batch_size_is_not_merged(device):
    ends = connect(2, (2, 3, 32), device, timeout=0.02)
    for batch_size, end in enumerate(ends, start=1):
        assert exchange(end, random_part((batch_size, 3, 32), device))[0].isnan().all()
        with pytest.raises(RankLostError, match="another batch size"):
            end.check()


@pytest.mark.parametrize("shape", [(3, 5, 80), (1, 1, 1), (300, 32, 128)], ids=str)
def test_the_last_of_three_ranks_merges_any_shape(device, shape):
    if shape[0] > 3 and device.type == "cpu":
        pytest.skip("a channel with several tiles takes too long to interpret")
    parts = [random_part(shape, device) for _ in range(3)]
    results = list(map(exchange, connect(3, shape, device, timeout=0.001), parts))
    assert_close(results[-1], merged(parts))


@pytest.mark.sm_90
def test_the_kernel_compiles():
    compiled = compiled_kernels("sm_90", "tests.attention.sharded.launches:exchange")
    assert compiled == {"exchange_kernel"}


@pytest.mark.gpu
@pytest.mark.parametrize("num_ranks", [2, 4, 8])
def test_calls_in_a_row_on_ranks_that_drift(device, num_ranks):
    """Queries, lengths and the batch size change with each call. Only flags order the streams."""
    draw, share = random.Random(0), 64
    torch.manual_seed(0)
    caches = torch.randn(2, 8, num_ranks * share, 8, 128, dtype=torch.bfloat16, device=device)
    calls = []
    for _ in range(NUM_CALLS):
        q = torch.randn_like(caches[0, : draw.randint(1, 8), :4].flatten(1, 2))
        lengths = torch.randint(num_ranks * share, (len(q),), device=device)
        parts = [empty_part(q.shape, device) for _ in range(num_ranks)]
        for rank, (part, shard) in enumerate(zip(parts, caches.split(share, 2), strict=True)):
            ours = (lengths - rank * share).clamp(0, share)
            out, lse = paged_decode(q, *shard, None, ours, return_lse=True)
            part.out.copy_(out)
            part.lse.copy_(lse)
        results = [empty_result(part, q.dtype) for part in parts]
        calls.append((parts, results, paged_decode(q, *caches, None, lengths, return_lse=True)))

    ends = connect(num_ranks, (8, 32, 128), device)
    streams = [torch.cuda.Stream() for _ in ends]
    torch.cuda._sleep(1)  # loading a kernel may wait for those that are running
    torch.cuda.synchronize()
    for parts, results, _ in calls:
        for rank in draw.sample(range(num_ranks), num_ranks):
            with torch.cuda.stream(streams[rank]):
                torch.cuda._sleep(draw.choice([0, 0, 10_000, 1_000_000]))
                ends[rank].merge(parts[rank], *results[rank], None)
    torch.cuda.synchronize()

    def joined(pairs):
        return [torch.cat(each) for each in zip(*pairs, strict=True)]

    first = joined(results[0] for _, results, _ in calls)
    assert_close(first, [each.double() for each in joined(whole for *_, whole in calls)])
    for rank, end in enumerate(ends):
        end.check()
        assert all(map(torch.equal, joined(results[rank] for _, results, _ in calls), first))


@pytest.mark.gpu
def test_graphs_number_their_calls_on_the_device(device):
    shape = (4, 32, 128)
    ends = connect(2, shape, device)
    parts = [random_part(shape, device) for _ in ends]
    exchange(connect(2, shape, device, timeout=0.001)[0], parts[0])  # compiles
    graphs, streams, results = [], [torch.cuda.Stream() for _ in ends], []
    for end, part in zip(ends, parts, strict=True):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            results.append(exchange(end, part))
    for _ in range(25):
        for part in parts:
            part.message.normal_()
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for end, result in zip(ends, results, strict=True):
            end.check()
            assert_close(result, merged(parts))
