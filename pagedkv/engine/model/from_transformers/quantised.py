"""Between a quantised checkpoint and transformers, which is given floats and a plain config."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pagedkv.engine.model.config import with_text_part
from pagedkv.engine.model.from_transformers.checkpoint_names import checkpoint_views, on_meta
from pagedkv.engine.model.from_transformers.tracing import KV_SCALES
from pagedkv.engine.model.kv_scales import is_attention_scale, read_kv_scales
from pagedkv.engine.model.schemes import Scheme, read_scheme
from pagedkv.engine.model.settings import Settings
from pagedkv.engine.model.storage import Stored
from pagedkv.errors import CheckpointError

KEY = "quantization_config"
ATTENTION = ".self_attn"


class Quantization(NamedTuple):
    scheme: Scheme | None  # of the fp8 weights that the model is to have
    is_mxfp4: bool
    has_config: bool

    @classmethod
    def read(cls, given: Settings, option: str | None) -> "Quantization":
        """Any other scheme is refused by name."""
        part = next((each for each in with_text_part(given) if each.get(KEY)), None)
        method = part and part.section(KEY).get("quant_method")
        is_mxfp4 = method == "mxfp4" and given.get("model_type") == "gpt_oss"
        scheme = None if part is None or is_mxfp4 else read_scheme(part)
        return cls(scheme or (Scheme() if option else None), is_mxfp4, part is not None)

    def floats(
        self, stored: Stored, device: torch.device, dtype: torch.dtype
    ) -> tuple[dict[str, Tensor], Stored]:
        """What transformers gets in place of the quantised tensors, and all that is not theirs."""
        floats: dict[str, Tensor] = {}
        used = set(filter(is_attention_scale, stored)) if self.has_config else set()
        if self.is_mxfp4:
            from pagedkv.engine.model.from_transformers import mxfp4

            for name in mxfp4.packed_names(stored):
                floats[name] = mxfp4.unpack(stored, name, device, dtype)
                used |= {name + mxfp4.BLOCKS, name + mxfp4.SCALES}
        elif self.scheme is not None and self.scheme.is_stored:
            from pagedkv.engine.model.fp8_storage import FP8_FORMAT, with_its_scales
            from pagedkv.engine.model.from_transformers.module_storage import stand_in

            for name, tensor in stored.items():
                if tensor.format != FP8_FORMAT:
                    continue
                if not name.endswith(".weight") or len(tensor.shape) != 2:
                    raise CheckpointError(
                        f"{tensor.path}: {name} is fp8, but only a linear layer's or one expert's "
                        "weight may be"
                    )
                floats[name] = stand_in(tensor.shape, dtype)
                used.update(with_its_scales(name, stored))
        return floats, {name: tensor for name, tensor in stored.items() if name not in used}

    def note_kv_scales(self, model: nn.Module, stored: Stored) -> None:
        """On each attention module, where the trace finds them."""
        if not self.has_config or not any(map(is_attention_scale, stored)):
            return
        pairs = {
            tuple(each.partition(f"{ATTENTION}.")[0] + ATTENTION for each in (name, view.owner))
            for name, view in checkpoint_views(model, on_meta(model)).items()
            if f"{ATTENTION}." in name and f"{ATTENTION}." in view.owner
        }
        for stored_as, path in sorted(pairs):
            setattr(model.get_submodule(path), KV_SCALES, read_kv_scales(stored, stored_as))


def without_quantization(values: dict[str, Any]) -> dict[str, Any]:
    """Or else transformers would bring in its own quantiser."""
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if key != KEY
    }
