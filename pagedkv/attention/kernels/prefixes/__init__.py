"""Kernels for rows that share leading keys. docs/attention.md shows how they fit together."""
