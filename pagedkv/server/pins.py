"""Keep the prompts of requests that ask for it, within the operator's limits."""

import contextlib
from collections.abc import Iterable

from pagedkv.engine.prompts import PromptType
from pagedkv.errors import PagedKVError
from pagedkv.server.errors import Refusal
from pagedkv.server.served import ServedEngine, ServedPin

MAX_PINS = 1024  # those on one prefix take no more blocks, but the engine walks through them all


class PromptPins:
    def __init__(self, engine: ServedEngine, max_seconds: float) -> None:
        self._engine = engine
        self._max_seconds = max_seconds
        self._pins: list[ServedPin] = []

    def check(self, seconds: float) -> None:
        if not self._max_seconds:
            message = "cache_ttl needs a server that was started with --max-cache-ttl"
            raise Refusal(400, message, param="cache_ttl", code="unsupported")
        if not 0 < seconds <= self._max_seconds:
            message = f"cache_ttl must be above 0, and at most {self._max_seconds:g} seconds"
            raise Refusal(400, message, param="cache_ttl")

    async def keep(self, prompts: Iterable[PromptType], seconds: float) -> int:
        """Count the tokens that are kept. A reply is ready, so a refusal only makes them fewer."""
        count = 0
        for prompt in prompts:
            with contextlib.suppress(PagedKVError):
                pin = await self._engine.pin(prompt, seconds)
                self._pins = [each for each in self._pins if each.active]
                if pin.num_tokens and len(self._pins) < MAX_PINS:
                    self._pins.append(pin)
                    count += pin.num_tokens
                else:
                    pin.release()
        return count
