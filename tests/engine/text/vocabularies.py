"""Small tokenizers of the two kinds that models use. In the first two, id n is byte n."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaTokenizer

from pagedkv.engine.text.vocabulary import Vocabulary

EOS = 256
CAT = 266  # "▁cat" in `word_marks`


def byte_level(pieces=(), added=()):
    """As in GPT-2, Llama 3 and Qwen. Byte strings `pieces`, then `added`, get ids from 257."""
    shown = [byte for byte in range(256) if chr(byte) in pre_tokenizers.ByteLevel.alphabet()]
    hidden = [byte for byte in range(256) if byte not in shown]
    letters = [chr(byte if byte in shown else 256 + hidden.index(byte)) for byte in range(256)]
    tokens = [*letters, "</s>", *("".join(letters[byte] for byte in piece) for piece in pieces)]
    return _build(tokens, decoders.ByteLevel(), added)


def byte_fallback(pieces=()):
    """As in Llama 2 and Mistral. `pieces` are strings and get ids from 257."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "</s>", *pieces]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return _build(tokens, decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)]))


def word_marks():
    """A whole tokenizer in Llama 2's style, with a BOS, word marks and byte fallback."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "c", "t", "▁a", "▁c", "▁ca", "▁cat"]
    return LlamaTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)},
        merges=[("▁", "a"), ("▁", "c"), ("▁c", "a"), ("▁ca", "t")],
        add_bos_token=True,
        chat_template="{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}"
        "{% endfor %}",
    )


def _build(tokens, decoder, added=()):
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.add_tokens(list(added))
    return Vocabulary(tokenizer)
