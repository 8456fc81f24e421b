"""Check and time tensor parallel. See docs/tensor-parallel.md."""
