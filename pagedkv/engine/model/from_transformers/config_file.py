"""Give transformers a config.json that it reads as its owner meant, and say what it ignored."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pagedkv.engine.model.checkpoint import CONFIG
from pagedkv.engine.model.config import DTYPE_NAMES, with_text_part
from pagedkv.engine.model.from_transformers.positions import rope_blocks
from pagedkv.engine.model.rope_keys import PARTIAL, THETA, TYPE, read_base, warn_of_misspellings
from pagedkv.engine.model.settings import Settings, warn

# The engine chooses the kernels. These keys can also name code on the hub, which would then run.
_KERNEL_KEYS = ("attn_implementation", "experts_implementation")
# The keys of `rope_parameters` that belong to the weights, whatever scaling is put on top.
_UNSCALED = (THETA, PARTIAL, "mrope_section", "mrope_interleaved", "llama_4_scaling_beta")


@contextlib.contextmanager
def plain_copy(folder: Path, given: Settings, *, with_code: bool) -> Iterator[Path]:
    """A folder with the config in plain UTF-8, and with the checkpoint's code only if asked."""
    if given.get("configuration_files"):
        raise given.wrong("configuration_files", f"absent, since only {CONFIG} is read")
    with tempfile.TemporaryDirectory() as parent:
        copy = Path(parent, folder.resolve().name)  # transformers names the code's package after it
        copy.mkdir(exist_ok=True)
        (copy / CONFIG).write_text(json.dumps(_plain(given)))
        for path in folder.glob("*.py") if with_code else ():
            shutil.copyfile(path, copy / path.name)
        yield copy


def check_rope_keys(given: Settings, model: Any) -> None:
    """Compare the file with what `model` was built from: each architecture reads its own way."""
    if not type(model).__module__.startswith("transformers."):
        return  # a checkpoint's own code may keep these keys anywhere
    has_rope = any(hasattr(module, "rope_type") for module in model.modules())
    used = rope_blocks(getattr(model.config.get_text_config(), "rope_parameters", None))
    for part in with_text_part(given):
        warn_of_misspellings(part)
        if has_rope:
            _warn_if_ignored(Settings({THETA: part.get(THETA)}, part.source), used)
            for name in ("rope_scaling", "rope_parameters"):
                for block in rope_blocks(part.get(name)):
                    _warn_if_ignored(Settings(block, f"{name} in {part.source}"), used)
        elif part.get("rope_scaling"):
            raise part.wrong("rope_scaling", f"absent, since {type(model).__name__} cannot use it")


def _plain(config: Settings) -> dict[str, Any]:
    values = {}
    for key, value in config.values.items():
        is_odd_dtype = key in ("dtype", "torch_dtype") and str(value) not in DTYPE_NAMES
        if key.lstrip("_") not in _KERNEL_KEYS and not is_odd_dtype:
            is_part = key.endswith("_config") and isinstance(value, dict)
            values[key] = _plain(config.section(key)) if is_part else value
    scaling, parameters = (
        config.section(name).values if config.get(name) else {}
        for name in ("rope_scaling", "rope_parameters")
    )
    for block in config.values, scaling, *rope_blocks(parameters):
        if not isinstance(block.get(THETA), list | dict):
            read_base(Settings(block, config.source))  # to refuse a wrong one
    if config.section("text_config").get("rope_parameters"):
        values.pop("rope_scaling", None)  # only the text part's counts
    elif scaling and parameters:  # transformers would drop the saved block, and the base with it
        kept = {key: parameters[key] for key in _UNSCALED if key in parameters}
        kept = {key: value for key, value in kept.items() if config.get(key) is None}
        kind = {TYPE: scaling["type"]} if "type" in scaling else {}
        values["rope_scaling"] = kept | kind | scaling
    return values


def _warn_if_ignored(place: Settings, used: list[dict[str, Any]]) -> None:
    def counts(key: str, value: Any, block: dict[str, Any]) -> bool:
        is_scaled = block.get(TYPE) != "default"
        if key in (TYPE, "type"):  # transformers renames some types, but keeps the name in `type`
            names = block.get(TYPE), block.get("type")
            return value in ("default", "mrope") or (is_scaled and value in (*names, "su"))
        return block.get(key) == value and (is_scaled or key != "factor")

    ignored = [
        key
        for key, value in place.values.items()
        if value is not None and not any(counts(key, value, block) for block in used)
    ]
    if ignored:
        warn(f"{place.source}: {', '.join(ignored)} will be ignored; the model's RoPE is {used}")
