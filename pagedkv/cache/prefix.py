"""Names for full blocks, and the index that finds a block by its name."""

from __future__ import annotations

import bisect
import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from pagedkv.cache.checks import ensure
from pagedkv.errors import InvalidArgumentError

Salt = str | bytes | int | None
KEY_BYTES = 32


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
    max_hit: int | None = None
    """The most tokens that a hit may skip, where those after them must be computed."""

    @property
    def num_findable(self) -> int:
        """The most blocks in a hit. It stops short of the last token, whose logits are needed."""
        most = max(0, len(self.tokens) - 1)
        return (most if self.max_hit is None else min(most, self.max_hit)) // self.block_size

    def key(self, index: int) -> bytes:
        """The key of block `index`, which must be full."""
        chain, size = self.chain, self.block_size
        while len(chain) <= index + 1:
            end = len(chain) * size
            chain.append(hashlib.sha256(chain[-1] + self.tokens[end - size : end]).digest())
        return chain[index + 1]

    def keys(self, count: int) -> list[bytes]:
        """The keys of the first `count` blocks, which must be full."""
        self.key(count - 1)
        return self.chain[1 : count + 1]

    def num_findable_in(self, other: Prefix) -> int:
        """How many leading tokens would be a hit, were all of `other` cached."""
        size = self.block_size
        blocks = range(min(self.num_findable, len(other.tokens) // size))
        return size * bisect.bisect(blocks, False, key=lambda i: self.key(i) != other.key(i))

    def head(self, length: int) -> Prefix:
        """A copy of the first `length` tokens, with the keys known for them."""
        chain = self.chain[: length // self.block_size + 1]
        return Prefix(self.tokens[:length], self.block_size, chain)

    def cut(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        del self.tokens[length:]
        del self.chain[length // self.block_size + 1 :]


class Watcher:
    """Hears of each change to the prefix cache as it happens, and must not change the tables."""

    def named(self, block: int, key: bytes, column: int, is_first: bool) -> None:
        """`block` holds the K and V of `key`. If `is_first`, no other block does."""

    def forgotten(self, block: int, key: bytes, is_last: bool) -> None:
        """`block` may be written from now on. If `is_last`, no other block holds `key`."""

    def ended(self, prefix: Prefix) -> None:
        """A sequence is gone that had the full blocks of `prefix`."""

    def cleared(self) -> None:
        """Everything is forgotten."""


class PrefixIndex:
    """A map between keys and the blocks that hold their K and V.

    Sequences that compute the same tokens side by side give one key several blocks. One of these
    twins is found, and the others are spares that take its place when it is forgotten.
    """

    def __init__(self, watchers: Sequence[Watcher] = ()) -> None:
        self._watchers = watchers
        self.blocks: dict[bytes, int] = {}
        self.keys: dict[int, bytes] = {}  # of spares too
        self._spares: dict[bytes, set[int]] = {}

    def add(self, key: bytes, block: int, column: int) -> None:
        self.keys[block] = key
        if self.blocks.setdefault(key, block) != block:
            self._spares.setdefault(key, set()).add(block)
        for watcher in self._watchers:
            watcher.named(block, key, column, key not in self._spares)

    def has_twin(self, block: int) -> bool:
        return self.keys.get(block) in self._spares

    def forget(self, block: int) -> bool:
        """Make `block` unfindable, and say whether it was findable."""
        key = self.keys.pop(block, None)
        if key is None:
            return False
        spares = self._spares.get(key)
        if spares is None:
            del self.blocks[key]
        elif block in spares:
            spares.remove(block)
        else:
            self.blocks[key] = spares.pop()
        if not spares:
            self._spares.pop(key, None)
        for watcher in self._watchers:
            watcher.forgotten(block, key, spares is None)
        return True

    def check(self) -> None:
        pairs = [(block, key) for key, block in self.blocks.items()]
        pairs += [(block, key) for key, spares in self._spares.items() for block in spares]
        ensure(sorted(pairs) == sorted(self.keys.items()), "the prefix index contradicts itself")
        ensure(self._spares.keys() <= self.blocks.keys(), "a spare block has no twin")
