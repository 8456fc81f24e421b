"""The Triton releases that the kernels have run on. Gluon is experimental, and changes in each."""

KNOWN = ("3.6", "3.8", "3.9")


def installed() -> str:
    """The installed release, without its patch number."""
    import triton

    return ".".join(triton.__version__.split(".")[:2])
