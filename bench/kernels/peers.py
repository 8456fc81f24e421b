"""Other libraries as contestants. Each plans outside the timing, and is imported on first use."""

import functools
import importlib
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.kernels.contestant import Attend, UnsupportedError, require
from bench.kernels.ours import dense_queries
from pagedkv.tuning.inputs import Inputs

FA3_MIN_UNSPLIT_ROWS = 64  # fewer leave most of the card idle, and only prolong the benchmark
FLASHINFER_WORKSPACE_BYTES = 512 * 2**20
FLASHINFER_CUDA_CORE_GROUPS = (1, 2, 3, 4, 6, 8)  # the GQA ratios that it has kernels for


def fa3(inputs: Inputs, *, num_splits: int = 0) -> Attend:
    """FlashAttention-3 as vLLM ships it. `num_splits` is a bound, and 0 lets it choose."""
    library = _load("vllm.vllm_flash_attn")
    case = inputs.case
    require(case.v_in_k or case.head_dim <= 256, "MLA only with V in K")
    rows_in_parallel = case.num_kv_heads * sum(case.seq_lens) / max(case.seq_lens)
    require(num_splits != 1 or rows_in_parallel >= FA3_MIN_UNSPLIT_ROWS, "too few rows unsplit")
    q = inputs.q.to(case.cache_dtype)  # its fp8 kernels take the queries in fp8 too
    # For MLA it takes the rotary part as Q and K, and multiplies the rest of Q with V.
    latent = case.value_dim if case.v_in_k else 0
    common = {
        "max_seqlen_q": max(queries for queries, _ in case.rows),
        "max_seqlen_k": max(case.seq_lens),
        "cu_seqlens_q": inputs.query_starts,
        "causal": case.causal and case.query_lens is not None,  # decode is faster without the flag
        "num_splits": num_splits,
    }
    schedule = library.get_scheduler_metadata(
        batch_size=case.batch_size,
        num_heads_q=case.num_heads,
        num_heads_kv=case.num_kv_heads,
        headdim=case.head_dim - latent,
        headdim_v=case.value_dim,
        cache_seqlens=inputs.seq_lens,
        qkv_dtype=case.cache_dtype,
        page_size=case.block_size,
        **common,
    )
    attend = functools.partial(
        library.flash_attn_varlen_func,
        q[..., latent:].contiguous(),
        q_v=q[..., :latent].contiguous() if latent else None,
        seqused_k=inputs.seq_lens,
        block_table=inputs.block_tables,
        softmax_scale=case.head_dim**-0.5,
        scheduler_metadata=schedule,
        fa_version=3,
        **common,
    )
    return (lambda k, v: attend(k[..., latent:], v)) if latent else attend


def flash_mla(inputs: Inputs) -> Attend:
    library = _load("vllm.third_party.flashmla.flash_mla_interface")
    require(inputs.case.v_in_k, "MLA only with V in K")
    schedule, _ = library.get_mla_metadata()  # the first call fills it
    q, rows = inputs.q[:, None], (inputs.block_tables, inputs.seq_lens)
    return lambda k, v: library.flash_mla_with_kvcache(q, k, *rows, v.shape[-1], schedule)[0]


def flashinfer_decode(inputs: Inputs, *, tensor_cores: bool) -> Attend:
    case = inputs.case
    group = case.num_heads // case.num_kv_heads
    require(tensor_cores or group in FLASHINFER_CUDA_CORE_GROUPS, f"no GQA ratio of {group}")
    wrapper = _load("flashinfer").BatchDecodeWithPagedKVCacheWrapper(
        _workspace(), use_tensor_cores=tensor_cores, backend="fa2"
    )
    _plan(wrapper, *_pages(inputs), *_shape(inputs), **_dtypes(inputs))
    return lambda k, v: wrapper.run(inputs.q, (k, v))


def flashinfer_prefill(inputs: Inputs, *, backend: str) -> Attend:
    library = _load("flashinfer")
    wrapper = library.BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend=backend)
    rows = inputs.query_starts, *_pages(inputs)
    _plan(wrapper, *rows, *_shape(inputs), causal=inputs.case.causal, **_dtypes(inputs))
    return lambda k, v: wrapper.run(inputs.q, (k, v))


