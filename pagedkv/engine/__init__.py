"""The transformer, sampling, text, and the loop that joins cache, attention and scheduler.

The public names are exported by `pagedkv` itself.
"""
