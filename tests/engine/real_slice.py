"""A 13 MB slice of SmolLM2's real weights, for a GPU machine that cannot reach the hub.

    python -m tests.engine.real_slice FOLDER

Then run the tests there with PAGEDKV_REAL_SLICE=FOLDER.
"""

import json
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_LAYERS, VOCAB_SIZE, MLP_SIZE = 2, 2048, 1024


def write_slice(folder):
    """Keep the first layers, the commonest tokens, and two thirds of each MLP."""
    folder.mkdir(parents=True, exist_ok=True)
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    config.update(num_hidden_layers=NUM_LAYERS, vocab_size=VOCAB_SIZE, intermediate_size=MLP_SIZE)
    (folder / "config.json").write_text(json.dumps(config))
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "pt") as file:
        names = [
            name
            for name in list(file.keys())
            if ".layers." not in name or int(name.split(".")[2]) < NUM_LAYERS
        ]
        weights = {name: _trim(name, file.get_tensor(name)).contiguous() for name in names}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def _trim(name, weight):
    if "embed_tokens" in name:
        return weight[:VOCAB_SIZE]
    if "down_proj" in name:
        return weight[:, :MLP_SIZE]
    return weight[:MLP_SIZE] if ".mlp." in name else weight


if __name__ == "__main__":
    write_slice(Path(sys.argv[1]))
