"""Weight files as people save, copy and cache them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file, save_model

from pagedkv.engine.model import load_model
from pagedkv.errors import CheckpointError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"


def loaded_weights(folder):
    return load_model(folder, device="cpu").model.weights


@pytest.fixture
def shard(save_checkpoint, tmp_path):
    """Shards a and b, whose final norms are all 1 and all 2, and c, which has none."""
    weights = save_checkpoint().state_dict()
    (tmp_path / WHOLE).unlink()
    norm = weights.pop(NORM)
    homes = {name: f"{'abc'[number % 3]}.safetensors" for number, name in enumerate(weights)}
    extras = {"a": {NORM: torch.full_like(norm, 1)}, "b": {NORM: torch.full_like(norm, 2)}, "c": {}}
    for letter, extra in extras.items():
        own = {name: weights[name] for name, home in homes.items() if home[0] == letter}
        save_file(own | extra, tmp_path / f"{letter}.safetensors")

    def write_index(entries):
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": homes | entries}))
        return tmp_path

    return write_index


@pytest.mark.parametrize(("home", "value"), [("a.safetensors", 1), ("b.safetensors", 2)])
def test_the_index_says_which_copy_of_a_weight_counts(shard, home, value):
    assert (loaded_weights(shard({NORM: home})).final_norm.weight == value).all()


@pytest.mark.parametrize("entries", [{}, {NORM: "c.safetensors"}])
def test_two_copies_that_the_index_does_not_choose_between_are_refused(shard, entries):
    with pytest.raises(CheckpointError, match=f"{NORM} is in a.safetensors and b.*{INDEX}"):
        load_model(shard(entries))


def test_a_whole_file_beside_shards_wins_with_a_warning(shard, save_checkpoint):
    folder = shard({NORM: "a.safetensors"})
    index = (folder / INDEX).read_text()
    expected = save_checkpoint().model.norm.weight
    (folder / INDEX).write_text(index)
    with pytest.warns(RuntimeWarning, match=f"{INDEX} is ignored"):
        assert torch.equal(loaded_weights(folder).final_norm.weight, expected)


def test_an_adapter_beside_the_weights_gets_a_warning(shard):
    folder = shard({NORM: "a.safetensors"})
    (folder / "adapter_config.json").write_text("{}")
    with pytest.warns(RuntimeWarning, match=r"adapter_config\.json is ignored"):
        loaded_weights(folder)


@pytest.mark.parametrize("name", [WHOLE, INDEX, "b.safetensors"])
def test_a_broken_link_is_not_absent(shard, name):
    folder = shard({NORM: "a.safetensors"})
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to("../blobs/0123")
    with pytest.raises(CheckpointError, match=f"/{name}: .*link to ../blobs/0123"):
        load_model(folder)


def test_tied_weights_may_be_stored_under_the_heads_name(save_checkpoint, tmp_path):
    model = save_checkpoint(tie_word_embeddings=True)
    save_model(model, tmp_path / WHOLE)
    weights = loaded_weights(tmp_path)
    assert weights.head.weight is weights.embedding
    assert torch.equal(weights.embedding, model.lm_head.weight)


def test_a_hub_cache_of_only_json_and_safetensors_loads_offline(save_checkpoint, tmp_path):
    expected = save_checkpoint(max_shard_size="60KB").model.norm.weight.tolist()
    files, commit = list(tmp_path.iterdir()), "a" * 40
    repository = tmp_path / "hub/models--some--model"
    for folder in (f"snapshots/{commit}", "refs", "trees"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for path in files:
        path.rename(repository / "snapshots" / commit / path.name)
    # The cache remembers which files the repository has, fetched or not.
    names = [*(path.name for path in files), "chat_template.jinja", "merges.txt", "README.md"]
    listing = {"format_version": 1, "files": {name: {"size": 1, "blob_id": "0"} for name in names}}
    (repository / f"trees/{commit}.json").write_text(json.dumps(listing))
    program = (
        "from pagedkv.engine.model import load_model\n"
        "print(load_model('some/model', device='cpu').model.weights.final_norm.weight.tolist())"
    )
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert result.stdout == f"{expected}\n", result.stderr
