"""Small tokenizers of the two kinds that models use. In both, id n is byte n."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pagedkv.engine.text.detokenizer import Vocabulary

EOS = 256


def byte_level(pieces=()):
    """As in GPT-2, Llama 3 and Qwen. `pieces` are byte strings and get ids from 257."""
    shown = [byte for byte in range(256) if chr(byte) in pre_tokenizers.ByteLevel.alphabet()]
    hidden = [byte for byte in range(256) if byte not in shown]
    letters = [chr(byte if byte in shown else 256 + hidden.index(byte)) for byte in range(256)]
    tokens = [*letters, "</s>", *("".join(letters[byte] for byte in piece) for piece in pieces)]
    return _build(tokens, decoders.ByteLevel())


def byte_fallback(pieces=()):
    """As in Llama 2 and Mistral. `pieces` are strings and get ids from 257."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "</s>", *pieces]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return _build(tokens, decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)]))


def _build(tokens, decoder):
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(["</s>"])
    return Vocabulary(tokenizer)
