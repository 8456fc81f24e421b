"""Whole-engine benchmarks: `python -m bench.engine` on a GPU, `bench.engine.cpu` on a CPU."""
