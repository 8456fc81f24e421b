"""Which cases are measured, and who competes on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch

from bench.kernels import drawn, dropin, ours, peers
from bench.kernels.contestant import Contestant
from pagedkv.tuning import calls
from pagedkv.tuning.cases import Case


@dataclass(frozen=True)
class Suite:
    cases: Sequence[Case]
    contestants: Sequence[Contestant]
    bound: Literal["memory", "arithmetic", "host"]  # decides what is timed and which rate is shown


def decode(heads: tuple[int, int, int], batch_size: int, length: int, **fields: Any) -> Case:
    return Case(*heads, seq_lens=(length,) * batch_size, **fields)


def prefill(
    heads: tuple[int, int, int], batch_size: int, queries: int, keys: int, **fields: Any
) -> Case:
    return decode(heads, batch_size, keys, query_lens=(queries,) * batch_size, **fields)


def mla(num_heads: int, batch_size: int, length: int, *, v_in_k: bool = True) -> Case:
    return decode((num_heads, 1, 576), batch_size, length, v_head_dim=512, v_in_k=v_in_k)


LLAMA = (32, 8, 128)

DECODE = [
    *(decode(LLAMA, 1, length) for length in (1024, 8192, 32768, 131072)),
    decode(LLAMA, 8, 4096),
    decode(LLAMA, 64, 4096),
    decode(LLAMA, 256, 1024),
    Case(*LLAMA, seq_lens=(65536,) + (512,) * 63),
    Case(*LLAMA, seq_lens=tuple(100 + 733 * i % 3900 for i in range(96))),
    decode((8, 1, 128), 32, 8192),
    decode((32, 32, 128), 16, 2048),
    decode((96, 12, 128), 4, 32768, block_size=1),
]
BESIDE = [
    decode(LLAMA, 1, 200),
    decode(LLAMA, 3, 3000),
    decode(LLAMA, 17, 2500),
    decode(LLAMA, 40, 700),
    decode(LLAMA, 512, 200),
    Case(16, 8, 128, seq_lens=tuple(100 + 733 * i % 1900 for i in range(200))),
    decode((28, 4, 128), 12, 6000),
    decode((64, 4, 128), 24, 4096),
    decode((40, 40, 128), 2, 5000),
    decode((32, 8, 64), 1, 4096),
    decode((64, 8, 64), 48, 4096),
    decode((9, 3, 64), 128, 1000),
    decode((8, 4, 256), 2, 8192),
    decode((16, 8, 256), 32, 2048),
]
MLA = [
    *(mla(16, 1, length) for length in (1000, 8000, 32500)),
    *(mla(num_heads, 64, 4096) for num_heads in (16, 128, 4, 8)),
    *(mla(num_heads, 1, 8000) for num_heads in (4, 8)),
    mla(16, 1, 8000, v_in_k=False),
    mla(16, 64, 4096, v_in_k=False),
]
WHOLE_PROMPTS = [
    prefill((32, 32, 64), 4, 1024, 1024, causal=False),
    prefill(LLAMA, 8, 1024, 1024),
    prefill(LLAMA, 2, 4096, 4096),
    prefill(LLAMA, 1, 16384, 16384),
]
PREFILL = [*WHOLE_PROMPTS, prefill(LLAMA, 1, 2048, 16384)]
CHUNK = Case(*LLAMA, seq_lens=(2048,) + (4096,) * 63, query_lens=(2048,) + (1,) * 63)
SHARED = [
    decode(LLAMA, 64, 8192 + 256, num_shared=8192),
    decode((96, 12, 128), 4, 32768, block_size=1, num_shared=32768),
    decode(LLAMA, 8, 4096),
    decode(LLAMA, 64, 4096),
]
FP8 = [
    decode(LLAMA, batch_size, length, kv_dtype=torch.float8_e4m3fn)
    for batch_size, length in [(1, 32768), (8, 4096), (64, 4096), (256, 1024)]
]
DROP_IN_CASES = [
    *(decode(LLAMA, *size) for size in [(1, 1024), (8, 4096), (64, 4096), (1, 32768)]),
    Case(*LLAMA, seq_lens=(65536,) + (512,) * 63),
]

PLANNED = Contestant("pagedkv", "ours", calls.decode)
UNPLANNED = Contestant("no plan", "variant", calls.decode_with)
PLAN = Contestant("plan alone", "variant", ours.update_plan, min_calls=200)
PAGED_PREFILL = Contestant("pagedkv", "ours", calls.prefill)
PORTABLE = Contestant("portable", "variant", ours.portable)
FA3 = Contestant("FA3", "peer", peers.fa3)
FA3_DECODE = [replace(FA3, settings={"num_splits": num_splits}) for num_splits in (0, 1, 32)]
FLASHINFER_DECODE = [
    Contestant("FlashInfer", "peer", peers.flashinfer_decode, {"tensor_cores": tensor_cores})
    for tensor_cores in (True, False)
]
SDPA_FLASH = Contestant("SDPA flash", "peer", peers.sdpa, {"backend": "FLASH_ATTENTION"})
SDPA_CUDNN = Contestant("SDPA cuDNN", "peer", peers.sdpa, {"backend": "CUDNN_ATTENTION"})
SDPA_DECODE = replace(
    SDPA_FLASH, name="SDPA, dense", role="aside", adapt=partial(replace, block_size=None)
)

DECODERS = [PLANNED, UNPLANNED, PLAN, *FA3_DECODE, *FLASHINFER_DECODE, SDPA_DECODE]
PAGED_DECODERS = [PLANNED, *FA3_DECODE, *FLASHINFER_DECODE]
WITH_SINKS = Contestant("with sinks", "variant", ours.with_sinks)
MLA_DECODERS = [
    PLANNED,
    UNPLANNED,
    PORTABLE,
    *FA3_DECODE,
    Contestant("FlashMLA", "peer", peers.flash_mla, adapt=partial(replace, block_size=64)),
    Contestant("FlashInfer", "peer", peers.flashinfer_mla),
]
FLASHINFER_FA2, FLASHINFER_FA3 = (
    Contestant("FlashInfer", "peer", peers.flashinfer_prefill, {"backend": backend})
    for backend in ("fa2", "fa3")
)
PREFILL_PEERS = [FA3, FLASHINFER_FA3]
MIXED_PEERS = [*FA3_DECODE, FLASHINFER_FA2, FLASHINFER_FA3]
SHARING_DECODERS = [
    replace(PLANNED, settings={"share_prefixes": True}),
    replace(PLANNED, name="sharing off", role="variant"),
    replace(PLANNED, name="separate keys", role="variant", adapt=partial(replace, num_shared=0)),
    replace(PLAN, settings={"share_prefixes": True}),
    *FA3_DECODE,
    *FLASHINFER_DECODE,
    Contestant("FlashInfer cascade", "peer", peers.flashinfer_cascade),
]
FP8_DECODERS = [
    PLANNED,
    replace(PLANNED, name="bf16 cache", role="variant", adapt=partial(replace, kv_dtype=None)),
    # FA3 rounds the queries and the softmax weights to fp8 too.
    *(replace(each, tolerance=0.15) for each in FA3_DECODE),
    *FLASHINFER_DECODE,
]
APART = Contestant("apart", "variant", ours.chunk_and_decode_apart)
ONE_QUERY = Contestant(
    "one query", "variant", calls.decode, adapt=partial(replace, query_lens=None)
)
DROP_IN = Contestant("drop-in", "ours", dropin.decode)
DROP_IN_VARLEN = replace(DROP_IN, prepare=dropin.varlen)
DROP_IN_DECODERS = [
    DROP_IN,
    replace(UNPLANNED, name="paged_decode"),
    replace(PLANNED, name="with a plan", role="variant"),
    *FA3_DECODE,
]
DROP_IN_APPENDERS = [
    replace(DROP_IN, prepare=dropin.append_and_decode),
    Contestant("write_kv, paged_decode", "variant", dropin.write_and_decode),
]
DROP_IN_PREFILLERS = [
    DROP_IN_VARLEN,
    replace(DROP_IN_VARLEN, name="packed", role="variant", adapt=partial(replace, block_size=None)),
    replace(PAGED_PREFILL, name="paged_prefill", role="variant"),
    FA3,
]

SUITES = {
    "decode": Suite(DECODE, DECODERS, "memory"),
    "beside": Suite(BESIDE, DECODERS, "memory"),
    "drawn/tuning": Suite(drawn.decodes(seed=0), PAGED_DECODERS, "memory"),
    "drawn/held-out": Suite(drawn.decodes(seed=7), PAGED_DECODERS, "memory"),
    "mla": Suite(MLA, MLA_DECODERS, "memory"),
    "prefill/128": Suite(
        [replace(case, block_size=128) for case in PREFILL],
        [PAGED_PREFILL, *PREFILL_PEERS],
        "arithmetic",
    ),
    "prefill/16": Suite(PREFILL, [PAGED_PREFILL, PORTABLE, *PREFILL_PEERS], "arithmetic"),
    "prefill/dense": Suite(
        [replace(case, block_size=None) for case in WHOLE_PROMPTS],
        [Contestant("pagedkv", "ours", ours.fmha), SDPA_FLASH, SDPA_CUDNN],
        "arithmetic",
    ),
    "mixed/chunk": Suite(
        [CHUNK, replace(CHUNK, block_size=128)], [PAGED_PREFILL, APART, *MIXED_PEERS], "memory"
    ),
    "mixed/short": Suite(
        [prefill(LLAMA, *size, 8192) for size in [(32, 2), (32, 4), (32, 8), (1, 4)]],
        [PAGED_PREFILL, ONE_QUERY, *MIXED_PEERS],
        "memory",
    ),
    "shared": Suite(SHARED, SHARING_DECODERS, "memory"),
    "fp8": Suite(FP8, FP8_DECODERS, "memory"),
    "sinks/decode": Suite(DROP_IN_CASES, [PLANNED, WITH_SINKS], "memory"),
    "sinks/prefill": Suite(PREFILL, [PAGED_PREFILL, WITH_SINKS], "arithmetic"),
    "dropin/decode": Suite(DROP_IN_CASES, DROP_IN_DECODERS, "memory"),
    "dropin/append": Suite(DROP_IN_CASES[:3], DROP_IN_APPENDERS, "memory"),
    "dropin/varlen": Suite(WHOLE_PROMPTS[1:3], DROP_IN_PREFILLERS, "arithmetic"),
    "overhead/decode": Suite(
        [decode(LLAMA, 1, 1024)],
        [PLANNED, UNPLANNED, replace(DROP_IN, role="variant"), PLAN, FA3, *FLASHINFER_DECODE],
        "host",
    ),
    "overhead/prefill": Suite(
        [prefill(LLAMA, 1, 128, 128), Case(*LLAMA, seq_lens=(2048, 128), query_lens=(1, 128))],
        [PAGED_PREFILL, FA3, FLASHINFER_FA2],
        "host",
    ),
}


def select(
    suites: Sequence[str] = (), *, cases: Sequence[str] = (), contestants: Sequence[str] = ()
) -> dict[str, Suite]:
    """The suites with only the cases and contestants whose names contain one of the patterns.

    "prefill" names all of "prefill/...". No pattern selects everything. Patterns ignore spaces and
    capitals, and the contestant patterns "ours" and "peers" name whole sides.
    """
    known = {*SUITES, *(name.split("/")[0] for name in SUITES)}
    if unknown := set(suites) - known:
        raise ValueError(f"unknown suites {sorted(unknown)}: choose from {', '.join(SUITES)}")
    chosen = {}
    for name, suite in SUITES.items():
        if suites and not {name, name.split("/")[0]} & set(suites):
            continue
        kept_cases = [case for case in suite.cases if _matches(case.name, cases)]
        kept_contestants = [
            contestant
            for contestant in suite.contestants
            if _matches(contestant.name, contestants)
            or ("ours" if contestant.is_ours else "peers") in contestants
        ]
        if kept_cases and kept_contestants:
            chosen[name] = Suite(kept_cases, kept_contestants, suite.bound)
    if not chosen:
        raise ValueError("no case and contestant match")
    return chosen


def _matches(name: str, patterns: Sequence[str]) -> bool:
    def squeezed(text: str) -> str:
        return text.replace(" ", "").lower()

    return not patterns or any(squeezed(pattern) in squeezed(name) for pattern in patterns)
