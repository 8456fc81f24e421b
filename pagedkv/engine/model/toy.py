"""A small seeded transformer over bytes. Its text is noise, but it needs no download."""

from typing import Any

from pagedkv.engine.model.settings import Settings

NAME = "toy"
SEED = 0
EOS_TOKEN = "<|end|>"
EOS_TOKEN_ID = 256

CONFIG = Settings(
    {
        "model_type": "qwen3",
        "vocab_size": EOS_TOKEN_ID + 1,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "eos_token_id": EOS_TOKEN_ID,
        "dtype": "float32",
    },
    source="the toy config",
)

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def make_tokenizer() -> Any:
    """A tokenizer whose ids are the text's UTF-8 bytes, even where the text spells `EOS_TOKEN`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {symbol: byte for byte, symbol in enumerate(_byte_symbols())}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=EOS_TOKEN,
        chat_template=CHAT_TEMPLATE,
        split_special_tokens=True,
    )


def _byte_symbols() -> list[str]:
    """The byte-level alphabet: a visible byte is itself, and the others count up from U+0100."""
    invisible = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    return [chr(256 + invisible.index(byte) if byte in invisible else byte) for byte in range(256)]
