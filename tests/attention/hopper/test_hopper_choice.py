"""Which devices and Triton releases get the Hopper kernels."""

import threading

import pytest
import torch

from pagedkv.attention.backends import hopper_choice
from pagedkv.attention.kernels.hopper import releases
from pagedkv.attention.launch import hopper_mla, hopper_prefill, hopper_split, hopper_trial
from pagedkv.errors import BackendError
from pagedkv.gpu import runtime
from tests.offline import TARGETS

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def undecided(monkeypatch):
    monkeypatch.setattr(hopper_choice, "_verdicts", {})
    monkeypatch.delenv(hopper_choice.VARIABLE, raising=False)
    hopper_choice._ruled_out.cache_clear()
    yield
    hopper_choice._ruled_out.cache_clear()


@pytest.fixture
def pretend(monkeypatch):
    """Pretend to have this card and release. Returns a list that gains an item at each trial."""

    def pretend(target="sm_90", release="3.8", fault=None):
        trials = []
        monkeypatch.setattr(runtime, "hardware", lambda _: runtime.Hardware(*TARGETS[target][1]))
        monkeypatch.setattr(triton, "__version__", f"{release}.1")
        monkeypatch.setenv("TRITON_INTERPRET", "0")
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(
            hopper_trial, "find_fault", lambda device: trials.append(device) or fault
        )
        return trials

    return pretend


@pytest.mark.parametrize("release", ["3.6", "3.8", "3.9"])
def test_a_known_release_needs_no_trial(pretend, release):
    trials = pretend(release=release)
    assert hopper_choice.is_chosen(CPU)
    assert not trials


@pytest.mark.parametrize("target", ["sm_80", "sm_100", "gfx942"])
def test_other_cards_get_the_portable_kernels(pretend, target):
    pretend(target, release="3.60")
    assert "capability 9.0" in hopper_choice.why_not(CPU)


def test_a_new_release_that_passes_its_trial_is_tried_once(pretend):
    trials = pretend(release="3.60")
    assert hopper_choice.is_chosen(CPU)
    assert hopper_choice.is_chosen(CPU)
    assert len(trials) == 1


def test_a_new_release_that_fails_gets_one_warning_that_says_why(pretend):
    pretend(release="3.60", fault="it is wrong")
    with pytest.warns(RuntimeWarning, match=r"portable.*Triton 3\.60, and it is wrong") as caught:
        assert not any(hopper_choice.is_chosen(CPU) for _ in range(3))
    assert len(caught) == 1


def test_the_trial_waits_for_the_end_of_a_capture(pretend, monkeypatch):
    trials = pretend(release="3.60")
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.warns(RuntimeWarning, match="CUDA graph"):
            assert not hopper_choice.is_chosen(CPU)
    assert not trials
    assert hopper_choice.is_chosen(CPU)


def test_a_user_can_force_the_portable_kernels(pretend, monkeypatch):
    pretend()
    monkeypatch.setenv("PAGEDKV_KERNELS", "portable")
    assert hopper_choice.why_not(CPU) == "PAGEDKV_KERNELS is 'portable'"


def test_a_misspelt_choice_is_refused(monkeypatch):
    monkeypatch.setenv("PAGEDKV_KERNELS", "protable")
    with pytest.raises(BackendError, match="PAGEDKV_KERNELS must be 'auto' or 'portable'"):
        hopper_choice.is_chosen(CPU)


def test_forcing_ends_with_its_block_and_leaves_other_threads_alone(pretend):
    pretend()
    seen = []
    with hopper_choice.forced(hopper=False):
        thread = threading.Thread(target=lambda: seen.append(hopper_choice.is_chosen(CPU)))
        thread.start()
        thread.join()
        seen.append(hopper_choice.is_chosen(CPU))
    assert [*seen, hopper_choice.is_chosen(CPU)] == [True, False, True]


def test_the_trials_calls_are_ones_that_the_hopper_kernels_take():
    calls = [hopper_trial._make_call(case, CPU) for case in hopper_trial.CASES.values()]
    assert hopper_prefill.supports(calls[0])
    assert hopper_mla.supports(calls[1])
    assert hopper_split.supports(calls[2])


def broken():
    raise RuntimeError("pages of source") from AttributeError("source\nno such function")


@pytest.mark.parametrize(
    ("result", "fault"),
    [
        (lambda: torch.ones(2, 8), None),
        (
            lambda: torch.ones(2, 8) * 1.1,
            "the one for prefill differs from the portable one by 0.1",
        ),
        (
            lambda: torch.full((2, 8), torch.nan),
            "the one for prefill differs from the portable one by inf",
        ),
        (broken, "the one for prefill fails with AttributeError: no such function"),
    ],
)
def test_the_trial_finds_wrong_results_and_errors(monkeypatch, result, fault):
    monkeypatch.setattr(
        hopper_trial, "_attend", lambda _, hopper: result() if hopper else torch.ones(2, 8)
    )
    assert hopper_trial.find_fault(CPU) == fault


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["prefill", "MLA"])
def test_the_trial_runs_both_kernels_on_the_card(device, monkeypatch, kernel):

    if reason := hopper_choice.why_not(device):
        pytest.skip(reason)
    monkeypatch.setattr(releases, "KNOWN", ("3.0",))
    hopper_choice._verdicts.clear()
    assert hopper_choice.is_chosen(device)

    hopper_choice._verdicts.clear()
    launch = {"prefill": (hopper_prefill, "attend"), "MLA": (hopper_mla, "run")}[kernel]
    monkeypatch.setattr(*launch, lambda *_, **__: broken())
    with pytest.warns(RuntimeWarning, match=f"the one for {kernel} fails"):
        assert not hopper_choice.is_chosen(device)
