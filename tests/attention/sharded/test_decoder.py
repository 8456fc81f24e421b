"""One rank: options, refusals and CUDA graphs."""

import math

import pytest
import torch
import torch.distributed as dist

from pagedkv.attention import ShardedDecoder
from pagedkv.attention.sharded import peers
from pagedkv.errors import BackendError, InvalidArgumentError, RankLostError
from tests.attention.reference import FP8, assert_close, make_batch, make_plan

SIZES = {"max_batch_size": 3, "num_heads": 4, "v_head_dim": 32}
LLAMA = {"heads": (32, 8), "dims": (128, 128), "dtype": torch.bfloat16}
MLA = {"heads": (16, 1), "dims": (576, 512), "dtype": torch.bfloat16, "mla": True}

one_rank = pytest.mark.usefixtures("_one_rank")


@pytest.fixture(params=[False, True], ids=["portable", "fused"])
def fused(request, monkeypatch, device):
    if request.param and device.type == "cpu":
        pytest.importorskip("triton")
        monkeypatch.setattr(peers, "fused_device", lambda: device)
    return request.param


@one_rank
def test_options_mean_what_they_do_in_paged_decode(device, half, backend, fused):
    batch = make_batch(device, [70, 0, 9], dims=(48, 32), dtype=half, kv_dtype=FP8)
    decoder, plan = ShardedDecoder(**SIZES, fused=fused), make_plan(batch)
    plan.update(batch.block_tables, batch.seq_lens)
    maths = {"scale": 0.3, "soft_cap": 4.0, "k_scale": 0.5, "v_scale": 2.0}
    for splitting in [{"plan": plan}, {"num_splits": 2, "validate": True}]:
        out = batch.q.new_empty(32, 4, 3).permute(2, 1, 0)
        result = decoder(
            *batch.decode, return_lse=True, out=out, backend=backend, **maths, **splitting
        )
        assert result[0] is out
        assert_close(result, batch.expected(**maths))
    decoder.check()


@one_rank
def test_a_rank_may_have_no_cache_and_a_batch_no_rows(device, fused):
    q, k_cache, v_cache, tables, seq_lens = make_batch(device, [0, 0]).decode
    decoder = ShardedDecoder(**SIZES, fused=fused)
    out, lse = decoder(q, k_cache[:0], v_cache[:0], tables[:, :0], seq_lens, return_lse=True)
    assert not out.any()
    assert lse.isneginf().all()
    assert decoder(q[:0], k_cache, v_cache, tables[:0], seq_lens[:0]).shape == (0, 4, 32)


@one_rank
def test_a_lone_rank_goes_on_after_a_refused_call(device, fused):
    decoder, batch = ShardedDecoder(**SIZES, fused=fused), make_batch(device, [5])
    for other, options, message in [
        (batch, {"window": 4}, "window is not supported"),
        (batch, {"plan": "plan"}, "plan must be a DecodePlan"),
        (batch, {"out": batch.q.half()}, "out must be"),
        (batch, {"backend": "none"}, "backend must be one of"),
        (make_batch(device, [5] * 4), {}, "max_batch_size is 3"),
        (make_batch(device, [5], heads=(2, 2)), {}, "num_heads is 4"),
        (make_batch(device, [5], dims=(32, 16)), {}, "v_head_dim is 32"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            decoder(*other.decode, **options)
    with pytest.raises(InvalidArgumentError, match="seq_lens"):
        decoder(*batch.decode[:4], batch.seq_lens + 1000, validate=True)
    assert_close(decoder(*batch.decode, return_lse=True), batch.expected())
    decoder.check()


@one_rank
@pytest.mark.parametrize(
    "bad",
    [
        {"group": "world"},
        {"max_batch_size": 0},
        {"max_batch_size": 2**20, "num_heads": 2**10},
        {"v_head_dim": 1.5},
        *({"timeout": timeout} for timeout in (0, 1e-5, 1e9, float("nan"), None)),
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(bad):
    with pytest.raises(InvalidArgumentError, match=next(iter(bad))):
        ShardedDecoder(**SIZES | bad)


@one_rank
def test_a_decoder_does_not_keep_its_group_alive():
    groups, batch = [dist.new_group(backend="gloo")], make_batch("cpu", [5])
    decoder = ShardedDecoder(groups[0], **SIZES)
    decoder(*batch.decode)
    dist.destroy_process_group(groups.pop())
    with pytest.raises(RankLostError, match="destroyed"):
        decoder(*batch.decode)


def test_a_process_group_is_needed():
    with pytest.raises(InvalidArgumentError, match="init_process_group"):
        ShardedDecoder(**SIZES)


@one_rank
def test_fused_does_not_fall_back(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(BackendError, match="NVIDIA GPU"):
        ShardedDecoder(**SIZES, fused=True)


@one_rank
@pytest.mark.gpu
@pytest.mark.parametrize("shape", [LLAMA, MLA], ids=["gqa", "mla"])
def test_one_graph_serves_any_lengths_and_nothing_syncs(device, shape, fused):
    batch = make_batch(device, [900] * 6, **shape)
    sizes = {"max_batch_size": 8, "num_heads": shape["heads"][0], "v_head_dim": shape["dims"][1]}
    decoder, rows = ShardedDecoder(**sizes, fused=fused, timeout=5), batch.rows
    decoder(*batch.decode, return_lse=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # a sync would fail the capture
        result = decoder(*batch.decode, return_lse=True)
    for seq_lens in ([900, 0, 1, 17, 500, 0], [0] * 6, [900] * 6):
        batch.seq_lens.copy_(torch.tensor(seq_lens))
        batch.rows = [(k[:n], v[:n]) for (k, v), n in zip(rows, seq_lens, strict=True)]
        graph.replay()
        assert_close(result, batch.expected())
    decoder.check()


@one_rank
@pytest.mark.gpu
def test_check_does_not_wait_for_nccl_past_the_timeout(device):
    batch, decoder = make_batch(device, [5]), ShardedDecoder(**SIZES, timeout=0.01)
    decoder(*batch.decode)
    torch.cuda._sleep(10**9)  # cycles; stands for a collective that waits for a lost rank
    with pytest.raises(RankLostError, match=r"within 0\.01 s"):
        decoder.check()


@one_rank
@pytest.mark.parametrize("length", [1, 500])
def test_a_call_is_one_collective_of_the_documented_size(monkeypatch, length):
    decoder, sent = ShardedDecoder(**SIZES), []
    gather = decoder._exchange._gather

    def spy(messages, message, *args, **options):
        sent.append(message.nbytes)
        return gather(messages, message, *args, **options)

    monkeypatch.setattr(decoder._exchange, "_gather", spy)
    decoder(*make_batch("cpu", [length] * 3, dtype=torch.bfloat16).decode)
    assert sent == [math.ceil(4 * 3 * 4 * (32 + 1) / 64) * 64]


@one_rank
def test_validation_finds_a_stale_plan(device):
    decoder, batch = ShardedDecoder(**SIZES), make_batch(device, [5, 9])
    plan = make_plan(batch)
    plan.update(batch.block_tables, batch.seq_lens)
    batch.seq_lens[1] += 1
    with pytest.raises(InvalidArgumentError, match=r"seq_lens\[1\] is 10, but was 9"):
        decoder(*batch.decode, plan=plan, validate=True)
