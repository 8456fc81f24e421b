"""Kernels in Gluon for Hopper cards. See docs/hopper.md."""
