"""The Triton kernels behind `launch`."""
