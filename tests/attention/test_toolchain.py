"""A host that cannot build Triton's C extension is told what it lacks."""

import sysconfig
import threading

import pytest
import torch

from pagedkv.errors import BackendError
from pagedkv.gpu import runtime, toolchain

build = pytest.importorskip("triton.runtime.build")


class Kernel:
    def __init__(self, run):
        self.run = run

    def __getitem__(self, grid):
        return lambda **options: self.run()


def launch(run):
    runtime.launch(Kernel(run), (1,), torch.device("cpu"))


@pytest.fixture
def build_extension(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    return lambda: build.compile_module_from_src("#include <Python.h>", "extension")


def test_no_compiler(build_extension, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BackendError, match="needs a C compiler: install gcc"):
        launch(build_extension)


def test_a_compiler_that_is_not_there(build_extension, monkeypatch):
    monkeypatch.setenv("CC", "gcc-99")
    with pytest.raises(BackendError, match="CC names 'gcc-99'"):
        launch(build_extension)


def test_no_headers(build_extension, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "false")  # a program that fails, as the compiler would
    monkeypatch.setattr(sysconfig, "get_path", lambda *args: str(tmp_path))
    with pytest.raises(BackendError, match=r"Python's headers.*apt install python3\.\d+-dev"):
        launch(build_extension)


def test_other_errors_are_not_blamed_on_the_host(monkeypatch):
    monkeypatch.setenv("CC", "gcc-99")
    assert toolchain.what_is_missing()
    with pytest.raises(ZeroDivisionError):
        launch(lambda: 1 / 0)


def test_tritons_hash_is_ready_before_a_launch_asks_for_it():
    cache = pytest.importorskip("triton.runtime.cache")
    cache.triton_key.cache_clear()
    before = set(threading.enumerate())
    toolchain.hash_ahead()
    for thread in set(threading.enumerate()) - before:
        thread.join()
    assert cache.triton_key.cache_info().currsize == 1
