"""Numbers and pairs that come from numpy or from tensors."""

from collections import deque

import numpy as np
import pytest
import torch

from pagedkv.attention.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from pagedkv.errors import InvalidArgumentError
from tests.attention.flash_attn import definition
from tests.attention.flash_attn.definition import assert_same, random

NUMBERS = {
    "numpy scalar": lambda x: np.int32(x) if isinstance(x, int) else np.float32(x),
    "0-d array": np.array,
    "array": lambda x: np.array([x]),
    "0-d tensor": torch.tensor,
    "tensor": lambda x: torch.tensor([x]),
}


def inputs(device):
    like = torch.empty(0, device=device)
    return random(like, 2, 3, 4, 32), *random(like, 2, 2, 9, 2, 32)


@pytest.mark.parametrize("form", [torch.tensor, np.array, list, deque])
def test_a_window_in_any_form(device, form):
    q, k, v = inputs(device)
    expected = definition.batched(q, zip(k, v, strict=True), window_size=(3, 1))
    assert_same(
        flash_attn_func(q, k, v, window_size=form((3, 1)), return_attn_probs=True), expected
    )


@pytest.mark.parametrize("form", NUMBERS.values(), ids=NUMBERS)
def test_numbers_in_any_form(device, form):
    q, k, v = inputs(device)
    plain = {"softmax_scale": 0.25, "softcap": 2, "window_size": (3, -1)}
    given = {"softmax_scale": form(0.25), "softcap": form(2), "window_size": (form(3), form(-1))}
    result = flash_attn_with_kvcache(
        q, k, v, causal=form(True), num_splits=form(2), return_softmax_lse=True, **given
    )
    assert_same(result, definition.batched(q, zip(k, v, strict=True), causal=True, **plain))
    starts = torch.tensor([[0, 3], [0, 9]], device=device)
    result = flash_attn_varlen_func(
        q[0], k[0], v[0], *starts, form(3), form(9), form(0.0), return_attn_probs=True, **given
    )
    assert_same(result, definition.attention(q[0], k[0], v[0], **plain))


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("form", [np.int64, np.array, torch.tensor])
def test_one_cache_length_in_any_form(device, form):
    q, k, v = inputs(device)
    result = flash_attn_with_kvcache(q, k, v, cache_seqlens=form(5), return_softmax_lse=True)
    assert_same(result, definition.batched(q, zip(k[:, :5], v[:, :5], strict=True)))


def test_a_compiled_call_reads_the_values_each_time():
    q, k, v = inputs("cpu")
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_func, backend="aot_eager")
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for window, scale in [((3, 1), 0.25), ((-1, 0), 0.5)]:
            given = {"window_size": torch.tensor(window), "softmax_scale": np.float32(scale)}
            rows = zip(k, v, strict=True)
            expected = definition.batched(q, rows, softmax_scale=scale, window_size=window)
            assert_same(compiled(q, k, v, return_attn_probs=True, **given), expected)
    torch.compiler.reset()


@pytest.mark.gpu
def test_a_gpu_tensor_is_read_unless_a_graph_is_being_captured(device):
    (q, k, v), window = inputs(device), torch.tensor([3, 1], device=device)
    expected = flash_attn_func(q, k, v, window_size=(3, 1))
    assert torch.equal(flash_attn_func(q, k, v, window_size=window), expected)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        flash_attn_func(q, k, v, window_size=(3, 1))
        with pytest.raises(InvalidArgumentError, match="window_size is on a GPU"):
            flash_attn_func(q, k, v, window_size=window)
