"""Signatures, refusals, and the settings of a host program."""

import inspect

import numpy as np
import pytest
import torch

from pagedkv.attention import flash_attn
from pagedkv.errors import InvalidArgumentError
from tests.attention.backends.mocks import FlashAttention2
from tests.attention.flash_attn.definition import angles, random
from tests.offline import compiled_kernels

KVCACHE, VARLEN, DENSE = "flash_attn_with_kvcache", "flash_attn_varlen_func", "flash_attn_func"
QKV, KV = "flash_attn_qkvpacked_func", "flash_attn_kvpacked_func"
VARLEN_QKV, VARLEN_KV = "flash_attn_varlen_qkvpacked_func", "flash_attn_varlen_kvpacked_func"


def arguments(name, device="cpu", dtype=torch.float32):
    """A valid call."""
    like = torch.empty(0, device=device, dtype=dtype)
    q, (k, v) = random(like, 2, 3, 4, 32), random(like, 2, 2, 3, 2, 32)
    if "packed" in name:
        given = arguments(VARLEN if "varlen" in name else DENSE, device, dtype)
        q, k, v = (given.pop(part) for part in "qkv")
        if "qkv" not in name:
            return given | {"q": q, "kv": torch.stack([k, v], -3)}
        rows = {"cu_seqlens": given["cu_seqlens_q"], "max_seqlen": 4} if given else {}
        return rows | {"qkv": torch.stack([q[..., :2, :], k, v], -3)}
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


def parameters(library, name):
    found = inspect.signature(getattr(library, name)).parameters.values()
    return [(each.name, each.kind, each.default) for each in found]


@pytest.mark.parametrize("name", [KVCACHE, VARLEN, DENSE])
def test_the_signature_is_flash_attns(name):
    added = [("seqused_k", inspect.Parameter.KEYWORD_ONLY, None)] if name == VARLEN else []
    assert parameters(flash_attn, name) == parameters(FlashAttention2(), name) + added


@pytest.mark.parametrize(
    ("name", "required"),
    [
        (QKV, "qkv"),
        (KV, "q kv"),
        (VARLEN_QKV, "qkv cu_seqlens max_seqlen"),
        (VARLEN_KV, "q kv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"),
    ],
)
def test_a_packed_variant_has_the_options_of_the_dense_function(name, required):
    q, _, _, *options = parameters(FlashAttention2(), DENSE)
    assert parameters(flash_attn, name) == [(each, *q[1:]) for each in required.split()] + options


