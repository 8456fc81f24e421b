"""Signatures, refusals, and the settings of a host program."""

import inspect

import pytest
import torch

from pagedkv.attention import flash_attn
from pagedkv.errors import InvalidArgumentError
from tests.attention.backends.mocks import FlashAttention2
from tests.attention.flash_attn.definition import angles, random
from tests.offline import compiled_kernels


def arguments(name, device="cpu", dtype=torch.float32):
    """A valid call."""
    like = torch.empty(0, device=device, dtype=dtype)
    q, (k, v) = random(like, 2, 3, 4, 32), random(like, 2, 2, 3, 2, 32)
    if name == "flash_attn_func":
        return {"q": q, "k": k, "v": v}
    if name == "flash_attn_varlen_func":
        starts = torch.tensor([0, 2, 6], dtype=torch.int32, device=device)
        packed = {"q": q.flatten(0, 1), "k": k.flatten(0, 1), "v": v.flatten(0, 1)}
        lengths = {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
        return packed | lengths | {"max_seqlen_q": 4, "max_seqlen_k": 4}
    (k_cache, v_cache), (cos, sin) = random(like, 2, 4, 4, 2, 32), angles(like, 8, 8)
    return {
        "q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v,
        "rotary_cos": cos, "rotary_sin": sin, "cache_seqlens": 2,
        "block_table": torch.tensor([[3, 0], [1, 2]], dtype=torch.int32, device=device),
    }  # fmt: skip


@pytest.mark.parametrize("name", flash_attn.__all__)
def test_the_signature_is_flash_attns(name):
    def parameters(library):
        found = inspect.signature(getattr(library, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in found]

    assert parameters(flash_attn) == parameters(FlashAttention2())


KVCACHE, VARLEN, DENSE = "flash_attn_with_kvcache", "flash_attn_varlen_func", "flash_attn_func"
BAD = [
    *((name, {"alibi_slopes": torch.ones(4)}, "alibi_slopes") for name in flash_attn.__all__),
    (DENSE, {"dropout_p": 0.1}, "dropout_p"),
    (VARLEN, {"dropout_p": 0.1}, "dropout_p"),
    (DENSE, {"window_size": 4}, "window_size"),
    (DENSE, {"window_size": (1.5, 0)}, "window_size"),
    (DENSE, {"softcap": float("nan")}, "softcap"),
    (DENSE, {"softmax_scale": "1"}, "softmax_scale"),
    (DENSE, {"q": torch.ones(1, 3, 4, 32)}, "k must have shape"),
    (DENSE, {"q": torch.ones(2, 3, 3, 32)}, "3 heads"),
    (DENSE, {"v": torch.ones(2, 3, 2, 32).half()}, "v must be"),
    (VARLEN, {"cu_seqlens_k": torch.tensor([0, 6])}, "cu_seqlens_k"),
    (VARLEN, {"cu_seqlens_k": torch.tensor([0, 2, 7])}, "cu_seqlens_k"),
    (VARLEN, {"cu_seqlens_q": [0, 2, 6]}, "cu_seqlens_q"),
    (VARLEN, {"max_seqlen_k": -1}, "max_seqlen_k"),
    (VARLEN, {"block_table": torch.zeros(2, 1).int()}, "k must have shape"),
    (KVCACHE, {"cache_leftpad": torch.zeros(2).int()}, "cache_leftpad"),
    (KVCACHE, {"cache_batch_idx": torch.zeros(2).int()}, "cache_batch_idx"),
    (KVCACHE, {"cache_seqlens": None}, "cache_seqlens"),
    (KVCACHE, {"cache_seqlens": 6}, "cache_seqlens"),
    (KVCACHE, {"cache_seqlens": torch.tensor([1])}, "cache_seqlens"),
    (KVCACHE, {"cache_seqlens": torch.tensor([1, -1])}, r"lens\[1\]"),
    (KVCACHE, {"block_table": torch.tensor([[3, 0], [1, -1]])}, "block_table"),
    (KVCACHE, {"block_table": torch.tensor([[3, 0]])}, "block_table"),
    (KVCACHE, {"v": None}, "v must be a tensor"),
    (KVCACHE, {"k": None, "v": None}, "rotary_cos"),
    (KVCACHE, {"rotary_sin": None}, "rotary_sin"),
    (KVCACHE, dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(7, 8)), "rotary_cos"),
    (KVCACHE, dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(8, 17)), "rotary_cos"),
    (KVCACHE, {"num_splits": 1000}, "num_splits"),
]


@pytest.mark.parametrize(("name", "changes", "message"), BAD)
def test_bad_input_is_refused_by_name_and_changes_nothing(name, changes, message):
    given = arguments(name)
    with pytest.raises(InvalidArgumentError, match=message):
        getattr(flash_attn, name)(**given | changes)
    torch.testing.assert_close(given, arguments(name), atol=0, rtol=0)


@pytest.mark.parametrize("name", flash_attn.__all__)
def test_gradients_are_refused_unless_they_are_off(name):
    given, function = arguments(name), getattr(flash_attn, name)
    expected = function(**given)
    given["v"] = given["v"].clone().requires_grad_()
    with pytest.raises(InvalidArgumentError, match="v requires a gradient"):
        function(**given)
    with torch.no_grad():
        assert torch.equal(function(**given), expected)


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("name", flash_attn.__all__)
def test_the_default_device_and_dtype_play_no_part(name, device, half):
    given, function = arguments(name, device, half), getattr(flash_attn, name)
    expected = function(**given)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.inference_mode():
            result = function(**given)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(result, expected)


@pytest.mark.parametrize("name", flash_attn.__all__)
def test_it_traces_as_one_graph(name):
    eager, traced, function = arguments(name), arguments(name), getattr(flash_attn, name)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close((compiled(**traced), traced), (function(**eager), eager))


def launch_both_kernels():
    from pagedkv.attention.call import Call
    from pagedkv.attention.flash_attn import append, packed
    from pagedkv.attention.launch import append as launch

    q, cache = torch.empty(2, 1, 8, 96).bfloat16(), torch.empty(4, 16, 2, 96).bfloat16()
    lengths, new = torch.zeros(2).int(), cache[:2, :1]
    call = Call(q, cache, cache.clone(), lengths[:, None], lengths, None, q, None, 1.0)
    launch.append(call._replace(block_tables=None), new, new, None)
    launch.append(call, new, new, append.Rotary(*angles(q, 16, 24), False, 1))
    pages = packed.Pages(cache, cache, lengths[:, None], lengths)
    launch.fill_pages(pages, cache[0], cache[0], torch.zeros(3).int())


@pytest.mark.sm_90
def test_the_kernels_compile():
    pytest.importorskip("triton")
    kernels = compiled_kernels("sm_90", f"{__name__}:launch_both_kernels")
    assert kernels == {"append_kernel", "fill_pages_kernel"}
