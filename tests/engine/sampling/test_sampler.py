"""The sampler against a float64 statement of each option, and the kernels against `reference`."""

import math
from collections import Counter

import pytest
import torch

from pagedkv.engine.sampling import SamplingParams, layout, reference
from pagedkv.engine.sampling.rows import RowSetup
from pagedkv.engine.sampling.sampler import Sampler
from pagedkv.errors import InvalidArgumentError
from tests.offline import PORTABLE, compiled_kernels

VOCAB = 2 * layout.TILE + 77
PEAKS = [3, 700, 2047, 2048, 3000, 4096, 4100, VOCAB - 1]
PROMPT = [3, 3, 2048, 9]
OUTPUT = [700, 700, 700, 2048, VOCAB - 1]
ENDINGS = {3000, 4100}
OPTIONS = [
    {},
    {"temperature": 0.6},
    {"temperature": 2.0},
    {"top_k": 2},
    {"top_k": 5, "temperature": 1.5},
    {"top_k": 300, "temperature": 3.0},
    {"top_p": 0.6},
    {"top_p": 0.95},
    {"min_p": 0.2},
    {"top_k": 6, "top_p": 0.7},
    {"min_p": 0.05, "top_p": 0.8},
    {"repetition_penalty": 1.3},
    {"presence_penalty": 1.0, "frequency_penalty": -0.4},
    {"logit_bias": {5: 9.0, 3: -math.inf, 4096: -1.0}},
    {"min_tokens": 7},
    {"min_tokens": 6, "top_k": 4, "min_p": 0.1, "repetition_penalty": 0.9, "logit_bias": {9: 6}},
    {"temperature": 0},
    {"temperature": 0, "frequency_penalty": 2.0},
]


