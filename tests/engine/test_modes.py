"""An engine gives the same results inside whatever torch modes its caller has entered."""

import contextlib
import functools

import pytest
import torch

from pagedkv import LLM, SamplingParams
from tests.engine.test_llm import OwnModel

PARAMS = SamplingParams(
    seed=1, max_tokens=4, top_p=0.9, repetition_penalty=1.2, logprobs=1, prompt_logprobs=1, n=2
)


@contextlib.contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


MODES = {
    "autocast": lambda device: torch.autocast(device.type, torch.bfloat16),
    "device block": lambda _: torch.device("meta"),
    "default device": lambda _: setting(torch.set_default_device, "meta", None),
    "bfloat16": lambda _: setting(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "float64": lambda _: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "no grad": lambda _: torch.no_grad(),
    "inference": lambda _: torch.inference_mode(),
}


def state(device):
    return (
        torch.is_autocast_enabled(device.type),
        torch.empty(0).device,
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
    )


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_changes_no_result_and_is_still_set_afterwards(mode, device):
    make = functools.partial(LLM, "toy", device=device, num_blocks=8, max_num_seqs=2)

    def run(llm):
        llm.reset_prefix_cache()
        [output] = llm.generate("Hello", PARAMS, use_tqdm=False)
        return output.prompt_logprobs, output.outputs

    outside = make()
    expected = run(outside)
    with MODES[mode](device):
        before = state(device)
        inside = make()
        assert run(outside) == expected
        assert run(inside) == expected
        assert state(device) == before
    assert run(inside) == expected


@pytest.mark.parametrize("mode", ["autocast", "device block", "default device"])
def test_a_users_model_does_not_see_the_mode(mode):
    cpu, seen = torch.device("cpu"), set()

    class Watcher(OwnModel):
        def compute_logits(self, hidden):
            seen.add(state(cpu)[:2])
            return super().compute_logits(hidden)

    llm = LLM(Watcher(), device=cpu, num_blocks=1)
    with MODES[mode](cpu):
        llm.generate([1], SamplingParams(max_tokens=1), use_tqdm=False)
    assert seen == {(False, cpu)}
