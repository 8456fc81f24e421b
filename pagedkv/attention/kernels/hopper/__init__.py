"""Kernels in Gluon for Hopper cards. See docs/kernels.md."""
