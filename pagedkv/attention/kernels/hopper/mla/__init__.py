"""Split-KV's first stage for MLA on Hopper, in Gluon. See docs/kernels.md."""
