"""flash-attn 2.8's forward functions, on pagedkv's kernels. See docs/flash-attn.md."""

from pagedkv.attention.flash_attn.functions import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]
