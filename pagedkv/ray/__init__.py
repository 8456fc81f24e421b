"""Many engines on a Ray cluster: `data.generate` for batches, and `serve.build_app` for HTTP.

It needs the extra `ray`. See docs/ray.md.
"""
