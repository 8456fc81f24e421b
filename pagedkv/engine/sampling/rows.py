"""The state of each running completion, kept on the device."""

import hashlib
import math
import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch

from pagedkv.engine.sampling import layout
from pagedkv.engine.sampling.layout import Column
from pagedkv.engine.sampling.params import GREEDY_BELOW, SamplingParams

_SETTINGS = struct.Struct(f"={layout.FIRST_FLOAT:d}i{layout.NUM_COLUMNS - layout.FIRST_FLOAT}f")


class RowSetup(NamedTuple):
    """A completion that takes over a row: a new one, or one that returns after preemption."""

    row: int
    params: SamplingParams  # from `checked_params`
    seed: int  # `params.seed`, or one drawn for the request
    output_index: int  # which of the request's n completions this is
    token_ids: Sequence[int]  # the prompt, then the output committed so far
    num_prompt_tokens: int
    ending_token_ids: Collection[int] = ()  # masked until there are min_tokens


class Masks(NamedTuple):
    """Which tokens the lines of a step may get. Token t is bit `t % 32` of word `t // 32`."""

    bits: torch.Tensor  # [masks, words]; each that is used allows at least one token
    indices: torch.Tensor  # [batch]; each line's mask, or -1 for none


class RowTables:
    """Tensors that never move, so that a CUDA graph can read them. `layout` gives the formats."""

    def __init__(self, num_rows: int, vocab_size: int, device: torch.device) -> None:
        self.vocab_size = vocab_size
        self.device = device
        self.settings = torch.zeros(num_rows, layout.NUM_COLUMNS, dtype=torch.int32, device=device)
        self.biases = torch.zeros(
            num_rows, layout.NUM_BIAS_SLOTS, dtype=torch.float32, device=device
        )
        # Left untouched until a row needs them, so that on a CPU they take no memory either.
        self.marks = torch.empty(num_rows, vocab_size, dtype=torch.int32, device=device)

    def write(self, setups: Sequence[RowSetup]) -> None:
        """Queue the writes on the current stream."""
        latest = {setup.row: setup for setup in setups}
        packed = bytearray().join(self._pack_settings(setup) for setup in latest.values())
        settings = np.frombuffer(packed, np.int32).reshape(-1, layout.NUM_COLUMNS)
        rows = np.array(list(latest), np.int64)
        self.settings.index_copy_(0, self._upload(rows), self._upload(settings))
        for setup, is_adjusted in zip(
            latest.values(), settings[:, Column.IS_ADJUSTED], strict=True
        ):
            if is_adjusted:
                self._write_marks(setup)

    def _pack_settings(self, setup: RowSetup) -> bytes:
        params = setup.params
        is_greedy = params.temperature < GREEDY_BELOW or params.top_k == 1
        top_k = params.top_k if 0 < params.top_k < self.vocab_size else 0
        is_filtered = not is_greedy and (top_k > 0 or params.top_p < 1 or params.min_p > 0)
        is_adjusted = _has_penalty(params) or bool(params.logit_bias) or _masks_endings(setup)
        return _SETTINGS.pack(
            *_noise_key(setup.seed, setup.output_index),
            len(setup.token_ids),
            setup.num_prompt_tokens + params.min_tokens,
            is_greedy,
            is_adjusted,
            is_filtered,
            top_k,
            1.0 if is_greedy else 1 / params.temperature,
            params.top_p,
            math.log(params.min_p) if params.min_p > 0 else -math.inf,
            params.presence_penalty,
            params.frequency_penalty,
            params.repetition_penalty,
        )

    def _write_marks(self, setup: RowSetup) -> None:
        biases = setup.params.logit_bias or {}
        marks = np.zeros(self.vocab_size, np.int32)
        if _has_penalty(setup.params):
            token_ids = np.array(setup.token_ids, np.int64)
            marks[token_ids[: setup.num_prompt_tokens]] = layout.IN_PROMPT
            np.add.at(marks, token_ids[setup.num_prompt_tokens :], layout.COUNT_ONE)
        marks[[token for token in setup.ending_token_ids if token < self.vocab_size]] |= layout.ENDS
        marks[list(biases)] |= np.arange(1, len(biases) + 1, dtype=np.int32) << layout.BIAS_SHIFT
        marked = np.flatnonzero(marks != 0)
        row = self.marks[setup.row].zero_()
        row.index_copy_(0, self._upload(marked), self._upload(marks[marked]))
        if biases:
            values = np.array(list(biases.values()), np.float32)
            self.biases[setup.row, 1 : len(biases) + 1] = self._upload(values)

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type != "cuda":
            return tensor.to(self.device)
        # torch's pool of pinned memory hands a buffer out again only once its copy has ended.
        return tensor.pin_memory().to(self.device, non_blocking=True)


def _noise_key(seed: int, output_index: int) -> tuple[int, ...]:
    digest = hashlib.blake2b(struct.pack("<QQ", seed % 2**64, output_index), digest_size=8)
    return struct.unpack("<ii", digest.digest())


def _has_penalty(params: SamplingParams) -> bool:
    return bool(
        params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    )


def _masks_endings(setup: RowSetup) -> bool:
    num_output_tokens = len(setup.token_ids) - setup.num_prompt_tokens
    return bool(setup.ending_token_ids) and num_output_tokens < setup.params.min_tokens
