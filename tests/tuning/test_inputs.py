from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from pagedkv.tuning import inputs as inputs_module
from pagedkv.tuning.cases import Case
from pagedkv.tuning.inputs import Inputs

DECODE = Case(32, 8, 128, (4096,) * 64)
MLA = Case(16, 1, 576, (1000,), v_head_dim=512, v_in_k=True)
CHUNK = Case(2, 1, 8, (5, 3), query_lens=(2, 3), v_head_dim=4, block_size=2, dtype=torch.float32)


def test_bytes_count_what_must_be_read_once():
    assert DECODE.num_bytes == 2**30
    assert replace(DECODE, kv_dtype=torch.float8_e4m3fn).num_bytes == 2**29
    assert replace(DECODE, num_shared=4096).num_bytes == 2**24
    assert MLA.num_bytes == 1000 * 576 * 2
    assert replace(MLA, v_in_k=False).num_bytes == 1000 * (576 + 512) * 2


def test_flops_leave_out_the_masked_part():
    per_pair = 2 * 2 * (8 + 4)
    assert CHUNK.num_flops == per_pair * ((4 + 5) + (1 + 2 + 3))
    assert replace(CHUNK, causal=False).num_flops == per_pair * (2 * 5 + 3 * 3)


def test_names():
    assert MLA.name == "16/1/576/512, 1 x 1000, V in K"
    assert CHUNK.name == "2/1/8/4, 1 x 2 of 5 + 1 x 3, page 2"
    assert replace(DECODE, seq_lens=(9, 2, 7, 4)).name == "32/8/128, 4 x 2..9"


def test_rows_share_only_the_shared_blocks():
    inputs = Inputs(Case(2, 1, 8, (13, 9), block_size=4, num_shared=8), "cpu", num_copies=2)
    first, second = inputs.block_tables.tolist()
    assert first[:2] == second[:2]
    assert sorted([*first, second[2]]) == list(range(5))
    assert [k.shape for k, _ in inputs.caches] == [(5, 4, 1, 8)] * 2


def test_mla_values_are_a_view_of_the_keys():
    ((k, v),) = Inputs(replace(MLA, seq_lens=(3,)), "cpu", num_copies=1).caches
    assert (v.data_ptr(), v.stride(), v.shape[-1]) == (k.data_ptr(), k.stride(), 512)


@pytest.mark.parametrize("causal", [True, False])
def test_the_reference_is_attention(causal, monkeypatch):
    monkeypatch.setattr(inputs_module, "REFERENCE_QUERIES", 2)
    case = replace(CHUNK, num_heads=4, num_kv_heads=2, causal=causal)
    inputs = Inputs(case, "cpu", num_copies=1)
    outs = []
    for q, table, keys in zip(inputs.q.split([2, 3]), inputs.block_tables, (5, 3), strict=True):
        k, v = (cache[table].flatten(0, 1)[:keys].transpose(0, 1) for cache in inputs.caches[0])
        mask = torch.ones(len(q), keys, dtype=torch.bool).tril(keys - len(q) if causal else keys)
        out = F.scaled_dot_product_attention(q.transpose(0, 1), k, v, mask, enable_gqa=True)
        outs.append(out.transpose(0, 1))
    assert inputs.error(torch.cat(outs)) < 1e-5
