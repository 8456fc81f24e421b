import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from pagedkv.attention import DecodePlan, paged_decode
from pagedkv.attention.tiles import rules, table, tuned
from pagedkv.attention.tiles.rules import DecodeTiles, HeadShape, PrefillTiles
from pagedkv.attention.tiles.table import DamagedTableError, Entry
from pagedkv.gpu import runtime
from pagedkv.tuning.cases import Case
from pagedkv.tuning.inputs import Inputs

CARD = runtime.Hardware("Maker G1 (80GB)", 132, 227 * 1024, 90)
SHAPE = HeadShape(32, 8, 128, 128, torch.bfloat16, torch.bfloat16)
OTHER = SHAPE._replace(kv_dtype=torch.float8_e4m3fn)
RULE = rules.decode_rule(CARD, SHAPE)
A, B, C = (DecodeTiles(32, 4, 3, min_keys=min_keys) for min_keys in (1, 2, 3))

pytestmark = pytest.mark.usefixtures("folders")


def rule(batch_size):
    return rules.decode_rule(CARD, SHAPE, batch_size=batch_size)


def entry(settings, batch_size=1, length=1024, shape=SHAPE):
    operator = "prefill" if isinstance(settings, PrefillTiles) else "decode"
    return Entry(operator, shape, batch_size, length, settings, 9.5, 10.0)


def save(*entries):
    table.merge(path := table.user_path(CARD.name), entries)
    return path


def test_the_default_folder_is_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("PAGEDKV_TUNING_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert table.user_path(CARD.name) == tmp_path / "pagedkv/tuning/maker-g1-80gb.json"


def test_merging_replaces_one_operator_and_shape():
    kept = [entry(PrefillTiles(64, 64, 4, 3)), entry(None, shape=OTHER)]
    save(entry(A), entry(A, 8), *kept)
    assert table.read(save(entry(B, 64))) == [*kept, entry(B, 64)]


def test_the_rules_own_settings_can_be_saved_and_read():
    entries = [entry(RULE), entry(rules.prefill_rule(CARD, SHAPE))]
    assert table.read(save(*entries)) == entries


def test_writers_at_the_same_time_lose_nothing():
    entries = [entry(A, shape=SHAPE._replace(num_heads=8 * n)) for n in range(1, 7)]
    with ThreadPoolExecutor(len(entries)) as pool:
        (path,) = set(pool.map(save, entries))
    assert set(table.read(path)) == set(entries)


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def fail(descriptor):
        raise OSError("disk full")

    path = save(entry(A))
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        save(entry(B))
    assert table.read(path) == [entry(A)]
    assert {each.suffix for each in path.parent.iterdir()} <= {".json", ".lock"}


def test_the_nearest_entry_of_the_same_shape_is_used():
    save(entry(A, 1, 1024), entry(B, 1, 32768), entry(C, 64, 1024), entry(None, 64, 32768))
    wanted = {(1, 1): A, (4, 5000): A, (1, 6000): B, (9, 0): C, (128, 2**20): rule(128)}
    assert {size: tuned.decode_tiles(CARD, SHAPE, *size) for size in wanted} == wanted
    assert tuned.decode_tiles(CARD, OTHER, 1, 1024) == rules.decode_rule(CARD, OTHER)
    assert tuned.decode_tiles(CARD._replace(name="G2"), SHAPE, 1, 1024) == rule(1)
    assert tuned.prefill_tiles(CARD, SHAPE, 1024) == rules.prefill_rule(CARD, SHAPE)


def test_prefill_entries_are_used():
    save(entry(settings := PrefillTiles(16, 32, 4, 3)))
    assert tuned.prefill_tiles(CARD, SHAPE, 77) == settings


def test_a_fixed_split_count_serves_no_longer_or_fewer_rows():
    save(entry(A._replace(num_splits=1), 64, 1024))
    wanted = {(64, 1024): 1, (100, 500): 1, (64, 1025): None, (63, 1024): None}
    assert {size: tuned.decode_tiles(CARD, SHAPE, *size).num_splits for size in wanted} == wanted


def test_files_are_read_once():
    path = save(entry(A))
    assert tuned.decode_tiles(CARD, SHAPE, 1, 1) == A
    path.unlink()
    assert tuned.decode_tiles(CARD, SHAPE, 2, 2) == A


def test_forcing_ends_with_its_block():
    with tuned.forced(A):
        assert tuned.decode_tiles(CARD, SHAPE, 1, 1) == A
    assert tuned.decode_tiles(CARD, SHAPE, 1, 1) == rule(1)


DAMAGE = [
    ("]}", ""),
    ("{", "\udcff"),
    ('"format": 1', '"format": 2'),
    ('"entries": [', '"entries": [7, '),
    ('"decode"', '"encode"'),
    ('"bfloat16"', '"nn"'),
    ('"length": 1024', '"length": 0'),
    ('"batch_size": 1, ', ""),
    ('"num_heads": 32', '"num_heads": [32]'),
    ('"keys": 32', '"keys": 48'),
    ('"keys": 32', '"keys": 8'),
    ('"keys": 32', '"keys": 32.0'),
    ('"keys": 32', '"keys": 32, "colour": 1'),
    ('"stages": 3', '"stages": null'),
    ('"stages": 3', '"stages": true'),
    ('"min_keys": 1', '"min_keys": 0'),
]


@pytest.mark.parametrize(("good", "bad"), DAMAGE)
def test_a_damaged_file_gives_one_warning_with_its_name_and_the_rule(good, bad):
    path = save(entry(A))
    damaged = path.read_text().replace(good, bad).encode(errors="surrogateescape")
    path.write_bytes(damaged)
    with pytest.warns(RuntimeWarning, match=re.escape(str(path))) as caught:
        assert [tuned.decode_tiles(CARD, SHAPE, size, 1) for size in (1, 2)] == [rule(1), RULE]
    assert len(caught) == 1
    with pytest.raises(DamagedTableError):
        save(entry(B))
    assert path.read_bytes() == damaged


def test_a_plan_and_a_call_that_are_nearest_to_different_entries_agree(device):
    shape = HeadShape(2, 1, 16, 16, torch.float16, torch.float16)
    small, large = DecodeTiles(16, 4, 3, min_keys=16), DecodeTiles(32, 4, 3, programs_per_sm=2)
    entries = [entry(small, 2, 64, shape), entry(large, 64, 4096, shape)]
    table.merge(table.user_path(runtime.hardware(device).name), entries)
    inputs = Inputs(Case(2, 1, 16, (90, 5), dtype=torch.float16), device, num_copies=1)
    plan = DecodePlan(
        max_batch_size=64, max_seq_len=4096, num_heads=2, num_kv_heads=1, head_dim=16,
        block_size=16, dtype=torch.float16, device=device,
    )  # fmt: skip
    rows = inputs.block_tables, inputs.seq_lens
    plan.update(*rows)
    out = paged_decode(inputs.q, *inputs.caches[0], *rows, plan=plan, backend="triton")
    assert inputs.error(out) < 0.005


def test_a_file_of_format_1_opens_whole():
    path = Path(__file__).with_name("format_1.json")
    for each, fields in zip(table.read(path), json.loads(path.read_text())["entries"], strict=True):
        assert (each.batch_size, each.length) == (fields["batch_size"], fields["length"])
        assert (each.tiles and each.tiles._asdict()) == fields["tiles"]