PAGED = dict.fromkeys("kv", torch.ones(2, 4, 2, 32)) | {"block_table": torch.tensor([[0], [1]])}
BAD = [
    *((name, {"alibi_slopes": torch.ones(5)}, "alibi_slopes") for name in flash_attn.__all__),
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
    (KVCACHE, {"num_splits": torch.tensor(1000)}, "num_splits"),
    (KVCACHE, {"num_splits": np.array(2.0)}, "num_splits"),
    (KVCACHE, {"cache_seqlens": np.array([6])}, "cache_seqlens"),
    (KVCACHE, {"cache_seqlens": torch.tensor(2.0)}, "cache_seqlens"),
    (KVCACHE, {"cache_seqlens": torch.tensor(6)}, r"lens\[0\]"),
    (DENSE, {"window_size": torch.tensor([1, 2, 3])}, "window_size must be a pair"),
    (DENSE, {"window_size": torch.tensor(1)}, "window_size must be a pair"),
    (DENSE, {"window_size": range(3)}, "window_size must be a pair"),
    (DENSE, {"window_size": b"12"}, "window_size must be a pair"),
    (DENSE, {"window_size": np.array([1.5, 0])}, "each side of window_size"),
    (DENSE, {"window_size": torch.tensor([True, False])}, "each side of window_size"),
    (DENSE, {"softmax_scale": torch.ones(2)}, "softmax_scale"),
    (DENSE, {"softmax_scale": torch.tensor(1j)}, "softmax_scale"),
    (DENSE, {"softcap": torch.tensor(torch.inf)}, "softcap"),
    (DENSE, {"softcap": torch.ones(1, device="meta")}, "softcap is a meta tensor"),
    (DENSE, {"dropout_p": torch.tensor(0.1)}, "dropout_p must be 0"),
    (VARLEN, {"max_seqlen_q": np.array(-1)}, "max_seqlen_q"),
    (VARLEN, {"seqused_k": [2, 4]}, "seqused_k must be a tensor"),
    (VARLEN, {"seqused_k": torch.ones(2)}, "seqused_k must be torch.int32"),
    (VARLEN, {"seqused_k": torch.tensor([1])}, "seqused_k must have shape"),
    (VARLEN, {"seqused_k": torch.tensor([3, 4])}, r"seqused_k\[0\] is 3, outside 0 to 2"),
    (VARLEN, {"seqused_k": torch.tensor([2, -1])}, r"seqused_k\[1\] is -1"),
    (VARLEN, {"seqused_k": torch.tensor([2, 4]), "cu_seqlens_k": None}, "None only with"),
    (VARLEN, PAGED | {"cu_seqlens_k": None}, "None only with"),
    (VARLEN, PAGED | {"seqused_k": torch.tensor([2, 5])}, r"seqused_k\[1\] is 5, outside 0 to 4"),
    (VARLEN, PAGED | {"seqused_k": torch.tensor([2, 4]), "cu_seqlens_k": [0]}, "cu_seqlens_k"),
    *((name, {"dropout_p": 0.1}, "dropout_p") for name in (QKV, KV, VARLEN_QKV, VARLEN_KV)),
    (QKV, {"qkv": None}, "qkv must be a tensor"),
    (QKV, {"qkv": torch.ones(2, 3, 2, 2, 32)}, r"qkv must have shape \[2, 3, 3, 2, 32\]"),
    (KV, {"q": None}, "q must be a tensor"),
    (KV, {"kv": torch.ones(1, 3, 2, 2, 32)}, "kv must have shape"),
    (KV, {"kv": torch.ones(2, 3, 2, 2, 32).half()}, "kv must be torch.float32"),
    (VARLEN_KV, {"kv": torch.ones(6, 2, 32)}, r"kv must have shape \[tokens, 2, "),
    (VARLEN_KV, {"kv": torch.ones(6, 2, 2, 16)}, "but kv has 16"),
    (VARLEN_QKV, {"cu_seqlens": torch.zeros(0).int()}, "cu_seqlens must"),
    (VARLEN_QKV, {"max_seqlen": -1}, "max_seqlen must"),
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
    (values,) = given.keys() & {"v", "kv", "qkv"}
    given[values] = given[values].clone().requires_grad_()
    with pytest.raises(InvalidArgumentError, match=f"^{values} requires a gradient"):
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


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (KVCACHE, {"cache_seqlens": torch.tensor(2)}),
        (VARLEN, {"seqused_k": torch.tensor([1, 3]), "max_seqlen_q": np.int64(4)}),
        (VARLEN, PAGED | {"seqused_k": torch.tensor([0, 3]), "cu_seqlens_k": None}),
    ],
)
def test_lengths_are_traced_without_being_read(name, changes):
    function = getattr(flash_attn, name)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    expected = function(**arguments(name) | changes)
    torch.testing.assert_close(compiled(**arguments(name) | changes), expected)


def test_a_traced_seqused_k_is_cut_to_the_packed_row():
    """A tracer cannot refuse it, and nor can a GPU."""
    given, function = arguments(VARLEN), flash_attn.flash_attn_varlen_func
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    expected = function(**given, seqused_k=torch.tensor([2, 0]))
    torch.testing.assert_close(compiled(**given, seqused_k=torch.tensor([50, -1])), expected)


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
