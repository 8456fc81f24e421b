"""Benchmarks of pagedkv beside its peers."""
