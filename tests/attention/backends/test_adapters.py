"""The back ends over other libraries: with mocks anywhere, and for real where installed."""

import os
import re
import sys

import pytest
import torch

from pagedkv.attention import (
    available_backends,
    backends,
    fmha,
    merge_states,
    paged_decode,
    paged_prefill,
    write_kv,
)
from pagedkv.attention.backends import torch_backend
from pagedkv.cli import main
from pagedkv.errors import BackendError
from tests.attention import reference
from tests.attention.backends import mocks
from tests.attention.reference import FP8, assert_close

OPTIONS = [{"scale": 0.05}, {"window": 4, "soft_cap": 3.0}]


def make_batch(device, seq_lens, query_lens=None, **changes):
    """Unused slots are finite, since FlashAttention-3 may read them."""
    sizes = {"dims": (128, 128), "block_size": 256, "dtype": torch.bfloat16} | changes
    batch = reference.make_batch(device, seq_lens, query_lens, **sizes)
    if batch.k_cache.dtype != FP8:
        batch.k_cache.nan_to_num_(50)
        batch.v_cache.nan_to_num_(50)
    return batch


def skip_if_not_compiled(library, options):
    is_real = library.backend == "flashinfer" and library.device.type == "cuda"
    if is_real and "window" in options and os.environ.get("FLASHINFER_DISABLE_JIT"):
        pytest.skip("FlashInfer may not compile its windowed kernel")


@pytest.mark.parametrize("block_size", [256, None])
@pytest.mark.parametrize("options", OPTIONS)
def test_decode(library, block_size, options):
    skip_if_not_compiled(library, options)
    batch = make_batch(library.device, [600, 0, 1, 256], block_size=block_size)
    *tensors, seq_lens = batch.decode
    result = paged_decode(
        *tensors, seq_lens.long(), return_lse=True, backend=library.backend, **options
    )
    assert_close(result, batch.expected(**options))


@pytest.mark.parametrize("options", [*OPTIONS, {"causal": False}])
def test_prefill_with_empty_rows_padding_and_a_low_hint(library, options):
    skip_if_not_compiled(library, options)
    batch = make_batch(library.device, [300, 0, 9, 2, 128], [140, 2, 0, 5, 3])
    q = torch.cat([batch.q, batch.q[:3]])
    out, lse = paged_prefill(
        q, *batch.prefill[1:], return_lse=True, backend=library.backend, max_query_len=1, **options
    )
    assert_close((out[:-3], lse[:-3]), batch.expected(**options))
    assert not out[-3:].any()
    assert lse[-3:].isneginf().all()


def test_prefill_of_one_token_in_two_rows(library):
    batch = make_batch(library.device, [5, 7], [0, 1])
    result = paged_prefill(*batch.prefill, return_lse=True, backend=library.backend)
    assert_close(result, batch.expected())


@pytest.mark.parametrize("causal", [False, True])
def test_fmha_into_a_given_tensor(library, causal):
    batch = make_batch(library.device, [19, 19], [3, 3])
    q = batch.q.unflatten(0, (2, 3)).transpose(1, 2).contiguous()
    k, v = (torch.stack(x).transpose(1, 2).contiguous() for x in zip(*batch.rows, strict=True))
    out = torch.empty_like(q)
    _, lse = fmha(q, k, v, causal=causal, return_lse=True, out=out, backend=library.backend)
    result = [x.transpose(1, 2).flatten(0, 1) for x in (out, lse)]
    assert_close(result, batch.expected(causal=causal))


@pytest.mark.parametrize(
    ("sizes", "options", "cause"),
    [
        ({"dtype": torch.float32}, {}, "float32"),
        ({"kv_dtype": FP8}, {}, "float8"),
        ({"dims": (128, 64)}, {}, "one head size"),
        ({"dims": (512, 512)}, {}, "512"),
        ({"dims": (20, 20)}, {}, "aligned"),
        ({}, {"k_scale": 2.0}, "k_scale"),
        ({}, {"sinks": torch.ones(4)}, "sinks"),
        ({}, {"alibi_slopes": torch.ones(4)}, "alibi_slopes"),
        ({}, {"scale": 0.0}, "scale"),
        ({}, {"batch_invariant": True}, "batch_invariant"),
    ],
)
@pytest.mark.parametrize("name", ["vllm", "flashinfer"])
def test_an_unsuitable_call_gets_the_cause_and_the_cure(install, name, sizes, options, cause):
    backend, device = install(name)
    options = {key: x.to(device) if torch.is_tensor(x) else x for key, x in options.items()}
    with pytest.raises(BackendError, match=f"{backend}.*{cause}.*'triton'"):
        paged_decode(*make_batch(device, [3], **sizes).decode, backend=backend, **options)


