"""Attention kernels beside their peers: `python -m bench.kernels --help`."""
