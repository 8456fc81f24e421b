"""From a table of prompts to the same table with their results."""

import asyncio
import dataclasses
from typing import Any

import pyarrow as pa

from pagedkv.engine.async_engine import AsyncLLMEngine
from pagedkv.engine.checks import kind_of
from pagedkv.engine.outputs import CompletionOutput
from pagedkv.engine.sampling import RequestOutputKind, SamplingParams
from pagedkv.errors import ConstraintError, InvalidArgumentError

PROMPT_COLUMNS = ("prompt", "prompt_token_ids", "messages")
READ_COLUMNS = (*PROMPT_COLUMNS, "cache_salt", "sampling_params")

_COMPLETION = pa.struct(
    {
        "text": pa.large_string(),
        "token_ids": pa.large_list(pa.int32()),
        "logprobs": pa.large_list(pa.float64()),
        "finish_reason": pa.string(),
    }
)
# Stated, so that a batch of only good rows and one of only bad rows have the same types.
RESULTS = pa.schema(
    {
        "outputs": pa.list_(_COMPLETION),
        "num_prompt_tokens": pa.int64(),
        "num_cached_tokens": pa.int64(),
        "error": pa.struct({"type": pa.string(), "message": pa.string()}),
    }
)


def check_columns(names: list[str]) -> None:
    if not set(names) & set(PROMPT_COLUMNS):
        raise InvalidArgumentError(
            f"the dataset needs one of the columns {', '.join(PROMPT_COLUMNS)}, but has {names}"
        )
    if taken := [name for name in RESULTS.names if name in names]:
        raise InvalidArgumentError(f"the results would overwrite the columns {taken}: rename them")


def check_params(params: SamplingParams) -> None:
    """Refuse what the results have no column for."""
    if params.prompt_logprobs is not None:
        raise InvalidArgumentError("prompt_logprobs is not supported in a dataset")
    if params.logprobs:
        raise InvalidArgumentError("logprobs must be 0 in a dataset, for the chosen tokens' alone")


async def with_results(engine: AsyncLLMEngine, batch: pa.Table, params: SamplingParams) -> pa.Table:
    """`batch` and the columns of `RESULTS`. The other columns never leave Arrow."""
    check_columns(batch.column_names)
    read = batch.select([name for name in READ_COLUMNS if name in batch.column_names])
    results = await asyncio.gather(
        *(_result(engine, read.slice(index, 1), params) for index in range(len(batch)))
    )
    added = pa.Table.from_pylist(results, schema=RESULTS)
    for field in RESULTS:
        batch = batch.append_column(field, added[field.name])
    return batch


async def _result(engine: AsyncLLMEngine, row: pa.Table, params: SamplingParams) -> dict[str, Any]:
    """A row's own fault is its result. The engine's is raised, since the next row would have it."""
    try:
        fields = _fields(row)
        params = _row_params(params, fields.pop("sampling_params", {}))
        if "messages" in fields:
            fields |= await engine.chat_prompt(fields.pop("messages"))
        [output] = [each async for each in engine.generate(fields, params)]
        if output.error is not None:
            raise output.error
    except (InvalidArgumentError, ConstraintError) as error:
        return {"error": {"type": type(error).__name__, "message": str(error)}}
    return {
        "outputs": [_completion(each) for each in output.outputs],
        "num_prompt_tokens": len(output.prompt_token_ids),
        "num_cached_tokens": output.num_cached_tokens,
    }


def _fields(row: pa.Table) -> dict[str, Any]:
    try:
        fields = _without_nulls(row.to_pylist()[0])
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"the row has text that is not UTF-8: {error}") from None
    if sum(name in fields for name in PROMPT_COLUMNS) != 1:
        raise InvalidArgumentError(f"give exactly one of {', '.join(PROMPT_COLUMNS)}")
    return fields


def _without_nulls(value: Any) -> Any:
    """Arrow gives each dict of a column the keys of all the others, which a template would see."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _row_params(params: SamplingParams, given: object) -> SamplingParams:
    if not isinstance(given, dict) or not all(isinstance(name, str) for name in given):
        raise InvalidArgumentError(f"sampling_params must be a dict by name, not {kind_of(given)}")
    params = dataclasses.replace(params, **given)
    params.output_kind = RequestOutputKind.FINAL_ONLY
    check_params(params)
    return params


def _completion(completion: CompletionOutput) -> dict[str, Any]:
    chosen = None
    if completion.logprobs is not None:
        pairs = zip(completion.token_ids, completion.logprobs, strict=True)
        chosen = [entries[token_id].logprob for token_id, entries in pairs]
    return {
        "text": completion.text,
        "token_ids": completion.token_ids,
        "logprobs": chosen,
        "finish_reason": completion.finish_reason,
    }
