"""Split-KV's first stage on Hopper, for heads of 64 and 128."""
