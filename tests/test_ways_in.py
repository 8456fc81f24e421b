"""What the pages on fitting pagedkv into another program say is true."""

import re
from pathlib import Path

import pytest
import torch

from pagedkv.attention import paged_decode
from tests.attention.reference import assert_close, make_batch

DOCS = Path(__file__).parents[1] / "docs"


def programs(page):
    text = (DOCS / page).read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL)


@pytest.mark.parametrize(
    ("page", "word"),
    [
        ("flash-attn.md", "flash_attn_with_kvcache"),
        ("kernels.md", "available_backends"),
        ("models.md", "class Tiny"),
        ("speculation.md", "num_accepted_tokens"),
        ("engine.md", "asyncio"),
        ("deterministic.md", "alone"),
    ],
)
def test_the_page_runs(page, word):
    [program] = [each for each in programs(page) if word in each]
    exec(program, {})


def test_the_servers_page_runs(monkeypatch):
    from tests.server.live import serve

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (client, host), names = programs("server.md"), {}
    assert "127.0.0.1:8000" in client
    with serve("toy") as live:
        exec(client.replace("127.0.0.1:8000", f"127.0.0.1:{live.port}"), names)
        names["client"].close()
    assert names["chunk"].choices[0].finish_reason
    exec(host, names)
    names["engine"].shutdown()


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("layout", ["blocks first", "heads first", "tokens", "not paged"])
def test_another_engines_cache_passes_as_a_view(device, backend, layout):
    if backend == "triton":
        pytest.importorskip("triton")
    block_size = {"tokens": 1, "not paged": None}.get(layout, 16)
    batch = make_batch(device, [37, 5], block_size=block_size)
    q, *caches, tables, seq_lens = batch.decode
    if layout == "blocks first":
        caches = torch.stack(caches, dim=1).unbind(1)
    elif layout == "tokens":
        caches = [cache.flatten(0, 1)[:, None] for cache in caches]
    else:
        caches = [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in caches]
    result = paged_decode(q, *caches, tables, seq_lens, return_lse=True, backend=backend)
    assert_close(result, batch.expected())
