"""Which layers form groups, and that none overlaps another of its group."""

import random

import pytest
import torch

from pagedkv.cache import ChunkedWindow, Full, Recurrent, SlidingWindow
from pagedkv.engine.blocks import UniformBlocks, make_blocks
from pagedkv.engine.layout import Layout
from pagedkv.engine.limits import Limits
from pagedkv.engine.model import KVSpec, StateSpec

FULL, WINDOW = KVSpec(8, 4, 64), KVSpec(8, 4, 64, window=1024)
LAYER_BYTES = 2 * 16 * 4 * 64 * 2
CPU = torch.device("cpu")


def lay_out(specs, max_model_len=32_768, dtype=torch.bfloat16):
    return Layout(specs, Limits(16, max_model_len, 4, 64), dtype)


@pytest.mark.parametrize(
    ("specs", "groups", "layers_per_block"),
    [
        ([FULL] * 7, [Full()], 7),
        ([WINDOW] * 7, [SlidingWindow(1024)], 7),
        ([*[WINDOW] * 5, FULL] * 4, [*[SlidingWindow(1024)] * 5, Full()], 4),
        ([*[WINDOW] * 5, FULL] * 10 + [WINDOW] * 2, [*[SlidingWindow(1024)] * 5, Full()], 11),
        ([KVSpec(8, 4, 64, chunk=64), FULL], [ChunkedWindow(64), Full()], 1),
        ([WINDOW, KVSpec(8, 4, 64, shares=0)], [Full()], 1),
        ([WINDOW, KVSpec(8, 4, 64, chunk=2048, shares=0)], [SlidingWindow(2048)], 1),
        ([WINDOW, WINDOW, KVSpec(8, 8, 64)], [SlidingWindow(1024), Full()], 2),
        ([StateSpec(((LAYER_BYTES + 1,),), torch.uint8), FULL], [Full(), Recurrent(2)], 1),
    ],
)
def test_groups(specs, groups, layers_per_block):
    layout = lay_out(specs)
    assert (layout.groups, layout.block_bytes) == (groups, layers_per_block * LAYER_BYTES)


def test_like_layers_have_contiguous_tensors_also_with_a_window_that_never_binds():
    layout = lay_out([WINDOW, FULL], max_model_len=1024)
    blocks = make_blocks(layout, 3, CPU)
    assert layout.groups == [Full()]
    assert isinstance(blocks, UniformBlocks)
    assert blocks.nbytes == 3 * layout.block_bytes
    assert all(cache.is_contiguous() for caches in blocks.layers.values() for cache in caches)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_no_tensor_overlaps_another_of_its_group_or_another_block(dtype):
    for seed in range(10):
        rng = random.Random(seed)
        specs = [
            KVSpec(6, rng.randint(1, 3), rng.randint(1, 9), 5, window=rng.choice([None, 4, 9]))
            for _ in range(8)
        ]
        layout = lay_out(specs, dtype=dtype)
        blocks = make_blocks(layout, layout.num_tables, CPU)
        tensors = [
            cache[layout.places[layer].group]
            for layer, caches in blocks.layers.items()
            for cache in caches
        ]
        for number, tensor in enumerate(tensors, start=1):
            tensor.fill_(number)
        for number, tensor in enumerate(tensors, start=1):
            assert tensor.float().eq(number).all()
            assert tensor.data_ptr() % 16 == 0
