"""Run every causal architecture of transformers at a tiny size, against its own forward pass."""
