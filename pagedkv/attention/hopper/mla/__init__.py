"""Split-KV's first stage for MLA on Hopper, in Gluon. See docs/hopper.md."""

from pagedkv.attention.hopper.mla.launch import count_lanes, run, serves, supports

__all__ = ["count_lanes", "run", "serves", "supports"]
