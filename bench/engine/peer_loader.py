"""Give vLLM pagedkv's random weights. Its own lie within ±0.001, and may choose other experts."""

from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

from bench.engine import drawn


@register_model_loader("drawn")
class DrawnLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """There is nothing to fetch."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        model.load_weights(drawn.weights(Path(model_config.model), torch.device("cuda")))


class InWorker:
    """As `worker_extension_cls`, it makes vLLM's own process import this module."""
