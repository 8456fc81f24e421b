"""Kernels for rows that share leading keys. docs/shared-prefixes.md shows how they fit together."""
