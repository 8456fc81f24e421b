"""`deterministic=True`: a token has the same bits whatever is computed beside it.

Attention keeps that promise through `batch_invariant`. This package keeps it for the rest of a
model, and `invariant_score` for logprobs. docs/deterministic.md has the whole picture.
"""
