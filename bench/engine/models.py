"""Folders from which the benchmark's models load with random weights, and no network."""

import itertools
import json
import string
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_theta": 1_000_000,
    "rms_norm_eps": 1e-6,
    "dtype": "bfloat16",
    "transformers_version": "5.0.0",  # without it, the tokenizer is taken for a faulty Mistral one
}


def _qwen3(layers: int, width: int, heads: int, mlp: int, **others: Any) -> dict[str, Any]:
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": mlp,
    }
    return _QWEN3 | sizes | others


CONFIGS = {
    "Qwen3-0.6B": _qwen3(28, 1024, 16, 3072, tie_word_embeddings=True),
    "Qwen3-8B": _qwen3(36, 4096, 32, 12_288, tie_word_embeddings=False),
    # For trying the benchmark itself.
    "tiny": _qwen3(
        1,
        32,
        2,
        64,
        tie_word_embeddings=True,
        vocab_size=10_240,
        num_key_value_heads=1,
        head_dim=16,
    ),
}


def write_folder(name: str, folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    _tokenizer(CONFIGS[name]["vocab_size"]).save(str(folder / "tokenizer.json"))


def _tokenizer(size: int) -> Tokenizer:
    """A byte-level BPE as large as the real one, so that loading and decoding cost as much."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = (
        space + "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
        for space in ("", "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}")
    )
    merged = list(itertools.islice((word for word in words if len(word) > 1), size - len(symbols)))
    vocabulary = {token: index for index, token in enumerate(symbols + merged)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
