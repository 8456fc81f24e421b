"""fp8 weights: their scales in plain torch, and their products in Triton."""