@pytest.mark.parametrize("name", ["fa2", "flashinfer"])
def test_what_the_libraries_lack_is_refused(install, name):
    backend, x = install(name).backend, torch.ones(1, 1, 1, 128).half()
    with pytest.raises(BackendError, match="write_kv"):
        write_kv(x[0], x[0], x, x, torch.tensor([0]), backend=backend)
    with pytest.raises(BackendError, match="merge_states"):
        merge_states(x, x[..., 0].float(), backend=backend)
    with pytest.raises(BackendError, match="query_offset"):
        fmha(x, x, x, causal=True, query_offset=-1, backend=backend)
    with pytest.raises(BackendError, match="num_splits"):
        paged_decode(x[0], x, x, None, torch.tensor([1]), num_splits=200, backend=backend)


def test_fa2_says_that_it_needs_large_blocks(install):
    backend, device = install("fa2")
    batch = make_batch(device, [3], block_size=16)
    for operator, inputs in [(paged_decode, batch.decode), (paged_prefill, batch.prefill)]:
        with pytest.raises(BackendError, match="block_size that is a multiple of 256, not 16"):
            operator(*inputs, backend=backend)


@pytest.mark.parametrize(
    ("installed", "capability", "version"),
    [
        (["fa2", "vllm", "fa3"], 90, "FlashAttention-3 3.0.0b1"),
        (["fa2", "vllm"], 90, "FlashAttention-3 from vLLM 0.22.0"),
        (["fa2", "vllm", "fa3"], 80, "FlashAttention-2 2.8.3"),
    ],
)
def test_the_best_variant_for_the_card_is_chosen(install, installed, capability, version):
    install(*installed, capability=capability)
    info = available_backends()["flash_attn"]
    assert (info.available, info.version, info.exact) == (True, version, True)


@pytest.mark.parametrize("backend", ["flash_attn", "flashinfer"])
@pytest.mark.parametrize(
    ("capability", "reason"), [(90, "does not import.*pip install"), (75, "8.0.*default back end")]
)
def test_a_missing_library_or_card_gets_the_cause_and_the_cure(
    install, backend, capability, reason
):
    install(capability=capability)
    info = available_backends()[backend]
    assert (info.available, info.version) == (False, None)
    assert re.search(reason, info.reason)
    with pytest.raises(BackendError, match=reason):
        paged_decode(*make_batch("cpu", [3]).decode, backend=backend)


def test_a_library_that_breaks_on_import_is_only_unavailable(install, monkeypatch, tmp_path):
    install()
    (tmp_path / "flashinfer.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flashinfer")
    assert "undefined symbol" in available_backends()["flashinfer"].reason


@pytest.mark.parametrize("name", ["fa2", "flashinfer"])
def test_an_untested_version_warns_once(install, name):
    backend, device = install(name, version="0.60.1")
    with pytest.warns(UserWarning, match="0.60.1") as caught:  # noqa: PT031
        for _ in range(2):
            paged_decode(*make_batch(device, [3]).decode, backend=backend)
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:pagedkv is tested with")
def test_the_engine_gives_the_same_tokens_with_flash_attn(library):
    from pagedkv import LLM, SamplingParams

    if library.backend != "flash_attn":
        pytest.skip("only flash_attn is meant for the engine")
    prompts, results = ["a paged cache " * 20, "hi"], []
    for backend in ("torch", "flash_attn"):
        llm = LLM(
            "toy", device=library.device.type, dtype="float16", attention_backend=backend,
            block_size=256, num_blocks=4, max_model_len=512, max_num_batched_tokens=128,
            max_num_seqs=4,
        )  # fmt: skip
        outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=4), use_tqdm=False)
        results.append([output.outputs[0].token_ids for output in outputs])
    assert results[0] == results[1]


def test_the_engine_refuses_an_unsuitable_back_end_when_it_starts(install):
    from pagedkv import LLM

    install("fa2")
    with pytest.raises(BackendError, match="multiple of 256"):
        LLM("toy", device="cpu", dtype="float16", attention_backend="flash_attn", num_blocks=4)


def test_info_checks_every_available_back_end(capsys):
    assert main(["info", "--check"]) == 0
    available = sum(info.available for info in available_backends().values())
    assert capsys.readouterr().out.count(": ok, relative error") == 3 * available


def test_info_reports_a_wrong_and_a_failing_back_end(install, monkeypatch, capsys):
    def crash(*args, **options):
        raise RuntimeError("no kernel image")

    install("flashinfer")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delitem(backends._MODULES, "triton")
    monkeypatch.setattr(mocks.PagedPrefillWrapper, "run", crash)
    monkeypatch.setattr(torch_backend, "decode", lambda call, splitting: call.out.zero_())
    assert main(["info", "--check"]) == 1
    out = capsys.readouterr().out
    assert "paged_decode: FAILED, relative error 1\n" in out
    assert "paged_prefill: ok" in out
    assert "fmha: FAILED, RuntimeError: no kernel image" in out
