import pytest
import torch

from pagedkv.engine import logprobs


def entries(scored, count):
    on_host = scored.to_host()
    if scored.values.is_cuda:
        torch.cuda.synchronize()
    return [on_host.entry(line, count) for line in range(len(on_host.ranks))]


def assert_scored(entry, logits, token, count):
    expected = logits.cpu().double().log_softmax(0)
    order = expected.argsort(descending=True).tolist()
    assert list(entry) == list(dict.fromkeys([token, *order[:count]]))
    for token_id, logprob in entry.items():
        assert logprob.logprob == pytest.approx(float(expected[token_id]), abs=1e-5)
        assert logprob.rank == 1 + order.index(token_id)


@pytest.mark.parametrize("count", [0, 3, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_token_logprobs(count, dtype, device, monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_ELEMENTS", 100)
    generator = torch.Generator().manual_seed(0)
    logits = torch.stack([torch.randperm(40, generator=generator) / 8 for _ in range(5)])
    tokens = [int(logits[0].argmax()), 0, 7, 39, int(logits[4].argmin())]
    scored = logprobs.token_logprobs(
        logits.to(device, dtype), torch.tensor(tokens, device=device), count + 2
    )
    for entry, line, token in zip(entries(scored, count), logits, tokens, strict=True):
        assert_scored(entry, line, token, count)


def test_prompt_logprobs_never_hold_more_than_a_chunk_of_logits(device, monkeypatch):
    monkeypatch.setattr(logprobs, "PROMPT_CHUNK_TOKENS", 4)
    hidden = torch.randn(10, 30, generator=torch.Generator().manual_seed(0)).to(device)
    sizes = []

    def compute_logits(chunk):
        sizes.append(len(chunk))
        return 2 * chunk

    tokens = torch.arange(10, dtype=torch.int32, device=device)
    scored = logprobs.prompt_logprobs(compute_logits, hidden, tokens, 2)
    assert sizes == [4, 4, 2]
    for line, entry in enumerate(entries(scored, 2)):
        assert_scored(entry, 2 * hidden[line], line, 2)
