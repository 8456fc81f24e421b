"""Names for full blocks, and the index that finds a block by its name."""

from __future__ import annotations

import hashlib
from array import array
from dataclasses import dataclass

from pagedkv.cache.checks import ensure
from pagedkv.errors import InvalidArgumentError

Salt = str | bytes | int | None


def root_key(salt: Salt) -> bytes:
    """The parent of a sequence's first block.

    It comes from another hash function than block keys do, so that no salt can pose as a prefix.
    """
    if salt is None:
        tagged = b""
    elif isinstance(salt, str):
        tagged = b"s" + salt.encode("utf-8", "surrogatepass")
    elif isinstance(salt, bytes):
        tagged = b"b" + salt
    elif isinstance(salt, int):
        tagged = b"i%x" % salt
    else:
        raise InvalidArgumentError(f"salt must be text, bytes or an int, not {type(salt).__name__}")
    return hashlib.blake2s(tagged).digest()


@dataclass(slots=True, eq=False)
class Prefix:
    """Tokens, and the keys of their full blocks, each hashed when first asked for.

    A key covers the salt and every token up to the end of its block. The hash is cryptographic
    because a collision would serve one user's K and V to another.
    """

    tokens: array[int]
    block_size: int
    chain: list[bytes]
    """The root key, then the keys of the leading blocks."""

    def key(self, index: int) -> bytes:
        """The key of block `index`, which must be full."""
        chain, size = self.chain, self.block_size
        while len(chain) <= index + 1:
            end = len(chain) * size
            chain.append(hashlib.sha256(chain[-1] + self.tokens[end - size : end]).digest())
        return chain[index + 1]

    def head(self, length: int) -> Prefix:
        """A copy of the first `length` tokens, with the keys known for them."""
        chain = self.chain[: length // self.block_size + 1]
        return Prefix(self.tokens[:length], self.block_size, chain)

    def cut(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        del self.tokens[length:]
        del self.chain[length // self.block_size + 1 :]


class PrefixIndex:
    """A one-to-one map between keys and the blocks that hold their K and V."""

    def __init__(self) -> None:
        self.blocks: dict[bytes, int] = {}
        self.keys: dict[int, bytes] = {}

    def match(self, prefix: Prefix) -> list[int]:
        """The longest run of leading blocks that is known, short of the last token.

        The last token is always left to compute, since its logits are not cached.
        """
        found = []
        for index in range((len(prefix.tokens) - 1) // prefix.block_size):
            block = self.blocks.get(prefix.key(index))
            if block is None:
                break
            found.append(block)
        return found

    def add(self, key: bytes, block: int) -> None:
        self.blocks[key] = block
        self.keys[block] = key

    def forget(self, block: int) -> bool:
        """Make `block` unfindable, and say whether it was findable."""
        key = self.keys.pop(block, None)
        if key is not None:
            del self.blocks[key]
        return key is not None

    def check(self) -> None:
        inverse = {block: key for key, block in self.blocks.items()}
        ensure(
            inverse == self.keys and len(inverse) == len(self.blocks),
            "the prefix index is not one-to-one",
        )