def flashinfer_mla(inputs: Inputs) -> Attend:
    case, latent = inputs.case, inputs.case.value_dim
    require(case.v_in_k, "MLA only with V in K")
    wrapper = _load("flashinfer").BatchMLAPagedAttentionWrapper(_workspace(), backend="fa3")
    starts, blocks, _ = _pages(inputs)
    _plan(
        wrapper,
        inputs.query_starts,
        starts,
        blocks,
        inputs.seq_lens,
        num_heads=case.num_heads,
        head_dim_ckv=latent,
        head_dim_kpe=case.head_dim - latent,
        page_size=case.block_size,
        causal=False,
        sm_scale=case.head_dim**-0.5,
        **_dtypes(inputs),
    )
    q = inputs.q[..., :latent].contiguous(), inputs.q[..., latent:].contiguous()
    return lambda k, v: wrapper.run(*q, v[:, :, 0], k[:, :, 0, latent:])


def flashinfer_cascade(inputs: Inputs) -> Attend:
    """One level for the shared keys with all queries stacked, and one for each row's own."""
    case = inputs.case
    require(case.num_shared, "nothing is shared")
    levels = [(inputs.query_starts[[0, -1]], *_pages(inputs, lengths=(case.num_shared,)))]
    if case.num_shared < min(case.seq_lens):
        levels.append((inputs.query_starts, *_pages(inputs, first_key=case.num_shared)))
    library = _load("flashinfer")
    wrapper = library.MultiLevelCascadeAttentionWrapper(len(levels), _workspace())
    # It has no argument to choose the kernels, and only those of fa2 split long rows over keys.
    wrapper._batch_prefill_wrappers = [
        library.BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend="fa2") for _ in levels
    ]
    _plan(wrapper, *zip(*levels, strict=True), *_shape(inputs), **_dtypes(inputs))
    return lambda k, v: wrapper.run(inputs.q, (k, v))


def sdpa(inputs: Inputs, *, backend: str) -> Attend:
    case = inputs.case
    require(len(set(case.rows)) == 1, "rows of equal length only")
    queries, keys = case.rows[0]
    require(queries in (1, keys), "its causal mask starts at the first key")
    q, causal = dense_queries(inputs), case.causal and queries > 1

    def attend(k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(
                q, k.transpose(1, 2), v.transpose(1, 2), is_causal=causal, enable_gqa=True
            ).transpose(1, 2)

    return attend


def _load(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(f"does not import: {error}") from error


@functools.cache
def _workspace() -> Tensor:
    return torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def _plan(wrapper: Any, *args: Any, **options: Any) -> None:
    try:
        wrapper.plan(*args, **options)
    except _load("flashinfer.jit.core").MissingJITCacheError as error:
        raise UnsupportedError("not compiled ahead; see --build-peers") from error


def _shape(inputs: Inputs) -> tuple[int, int, int, int | None]:
    case = inputs.case
    return case.num_heads, case.num_kv_heads, case.head_dim, case.block_size


def _dtypes(inputs: Inputs) -> dict[str, torch.dtype]:
    return {"q_data_type": inputs.case.dtype, "kv_data_type": inputs.case.cache_dtype}


def _pages(
    inputs: Inputs, *, lengths: tuple[int, ...] | None = None, first_key: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """FlashInfer's page table: each row's start, the blocks, and the keys in each last block."""
    assert inputs.block_tables is not None
    size, lengths = inputs.caches[0][0].shape[1], lengths or inputs.case.seq_lens
    rows = [
        table[first_key // size : math.ceil(length / size)]
        for table, length in zip(inputs.block_tables, lengths, strict=False)
    ]
    starts = torch.tensor([0, *map(len, rows)]).cumsum(0, dtype=torch.int32)
    in_last = torch.tensor([(length - 1) % size + 1 for length in lengths], dtype=torch.int32)
    return starts, torch.cat(rows), in_last
