"""Batch generation as a stage of Ray Data. Each task takes one batch, and gives it back packed."""

import logging
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import ray.data

from pagedkv.engine.checks import kind_of
from pagedkv.engine.sampling import SamplingParams
from pagedkv.engine.sampling.params import MAX_COUNT, own_copy
from pagedkv.errors import EngineStoppedError, InvalidArgumentError, RankLostError
from pagedkv.ray import engines, rows
from pagedkv.ray.packing import pack, unpack

__all__ = ["generate"]

BATCHES_AT_ONCE = 2  # in one engine, so that the second fills the room that the first one leaves

logger = logging.getLogger(__name__)


def generate(
    dataset: ray.data.Dataset,
    model: Any,
    sampling_params: SamplingParams | None = None,
    *,
    num_replicas: int = 1,
    batch_size: int = 512,
    ray_actor_options: Mapping[str, Any] | None = None,
    **engine_options: Any,
) -> ray.data.Dataset:
    """Each row of `dataset` once, with its `outputs` or its `error`. Nothing runs until it is read.

    docs/ray.md lists the columns.
    """
    if not isinstance(dataset, ray.data.Dataset):
        raise InvalidArgumentError(f"dataset must be a ray.data.Dataset, not {kind_of(dataset)}")
    params = own_copy(SamplingParams() if sampling_params is None else sampling_params)
    rows.check_params(params)
    engines.check_count("num_replicas", num_replicas)
    engines.check_count("batch_size", batch_size)
    engines.check_options(model, engine_options)
    if names := dataset.columns(fetch_if_missing=False):
        rows.check_columns(names)
    engine_options, actor_options = engines.place(engine_options, ray_actor_options)
    pool = ray.data.ActorPoolStrategy(
        size=num_replicas,
        max_concurrent_calls_per_actor=BATCHES_AT_ONCE,
        max_tasks_in_flight_per_actor=BATCHES_AT_ONCE,
    )
    packed = dataset.repartition(target_num_rows_per_block=batch_size, strict=True).map_batches(
        Generate,
        fn_constructor_args=(model, engine_options, params),
        batch_size=None,
        batch_format="pyarrow",
        compute=pool,
        **actor_options,
    )
    return packed.map_batches(unpack, batch_size=None, batch_format="pyarrow")


class Generate:
    """One engine, in an actor of Ray's."""

    def __init__(self, model: Any, options: dict[str, Any], params: SamplingParams) -> None:
        # The batches limit the queue.
        self._model, self._options = model, options | {"max_queue_size": MAX_COUNT}
        self._engine = engines.start_engine(model, self._options)
        self._params = params

    async def __call__(self, batch: pa.Table) -> pa.Table:
        """Ray does not see a rank die. A batch gets one more try, since it may be the cause."""
        engine = self._engine
        try:
            return pack(await rows.with_results(engine, batch, self._params))
        except EngineStoppedError as error:
            if not isinstance(error.__cause__, RankLostError):
                raise
            logger.warning("a batch runs again on a new engine, since %s", error)
        if self._engine is engine:  # or else the other batch has seen to it
            engine.shutdown()
            self._engine = engines.start_engine(self._model, self._options)
        return pack(await rows.with_results(self._engine, batch, self._params))
