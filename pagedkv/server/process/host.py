"""The engine's side of the link. Each call of the child's is a task, which it knows by a key."""

import asyncio
import contextlib
import logging
import socket
import threading
import time
from collections.abc import Coroutine, Mapping
from typing import Any

from pagedkv.cache.pins import Pin
from pagedkv.engine.async_engine import AsyncLLMEngine
from pagedkv.engine.prompts import PromptType
from pagedkv.engine.sampling import RequestOutputKind, SamplingParams
from pagedkv.engine.stream import copy_of
from pagedkv.errors import PagedKVError
from pagedkv.server.pacing import Pace
from pagedkv.server.process.link import Link
from pagedkv.server.process.outbox import Outbox, Outlet
from pagedkv.server.process.packing import pack

logger = logging.getLogger(__name__)

REPORT_SECONDS = 0.1  # for the child's metrics


async def host(engine: AsyncLLMEngine, end: socket.socket) -> None:
    """Do the child's calls until it has gone."""
    link = await Link.open(end)
    listener = _Host(engine, link)
    work = (link.listen(listener), listener.send_outputs(), listener.send_reports())
    done, _ = await asyncio.wait(
        [asyncio.create_task(each) for each in work], return_when=asyncio.FIRST_COMPLETED
    )
    done.pop().result()


class _Host:
    def __init__(self, engine: AsyncLLMEngine, link: Link) -> None:
        self._engine = engine
        self._link = link
        self._pace = Pace()
        self._outbox = Outbox()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._pins: dict[int, Pin] = {}

    async def send_outputs(self) -> None:
        while True:
            await self._outbox.wait()
            # The child rests for as long, and would only merge what came sooner.
            packed, has_ending = self._outbox.take(time.monotonic() + self._pace.pause)
            if has_ending:  # so that a client who sees an end finds it in the metrics
                self._report()
            self._link.send("outputs", packed)

    async def send_reports(self) -> None:
        while True:
            self._report()
            await asyncio.sleep(REPORT_SECONDS)

    def on_submit(
        self, key: int, prompts: Mapping[str, PromptType], params: SamplingParams, priority: int
    ) -> None:
        self._start(key, self._submit(key, prompts, params, priority))

    def on_pin(self, key: int, prompt: PromptType, ttl: float) -> None:
        self._start(key, self._pin(key, prompt, ttl))

    def on_check_health(self, key: int) -> None:
        self._start(key, self._check_health(key))

    def on_cancel(self, key: int) -> None:
        # Later, since a task that is cancelled before its first turn would never tidy up.
        asyncio.get_running_loop().call_soon(self._cancel, key)

    def on_shutdown(self) -> None:
        threading.Thread(target=self._engine.shutdown).start()  # it waits for a step

    def _start(self, key: int, call: Coroutine[Any, Any, None]) -> None:
        self._tasks[key] = asyncio.create_task(self._run(key, call))

    async def _run(self, key: int, call: Coroutine[Any, Any, None]) -> None:
        try:
            await call
        except PagedKVError as error:
            self._link.send("error", key, error)
        except Exception:
            logger.exception("a request has failed")
            self._link.send("error", key, PagedKVError("the engine's process has logged the cause"))
        finally:
            del self._tasks[key]

    async def _submit(
        self, key: int, prompts: Mapping[str, PromptType], params: SamplingParams, priority: int
    ) -> None:
        is_streamed = params.output_kind is not RequestOutputKind.FINAL_ONLY
        is_scored = params.logprobs is not None or params.prompt_logprobs is not None
        outlet = Outlet(self._outbox, key, prompts, is_bulky=is_scored and not is_streamed)
        abandon = await self._engine._submit_to(outlet, prompts, params, priority)
        self._link.send("answer", key, None)
        try:
            with self._pace.counting(key) if is_streamed else contextlib.nullcontext():
                await outlet.has_ended.wait()
        except asyncio.CancelledError:
            abandon()
            raise
        if outlet.error is not None:
            raise copy_of(outlet.error)
        for output in outlet.held:  # half a million logprobs would stop the loop for half a second
            packed = await asyncio.to_thread(pack, output, is_first=True)
            self._link.send("outputs", [(key, packed)])

    async def _pin(self, key: int, prompt: PromptType, ttl: float) -> None:
        self._pins[key] = pin = await self._engine.pin(prompt, ttl)
        self._pins = {name: each for name, each in self._pins.items() if each.active}
        self._report()
        self._link.send("answer", key, (pin.num_tokens, set(self._pins)))

    async def _check_health(self, key: int) -> None:
        await self._engine.check_health()
        self._link.send("answer", key, None)

    def _cancel(self, key: int) -> None:
        if (task := self._tasks.get(key)) is not None:
            task.cancel()
        elif (pin := self._pins.pop(key, None)) is not None:
            pin.release()

    def _report(self) -> None:
        self._link.send("stats", self._engine.stats())
