import math

import pytest
import torch

from pagedkv import cli
from pagedkv.attention.tiles import rules, table, tuned
from pagedkv.attention.tiles.rules import HeadShape
from pagedkv.errors import PagedKVError
from pagedkv.gpu import runtime
from pagedkv.tuning import calls, candidates
from pagedkv.tuning.inputs import TOLERANCE, Inputs
from pagedkv.tuning.sweep import MAX_CASE_BYTES, Size, Sweep

CARD = runtime.Hardware("G1", 132, 227 * 1024, 90)
SHAPE = HeadShape(32, 8, 128, 128, torch.bfloat16, torch.bfloat16)
RULE = rules.decode_rule(CARD, SHAPE)
HEADS = ["--num-heads", "4", "--num-kv-heads", "2", "--head-dim", "64"]


def sweep(cost):
    """On a card whose times are `cost(case, settings)`."""
    return Sweep(CARD, SHAPE, 16, lambda case, all_: [cost(case, each) for each in all_], print)


def test_each_stage_keeps_the_gains_of_those_before():
    def cost(case, each):
        gains = [each.keys == RULE.keys // 2, each.reduce_warps != RULE.reduce_warps]
        gains.append(each.num_splits == 1 and case.batch_size == 64)
        return 100 - 10 * sum(gains)

    alone, batched = sweep(cost).decode([1, 64], [1024])
    assert (alone.us, batched.us, batched.rule_us) == (80, 70, 100)
    assert (alone.tiles.keys, alone.tiles.num_splits) == (RULE.keys // 2, None)
    assert batched.tiles == alone.tiles._replace(num_splits=1, pack=4)


@pytest.mark.parametrize(
    "challengers_time",
    [
        pytest.param(lambda case: 99, id="noise"),
        pytest.param(lambda case: math.inf, id="wrong"),
        pytest.param(lambda case: 10 if len(set(case.seq_lens)) == 1 else 110, id="ragged"),
    ],
)
def test_the_rule_stays_unless_it_is_clearly_beaten_on_every_case(challengers_time):
    entries = sweep(
        lambda case, each: 100 if each._replace(pack=RULE.pack) == RULE else challengers_time(case)
    ).decode([8], [1024])
    assert [(each.tiles, each.us, each.rule_us) for each in entries] == [(None, 100, 100)]


def test_a_rule_that_fails_is_an_error():
    with pytest.raises(PagedKVError, match="are wrong"):
        sweep(lambda case, each: math.inf).prefill([64])


def test_prefill_has_one_winner_for_all_lengths():
    def cost(case, each):
        return {2: 50, 3: 90 if case.seq_lens == (64,) else 10}.get(each.stages, 100) + each.keys

    short, long = sweep(cost).prefill([64, 4096])
    assert short.tiles == long.tiles
    assert (short.tiles.stages, long.length) == (3, 4096)


def test_large_sizes_keep_their_longest_row_and_a_bounded_cache():
    full, ragged = sweep(None).decode_cases(Size(256, 32768))
    assert max(full.seq_lens) == max(ragged.seq_lens) == 32768
    assert ragged.num_bytes < full.num_bytes < 2 * MAX_CASE_BYTES


def test_candidates_fit_a_small_card():
    card = CARD._replace(shared_memory=64 * 1024, capability=86)
    found = candidates.split_kernels(card, SHAPE, rules.decode_rule(card, SHAPE))
    needs = [each.programs_per_sm * (each.stages // 2) * each.keys * 512 for each in found]
    assert 0 < max(needs) < card.shared_memory


def test_the_operators_run_on_the_sweeps_cases(device):
    shape = HeadShape(2, 1, 32, 16, torch.float16, torch.float16, values_in_keys=True)
    small = Sweep(CARD, shape, 4, None, print)
    decode, prefill = small.decode_cases(Size(2, 40))[1], small.prefill_case(20)
    for case, bind in [(decode, calls.decode), (prefill, calls.prefill)]:
        inputs = Inputs(case, device, num_copies=1)
        assert inputs.error(bind(inputs)(*inputs.caches[0])) < TOLERANCE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--num-kv-heads", "3"], "--num-heads must be a multiple"),
        (["--mla"], "--mla needs a --v-head-dim"),
        ([], "needs a GPU"),
    ],
)
def test_the_command_refuses_in_one_line(options, message, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(["tune", *HEADS, *options]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.usefixtures("folders")
def test_the_command_saves_what_the_operator_then_uses(device, monkeypatch):
    monkeypatch.setattr(candidates, "split_kernels", lambda *args: [args[-1]._replace(keys=32)])
    monkeypatch.setattr(candidates, "reduce_kernels", lambda start: [])
    options = ["--operators", "decode", "--batch-sizes", "4", "--lengths", "512", "--jobs", "1"]
    assert cli.main(["tune", *HEADS, *options]) == 0
    card = runtime.hardware(device)
    (entry,) = table.read(table.user_path(card.name))
    assert 0 < entry.us < math.inf
    tuned.reload()
    wanted = entry.tiles or rules.decode_rule(card, entry.shape)
    assert tuned.decode_tiles(card, entry.shape, 4, 512) == wanted
