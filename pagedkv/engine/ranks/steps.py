"""A step as it travels: without the scheduler's objects, and without a user's.

Rank 0's tokens reach the others in every forward pass, so these need no sampling options and no
masks. They do need the seed, for sampled attention, and must join in scoring a prompt.
"""

import dataclasses
from typing import Any, NamedTuple, cast

import numpy as np

from pagedkv.engine.prompts import Prompt
from pagedkv.engine.request import Request
from pagedkv.engine.sampling.params import SamplingParams
from pagedkv.scheduler import Admission, Step


class _Brief(NamedTuple):
    seed: int
    prompt_logprobs: int | None
    prompt_logprobs_start: int


def pack(step: Step) -> Step:
    admissions = tuple(map(_pack_admission, step.admissions))
    return dataclasses.replace(step, admissions=admissions, _epochs=(), _sampling_earlier=())


def unpack(step: Step) -> Step:
    return dataclasses.replace(step, admissions=tuple(map(_unpack_admission, step.admissions)))


def _pack_admission(admission: Admission) -> Admission:
    request = cast(Request, admission.request_id)
    params = request.params
    brief = _Brief(request.seed, params.prompt_logprobs, params.prompt_logprobs_start)
    token_ids: Any = np.array(admission.token_ids, np.int32)
    return admission._replace(request_id=brief, token_ids=token_ids)


def _unpack_admission(admission: Admission) -> Admission:
    seed, count, start = cast(_Brief, admission.request_id)
    params = SamplingParams(temperature=0, prompt_logprobs=count, prompt_logprobs_start=start)
    token_ids: Any = admission.token_ids[: admission.num_prompt_tokens]
    no_output: Any = None
    prompt = Prompt(None, token_ids, None, False)
    request = Request("", prompt, params, 0, frozenset(), no_output, seed=seed)
    return admission._replace(request_id=request)
