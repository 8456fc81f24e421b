"""gpt-oss's experts, which are stored in MXFP4, as floats.

Each byte of a `_blocks` tensor holds two 4-bit floats, the lower half first. Each block of 32 has
a byte in `_scales`, which is a float32's exponent.
"""

import torch
from torch import Tensor

from pagedkv.engine.model.storage import Stored, check_shape
from pagedkv.errors import CheckpointError

BLOCKS, SCALES = "_blocks", "_scales"
BLOCK_BYTES = 16
EXPONENT_BIAS = 127
MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # the highest of the four bits is the sign


def packed_names(stored: Stored) -> list[str]:
    """Of the weights that are stored as blocks and scales."""
    return [name.removesuffix(BLOCKS) for name in stored if name.endswith(f"_proj{BLOCKS}")]


def unpack(stored: Stored, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
    """[experts, inputs, outputs], on the host. `device` does the work, an expert at a time."""
    blocks, scales = stored[name + BLOCKS], stored.get(name + SCALES)
    if scales is None:
        raise CheckpointError(f"{blocks.path} has {blocks.name}, but {name}{SCALES} is missing")
    if {blocks.format, scales.format} != {"U8"} or blocks.shape[3:] != [BLOCK_BYTES]:
        raise CheckpointError(
            f"{blocks.path}: {blocks.name} and its scales must be U8, in blocks of {BLOCK_BYTES} "
            f"bytes, but are {blocks.format} {blocks.shape} and {scales.format}"
        )
    check_shape(scales, scales.name, tuple(blocks.shape[:3]))
    magnitudes = torch.tensor(MAGNITUDES, device=device)
    values = torch.cat([magnitudes, -magnitudes])
    pairs = torch.cartesian_prod(values, values).flip(1)  # for each byte
    powers = torch.tensor([2.0 ** (byte - EXPONENT_BIAS) for byte in range(256)], device=device)
    out = torch.empty(*blocks.shape, 2, dtype=dtype, device="cpu")
    for expert, codes, exponents in zip(out, blocks.read(), scales.read(), strict=True):
        factors = powers[exponents.to(device).int()][..., None, None]
        expert.copy_(pairs[codes.to(device).int()].mul_(factors).to(dtype))
    return out.flatten(2).mT
