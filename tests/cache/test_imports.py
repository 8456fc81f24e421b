from tests.test_layout import run_without


def test_a_star_import_without_torch_gives_the_rest():
    program = "from pagedkv.cache import *\nassert BlockAllocator(4).allocate(2) == [0, 1]"
    run_without(["torch"], program)


def test_a_star_import_with_torch_gives_the_tensors_too():
    names = {}
    exec("from pagedkv.cache import *", names)
    assert names["KVCache"](1, 2, 4, 1, 8).layer(0)[0].shape == (2, 4, 1, 8)
