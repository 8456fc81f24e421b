"""Speculative decoding: guess some tokens, and check them all in one pass over the weights."""

from pagedkv.engine.speculation.protocols import DraftBatch, Proposer

__all__ = ["DraftBatch", "Proposer"]
