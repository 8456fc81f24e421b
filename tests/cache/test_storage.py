import pytest
import torch

from pagedkv.cache import KVCache
from pagedkv.errors import InvalidArgumentError

SHAPE = {"num_layers": 2, "block_size": 3, "num_kv_heads": 2, "head_dim": 8}


def numbered(device, **options):
    """A cache of 4 blocks, where each block of each layer, K and V apart, has its own value."""
    cache = KVCache(num_blocks=4, device=device, **SHAPE, **options)
    for layer in range(2):
        for sign, tensor in zip((1, -1), cache.layer(layer), strict=True):
            values = sign * (torch.arange(4.0) + 4 * layer)
            tensor.copy_(values.view(4, 1, 1, 1).expand(tensor.shape))
    return cache


@pytest.mark.parametrize(
    ("options", "width"),
    [
        ({"dtype": torch.bfloat16}, 32),
        ({"dtype": torch.float8_e4m3fn}, 16),
        ({"dtype": torch.float32, "v_head_dim": 4}, 48),
        ({"dtype": torch.float16, "v_head_dim": 6, "mla": True}, 16),
    ],
)
def test_shapes_and_sizes(device, options, width):
    cache = KVCache(num_blocks=4, device=device, **SHAPE, **options)
    keys, values = cache.layer(1)
    assert keys.shape == (4, 3, 2, 8)
    assert values.shape == (4, 3, 2, options.get("v_head_dim", 8))
    assert keys.dtype == values.dtype == options["dtype"]
    assert not keys.float().any()
    assert KVCache.bytes_per_block(**SHAPE, **options) == 2 * 3 * 2 * width == cache.nbytes / 4


def test_mla_values_are_the_first_512_channels_of_the_keys():
    keys, values = KVCache(2, 2, 4, 1, 576, mla=True).layer(1)
    assert values.shape[-1] == 512
    assert (values.data_ptr(), values.stride()) == (keys.data_ptr(), keys.stride())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_copies_are_made_in_order_in_every_layer(device, dtype):
    with torch.inference_mode():
        cache = numbered(device, dtype=dtype)
    cache.copy_blocks([(0, 1), (1, 2), (3, 0), (3, 3)])
    for layer in range(2):
        keys, values = (tensor.float().cpu() for tensor in cache.layer(layer))
        expected = (torch.tensor([3.0, 0, 0, 3]) + 4 * layer).view(4, 1, 1, 1)
        assert (keys == expected).all()
        assert (values == -expected).all()


@pytest.mark.parametrize("pair", [(0, 4), (-1, 0), (0,), (0, 1.0), 3])
def test_one_bad_copy_refuses_them_all(pair):
    cache = numbered("cpu")
    with pytest.raises(InvalidArgumentError, match="copies"):
        cache.copy_blocks([(0, 1), pair])
    assert (cache.layer(0)[0][1] == 1).all()


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"num_layers": 0}, "num_layers"),
        ({"dtype": torch.int8}, "dtype"),
        ({"dtype": "float16"}, "dtype"),
        ({"device": "gpu"}, "device"),
        ({"mla": True, "v_head_dim": 9}, "v_head_dim"),
    ],
)
def test_bad_options_are_named(options, name):
    with pytest.raises(InvalidArgumentError, match=name):
        KVCache(num_blocks=4, **{**SHAPE, **options})


@pytest.mark.parametrize("layer", [-1, 2])
def test_a_missing_layer_is_refused(layer):
    with pytest.raises(InvalidArgumentError, match="layer"):
        numbered("cpu").layer(layer)


@pytest.mark.parametrize("num_layers", [2, 2**62])
def test_a_cache_that_cannot_fit_is_refused_with_its_size(device, num_layers):
    shape = {**SHAPE, "num_layers": num_layers, "block_size": 1024}
    nbytes = 2**30 * KVCache.bytes_per_block(**shape)
    with pytest.raises(InvalidArgumentError, match=f"num_blocks.* {nbytes:,} bytes"):
        KVCache(num_blocks=2**30, device=device, **shape)
