"""A model that a test can hold in mid-step or break, so that no test depends on timing."""

import asyncio
import threading

from pagedkv.engine.model import load_model

SMALL = {"block_size": 16, "num_blocks": 256, "max_num_seqs": 8, "max_num_batched_tokens": 64}


class GatedToy:
    """The toy model, on the CPU, where every step calls `forward`."""

    def __init__(self):
        loaded = load_model("toy", device="cpu")
        self._model, self.tokenizer, self.device = loaded.model, loaded.tokenizer, loaded.device
        self.gate, self.is_waiting = threading.Event(), threading.Event()
        self.gate.set()
        self.error = None

    def __getattr__(self, name):
        return getattr(self._model, name)

    def forward(self, token_ids, positions, attend):
        if not self.gate.is_set():
            self.is_waiting.set()
            self.gate.wait()
        if self.error is not None:
            raise self.error
        return self._model.forward(token_ids, positions, attend)


async def until(condition):
    """Fails only if `condition` stays false for far longer than any machine needs."""
    for _ in range(30_000):
        if condition():
            return
        await asyncio.sleep(0.002)
    raise AssertionError("the condition never came true")
