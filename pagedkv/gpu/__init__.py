"""What all kernels need of a card and of Triton: its facts, the launcher, and dependent launch."""