@pytest.fixture(params=["torch", "triton"])
def use_triton(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param == "triton"


def setup(row, *, seed=0, index=0, output=OUTPUT, **options):
    return RowSetup(
        row, SamplingParams(**options), seed, index, PROMPT + output, len(PROMPT), ENDINGS
    )


def start(setups, device, use_triton, *, num_rows=None, vocab=VOCAB):
    sampler = Sampler(num_rows or len(setups), vocab, device=device, use_triton=use_triton)
    sampler.admit(setups)
    return sampler


def sample(sampler, logits, rows, device):
    logits = logits.to(device).expand(len(rows), -1)
    return sampler.sample(logits, torch.tensor(list(rows), device=device)).tolist()


def peaked_logits(seed=0):
    """A few likely tokens at the edges of tiles, over a tail that holds some of the mass."""
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(VOCAB, generator=generator) - 1
    logits[PEAKS] = 7 + 0.7 * torch.randn(len(PEAKS), generator=generator)
    return logits


def expected_probabilities(logits, params):
    logits = logits.double().clone()
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    if len(OUTPUT) < params.min_tokens:
        logits[list(ENDINGS)] = -math.inf
    for token in {*PROMPT, *OUTPUT}:
        logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token, count in Counter(OUTPUT).items():
        logits[token] -= params.presence_penalty + count * params.frequency_penalty
    if params.temperature == 0:
        return (logits == logits.max()).double()
    weights, order = (logits / params.temperature).softmax(0).sort(descending=True)
    weights[weights < params.min_p * weights[0]] = 0
    if params.top_k > 0:
        weights[params.top_k :] = 0
    weights[weights.cumsum(0) - weights >= params.top_p * weights.sum()] = 0
    return torch.zeros_like(weights).scatter(0, order, weights / weights.sum())


def assert_distributed(tokens, probabilities):
    """A chi-squared test at 1e-5, with the rare tokens of each 256 pooled."""
    counts = torch.bincount(torch.tensor(tokens), minlength=len(probabilities)).double()
    assert counts[probabilities == 0].sum() == 0
    expected = probabilities * len(tokens)
    ids = torch.arange(len(counts))
    bins = torch.where(expected >= 5, ids, len(ids) + ids // 256)
    counts, expected = bins.bincount(counts), bins.bincount(expected)
    bins = torch.where(expected >= 5, torch.arange(len(counts)), expected.argmax())
    counts, expected = bins.bincount(counts), bins.bincount(expected)
    statistic = ((counts - expected) ** 2 / expected)[expected > 0].sum()
    freedom = ((expected > 0).sum() - 1).clamp(min=1)
    assert torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-5


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_distribution(options, device):
    count = 8000 if device.type == "cuda" else 600
    sampler = start([setup(row, seed=row, **options) for row in range(count)], device, None)
    logits = peaked_logits()
    tokens = sample(sampler, logits, range(count), device)
    assert_distributed(tokens, expected_probabilities(logits, SamplingParams(**options)))


def test_draws_are_independent_across_positions_and_output_indices(device):
    vocab, count = 12, 500
    setups = [RowSetup(row, SamplingParams(), 7, row, [0], 1) for row in range(count)]
    sampler = start(setups, device, None, vocab=vocab)
    logits = torch.linspace(0, 2, vocab)
    tokens = torch.tensor([sample(sampler, logits, range(count), device) for _ in range(60)])
    pairs = torch.outer(*[logits.double().softmax(0)] * 2).flatten()
    assert_distributed((tokens[::2] * vocab + tokens[1::2]).flatten().tolist(), pairs)
    assert_distributed((tokens[:, ::2] * vocab + tokens[:, 1::2]).flatten().tolist(), pairs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_choose_what_their_reference_does(dtype, device):
    pytest.importorskip("triton")
    setups = [setup(row, seed=-row, **options) for row, options in enumerate(OPTIONS)]
    kernels, plain = start(setups, device, True), start(setups, "cpu", False)
    rows = list(reversed(range(len(setups))))
    for step in range(40 if device.type == "cuda" else 2):
        logits = torch.stack([peaked_logits(100 * step + row) for row in rows]).to(dtype)
        on_device = logits.to(device, copy=True)
        assert sample(kernels, on_device, rows, device) == sample(plain, logits, rows, "cpu")
        assert torch.equal(on_device.cpu(), logits)


@pytest.mark.parametrize("options", [{"top_k": 4150}, {"top_p": 0.5}, {"top_k": 900, "top_p": 0.2}])
def test_filters_on_flat_logits(options, device):
    pytest.importorskip("triton")
    logits = torch.randn(VOCAB, generator=torch.Generator().manual_seed(1)) / 10
    setups = [setup(row, seed=row, **options) for row in range(2)]
    tokens = sample(start(setups, device, True), logits, range(2), device)
    assert tokens == sample(start(setups, "cpu", False), logits, range(2), "cpu")
    assert expected_probabilities(logits, SamplingParams(**options))[tokens].all()


def test_tiny_temperatures_and_narrow_filters_are_greedy_beside_a_sampled_row(device, use_triton):
    options = [
        {"temperature": 0},
        {"temperature": 1e-6},
        {"temperature": 2e-5},
        {"top_k": 1},
        {"top_p": 1e-50},
        {"min_p": 1.0},
        {"temperature": 1e6},
    ]
    sampler = start([setup(row, **each) for row, each in enumerate(options)], device, use_triton)
    logits = peaked_logits()
    *greedy, sampled = sample(sampler, logits, range(len(options)), device)
    assert set(greedy) == {int(logits.argmax())}
    assert sampled not in PEAKS


def test_greedy_takes_the_first_of_equal_logits(device, use_triton):
    logits = torch.zeros(VOCAB)
    logits[[2100, 2500, 4100]] = 1
    assert sample(start([setup(0, temperature=0)], device, use_triton), logits, [0], device) == [
        2100
    ]


def test_a_request_draws_alike_alone_in_a_batch_and_after_preemption(device, use_triton):
    options = {"seed": 5, "frequency_penalty": 1.5, "repetition_penalty": 1.1, "min_tokens": 3}
    logits = peaked_logits()
    alone = start([setup(0, output=[], **options)], device, use_triton)
    expected = [sample(alone, logits, [0], device)[0] for _ in range(5)]
    assert len(set(expected)) > 2

    other = setup(0, seed=9, presence_penalty=-2.0, logit_bias={1: 50})
    batch = start([other, setup(1, output=[], **options)], device, use_triton, num_rows=3)
    tokens = [sample(batch, logits, [0, -1, 1], device)[2] for _ in range(2)]
    batch.admit([setup(0, output=tokens, **options)])
    tokens += [sample(batch, logits, [0], device)[0] for _ in range(3)]
    assert tokens == expected


def test_counts_and_min_tokens_advance_without_the_host(device, use_triton):
    logits = torch.zeros(VOCAB)
    logits[[3000, 10, 11]] = torch.tensor([9.0, 3.5, 3.0])
    first = setup(0, output=[], temperature=0, min_tokens=3, frequency_penalty=1.0)
    sampler = start([first], device, use_triton)
    assert [sample(sampler, logits, [0], device)[0] for _ in range(4)] == [10, 11, 10, 3000]


def test_a_row_forgets_its_last_owner(device, use_triton):
    logits = peaked_logits()
    best = int(logits.argmax())
    sampler = start([setup(0, temperature=0, logit_bias={best: -50})], device, use_triton)
    assert sample(sampler, logits, [0], device) != [best]
    for options in ({}, {"logit_bias": {1: -50}}):
        sampler.admit([setup(0, logit_bias={2: 50}), setup(0, temperature=0, **options)])
        assert sample(sampler, logits, [0], device) == [best]


def test_padding_changes_no_row(device, use_triton):
    setups = [setup(row, seed=row, temperature=5.0, frequency_penalty=2.0) for row in range(2)]
    padded, fresh = start(setups, device, use_triton), start(setups, device, use_triton)
    assert sample(padded, torch.full((VOCAB,), math.nan), [-1, -1], device) == [0, 0]
    logits = peaked_logits()
    assert sample(padded, logits, [0, 1], device) == sample(fresh, logits, [0, 1], device)


@pytest.mark.parametrize(
    ("rest", "special", "expected"),
    [(-math.inf, -1e20, 2500), (math.nan, 0, 2500), (1, math.inf, 2500), (math.nan, math.nan, 0)],
)
def test_logits_that_are_not_finite(rest, special, expected, device, use_triton):
    options = [{}, {"temperature": 0}, {"top_p": 0.9}, {"top_k": 3, "repetition_penalty": 2.0}]
    sampler = start([setup(row, **each) for row, each in enumerate(options)], device, use_triton)
    logits = torch.full((VOCAB,), float(rest))
    logits[2500] = special
    assert sample(sampler, logits, range(4), device) == [expected] * 4


def test_extreme_random_bits_give_finite_noise_that_cannot_lift_a_masked_token(device):
    pytest.importorskip("triton")
    from tests.engine.sampling.probe import store_gumbel

    bits = torch.tensor([0, 2**32 - 1])
    on_device = torch.empty(2, device=device)
    store_gumbel[(2,)](bits.to(device), on_device)
    for lowest, highest in (reference.gumbel(bits), on_device.cpu()):
        assert 15 < highest - lowest < -layout.LOWEST_SCORE


def test_a_vocabulary_smaller_than_a_tile_and_strided_logits(device, use_triton):
    setups = [RowSetup(0, SamplingParams(top_k=2), 0, 0, [1], 1)]
    setups.append(RowSetup(1, SamplingParams(min_tokens=1, top_k=99), 0, 0, [1], 1, {1, 400}))
    logits = torch.tensor([[0, 50, 0, 99], [0, 90, 50, 99]], dtype=torch.float16, device=device)
    sampler = start(setups, device, use_triton, vocab=3)
    assert sample(sampler, logits[:, :3], [0, 1], device) == [1, 2]


def test_bad_calls_are_refused():
    sampler = Sampler(2, 8, device="cpu")
    with pytest.raises(InvalidArgumentError, match="row must"):
        sampler.admit([setup(2)])
    with pytest.raises(InvalidArgumentError, match="logits must"):
        sampler.sample(torch.zeros(1, 9), torch.tensor([0]))
    with pytest.raises(InvalidArgumentError, match="rows must"):
        sampler.sample(torch.zeros(1, 8), torch.tensor([0, 1]))


@pytest.mark.gpu
def test_one_graph_serves_every_mix_with_no_sync(device):
    count = len(OPTIONS)
    sampler, plain = Sampler(count, VOCAB, device=device), Sampler(count, VOCAB, device="cpu")
    logits = torch.stack([peaked_logits(row) for row in range(count)])
    static_logits, static_rows = logits.to(device), torch.full((count,), -1, device=device)
    sampler.sample(static_logits, static_rows)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = sampler.sample(static_logits, static_rows)
    rows = torch.tensor([-1, *range(count - 1)])
    static_rows.copy_(rows)

    results, expected = [], []
    torch.cuda._sleep(200_000_000)  # so that all steps are queued before the first copy runs
    torch.cuda.set_sync_debug_mode("error")
    try:
        for shift in range(4):
            setups = [setup(row, seed=shift, **OPTIONS[row - shift]) for row in range(count)]
            sampler.admit(setups)
            plain.admit(setups)
            for _ in range(3):
                graph.replay()
                results.append(tokens.clone())
                expected.append(plain.sample(logits, rows))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(torch.stack(results).cpu(), torch.stack(expected))


@pytest.mark.parametrize("target", PORTABLE)
def test_kernels_compile(target):
    pytest.importorskip("triton")
    names = compiled_kernels(target, "tests.engine.sampling.launches:sample")
    assert names == {"summarise_tiles", "choose_tokens"}
