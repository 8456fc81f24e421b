"""A model that a test can hold, break or kill from another process, through files."""

import contextlib
import os
import signal
import time
from pathlib import Path

from pagedkv.engine.model import load_model

# Tokens that no test has by chance, since they count only as a run in a prompt.
KILL, HOLD, FAIL = "\1" * 8, "\2" * 8, "\3" * 8


class FragileToy:
    """The toy, which does as a prompt says. A file in `folder` tells of each such step."""

    def __init__(self, folder):
        loaded = load_model("toy", device="cpu")
        self._model, self.tokenizer, self.device = loaded.model, loaded.tokenizer, loaded.device
        self._folder = str(folder)  # a Path caches values, by which a store would tell models apart

    def __reduce__(self):
        return FragileToy, (self._folder,)

    def __getattr__(self, name):
        return getattr(self._model, name)

    def forward(self, token_ids, positions, attend):
        text = "".join(map(chr, token_ids.tolist()))
        if KILL in text:
            with contextlib.suppress(FileExistsError):  # only the first time
                Path(self._folder, "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        if FAIL in text:
            raise RuntimeError("the model has failed")
        if HOLD in text:
            (held := Path(self._folder, f"held-{os.getpid()}")).touch()
            while held.exists():
                time.sleep(0.01)
        return self._model.forward(token_ids, positions, attend)
