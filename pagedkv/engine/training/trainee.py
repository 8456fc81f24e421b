"""The model as a training loop sees it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from pagedkv.engine.checks import is_integer
from pagedkv.engine.limits import Limits
from pagedkv.engine.model import LoadedModel
from pagedkv.engine.modes import loading_modes
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.runner import NewRunner, Runner
from pagedkv.errors import InvalidArgumentError

if TYPE_CHECKING:
    from pagedkv.engine.training.stowing import Stowed

Update = list[Callable[[], object]]
"""What writes each new weight."""


class Trainee:
    """Holds what outlasts a runner: the weights, and all that is needed to make another."""

    def __init__(
        self,
        loaded: LoadedModel,
        limits: Limits,
        options: EngineOptions,
        runner: Runner,
        num_blocks: int,
        *,
        is_own: bool,
        new_runner: NewRunner,
    ) -> None:
        """`is_own` says that the engine has loaded the weights, so that nobody else uses them."""
        self._loaded, self._limits, self._options = loaded, limits, options
        self._num_blocks, self._is_own = num_blocks, is_own
        self._new_runner = new_runner
        self._stream = runner.stream  # torch would keep a workspace for each new one
        self._stowed: Stowed | None = None

    @loading_modes()
    def check_update(self, named_tensors: Any) -> Update:
        from pagedkv.engine.training.updates import check_update

        # Views cannot be made of weights that are stowed.
        self._fetch_weights()
        return check_update(self._loaded.model, named_tensors)

    @loading_modes()
    def apply(self, update: Update) -> None:
        """It waits for the whole device, since the new values may come from any stream."""
        self._synchronize()
        with torch.inference_mode():  # a user's weights may have been made under it
            for write in update:
                write()
        if self._options.calculate_kv_scales:
            from pagedkv.engine.model.calibration import warn_of_stale_scales

            warn_of_stale_scales(self._loaded.model, self._loaded.device, self._loaded.tokenizer)
        self._synchronize()

    def check_sleep(self, level: Any) -> None:
        if not is_integer(level) or level not in (1, 2):
            raise InvalidArgumentError(f"level must be 1 or 2, not {level!r}")
        if level == 2 and not self._is_own:
            raise InvalidArgumentError(
                "level 2 would take the weights from the model object that the engine was given. "
                "Use level 1, or start the engine from a checkpoint"
            )
        if level == 2 and self._stowed is None and self._loaded.device.type == "cuda":
            from pagedkv.engine.training.stowing import Stowed

            self._stowed = Stowed(self._loaded.model, self._loaded.device)

    def sleep(self, level: int) -> None:
        """The runner is closed by now. On a CPU the weights are in host memory already."""
        if self._loaded.device.type == "cuda":
            self._synchronize()
            if level == 2 and self._stowed is not None:
                self._stowed.stow()
            torch.cuda.empty_cache()

    @loading_modes()
    def wake_up(self) -> Runner:
        """The graphs are captured again, since they hold the addresses of the old memory."""
        loaded, limits, options = self._loaded, self._limits, self._options
        self._fetch_weights()
        runner = self._new_runner(loaded, limits, options, self._stream)
        try:
            runner.start(self._num_blocks, use_graphs=not options.enforce_eager)
        except BaseException:
            runner.close()
            raise
        return runner

    def _fetch_weights(self) -> None:
        if self._stowed is not None:
            self._stowed.fetch()
            self._synchronize()
            self._stowed = None

    def _synchronize(self) -> None:
        if self._loaded.device.type == "cuda":
            torch.cuda.synchronize(self._loaded.device)
