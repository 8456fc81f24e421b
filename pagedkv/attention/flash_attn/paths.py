"""Which way the work before attention goes: through one Triton kernel, or through torch."""

from torch import Tensor

from pagedkv.attention import backends, dispatch


def uses_kernel(tensor: Tensor) -> bool:
    """A tracer is given the torch form, which it can fuse by itself."""
    if dispatch.is_traced(tensor):
        return False
    return backends.resolve(None, tensor.device) == "triton"


def can_read(tensor: Tensor) -> bool:
    """Whether a look at the values costs no sync, so that bad ones can be refused."""
    return tensor.is_cpu and not dispatch.is_traced(tensor)
