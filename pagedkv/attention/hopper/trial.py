"""A small call of each Hopper kernel beside the portable one, for an unknown Triton release."""

import torch
from torch import Tensor

from pagedkv.attention.hopper import choice
from pagedkv.attention.tuning import calls
from pagedkv.attention.tuning.cases import Case
from pagedkv.attention.tuning.inputs import TOLERANCE, Inputs, relative_error

# Whole and partial tiles and pages, and in each case a row that is cut over its keys
CASES = {
    "prefill": Case(8, 2, 128, seq_lens=(300, 5001), query_lens=(300, 40)),
    "MLA": Case(16, 1, 576, seq_lens=(700, 17), v_head_dim=512, v_in_k=True),
}
SCALE = 0.5  # scores so far apart that the output is often rescaled


def find_fault(device: torch.device) -> str | None:
    """What is wrong with the Hopper kernels; None if they agree with the portable ones."""
    for name, case in CASES.items():
        inputs = Inputs(case, device, num_copies=1)
        expected = _attend(inputs, hopper=False)
        try:
            error = relative_error(_attend(inputs, hopper=True), expected)
        except Exception as fault:  # a changed compiler may raise anything
            return f"the one for {name} fails with {_summarize(fault)}"
        if error > TOLERANCE:
            return f"the one for {name} differs from the portable one by {error:.2g}"
    return None


def _attend(inputs: Inputs, *, hopper: bool) -> Tensor:
    bind = calls.prefill if inputs.case.query_lens else calls.decode_with
    with choice.forced(hopper=hopper):
        return bind(inputs, backend="triton", scale=SCALE)(*inputs.caches[0])


def _summarize(fault: BaseException) -> str:
    """The last line of the first cause. Triton's errors begin with pages of source."""
    while fault.__cause__ is not None:
        fault = fault.__cause__
    last_line = str(fault).strip().rpartition("\n")[2]
    return f"{type(fault).__name__}: {last_line}"
