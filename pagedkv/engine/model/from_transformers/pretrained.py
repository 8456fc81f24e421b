"""Build a transformers model from a checkpoint, and refuse what it would load with only a log."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from pagedkv.engine.model.checkpoint import Checkpoint, describe
from pagedkv.engine.model.config import class_names, refuse_other_files, with_text_part
from pagedkv.engine.model.from_transformers.config_file import check_rope_keys, plain_copy
from pagedkv.engine.model.from_transformers.fused import lay_out
from pagedkv.engine.model.from_transformers.quantised import Quantization, without_quantization
from pagedkv.engine.model.settings import Settings
from pagedkv.engine.model.storage import Storage, Stored
from pagedkv.engine.model.stored import StoredTensor, open_tensors
from pagedkv.engine.model.weights import FLOAT_FORMATS, not_float, warn_of_untied
from pagedkv.errors import CheckpointError, InvalidArgumentError, PagedKVError

if TYPE_CHECKING:
    from pagedkv.engine.model.shard import Shard

_AUTO_CLASSES = {
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
# Older releases saved these.
_OLD_BUFFERS = ("inv_freq", ".attn.bias", ".attention.bias", ".masked_bias")


class Pretrained:
    """A checkpoint whose config is accepted. Its weights are fetched only by `read`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        given: Settings,
        trust_remote_code: bool,
        quantization: str | None = None,
        *,
        shard: "Shard | None" = None,
    ) -> None:
        refuse_other_files(given)
        self._quantization = Quantization.read(given, quantization)
        if shard and self._quantization.scheme is not None:
            raise InvalidArgumentError(
                "fp8 weights in transformers' code are not supported with tensor_parallel_size "
                "above 1"
            )
        self._shard = shard
        self.storage: Storage | None = None  # of the fp8 weights, once they are loaded
        given = Settings(without_quantization(given.values), given.source)
        self._checkpoint = checkpoint
        text_class = _text_class(given)
        auto_class = None if text_class else _auto_class(given, trust_remote_code)
        with_code = bool(trust_remote_code and given.get("auto_map"))
        if with_code:
            checkpoint.fetch_code()
        copy = plain_copy(checkpoint.folder, given, with_code=with_code)
        is_scaled = any(part.get("rope_scaling") for part in with_text_part(given))
        subject = f"{given.source} with its rope_scaling" if is_scaled else given.source
        with _blaming(subject, *with_text_part(given)), copy as folder, torch.device("meta"):
            if auto_class is None:
                config = text_class.config_class.from_pretrained(folder)
                self._empty = text_class._from_config(config)
            else:
                trust = {"trust_remote_code": with_code}  # for `None`, transformers would ask
                config = transformers.AutoConfig.from_pretrained(folder, **trust)
                self._empty = getattr(transformers, auto_class).from_config(config, **trust)
        if config.is_encoder_decoder:
            raise CheckpointError(
                f"{type(self._empty).__name__} is not supported: it has an encoder"
            )
        check_rope_keys(given, self._empty)
        self.config = Settings(config.to_dict(), given.source)  # with transformers' defaults

    def random(self, device: torch.device, dtype: torch.dtype, seed: int) -> nn.Module:
        shrinks = self._quantization.scheme is not None or self._shard is not None
        drawn_on = torch.device("cpu") if shrinks else device
        gpus = [device.index] if drawn_on.type == "cuda" else []
        with torch.random.fork_rng(gpus), drawn_on:
            generator = torch.cuda.default_generators[gpus[0]] if gpus else torch.default_generator
            generator.manual_seed(seed)
            model = type(self._empty)._from_config(self._empty.config, dtype=dtype)
        _drop_other_modalities(model)
        if self._shard:
            self._shard.cut_modules(model)
        return self._place(model, device, dtype, None)

    def read(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        """transformers gets tensors and not the folder, so our rules choose among its files."""
        folder = self._checkpoint.folder
        with open_tensors(self._checkpoint.weight_files()) as stored:
            floats, plain = self._quantization.floats(stored, device, dtype)
            _refuse_integer_weights(self._empty, plain)
            try:
                with (
                    _blaming(f"the weights in {folder}"),
                    torch.random.fork_rng([]),
                    self._reading(plain, floats) as tensors,
                ):
                    model, report = type(self._empty).from_pretrained(
                        None,
                        config=self._empty.config,
                        state_dict=tensors,
                        dtype=dtype,
                        ignore_mismatched_sizes=True,  # to name them below
                        output_loading_info=True,
                        use_kernels=False,  # it would fetch them from the hub, and for the CPU
                    )
            except CheckpointError:
                _refuse_missing_experts(stored, folder)
                raise
            del floats, tensors
            _check_report(model, report, _drop_other_modalities(model), str(folder))
            _warn_if_untied(self._empty, model, folder)
            if self._shard:
                self._shard.cut_modules(model)
            if device.type == "cpu":  # or else they would follow any change to the mapped files
                for tensor in itertools.chain(model.parameters(), model.buffers()):
                    tensor.data = tensor.data.clone()
            # transformers also takes names without the prefix, as a base model saves them.
            named = {f"{model.base_model_prefix}.{name}": stored[name] for name in stored} | stored
            self._quantization.note_kv_scales(model, named)
            return self._place(model, device, dtype, named)

    def _reading(
        self, plain: Stored, floats: dict[str, torch.Tensor]
    ) -> contextlib.AbstractContextManager[dict[str, torch.Tensor]]:
        tensors = {name: tensor.read() for name, tensor in plain.items()} | floats
        if self._shard is None:
            return contextlib.nullcontext(tensors)
        return self._shard.reading(self._empty, tensors)

    def _place(
        self, model: nn.Module, device: torch.device, dtype: torch.dtype, stored: Stored | None
    ) -> nn.Module:
        if (scheme := self._quantization.scheme) is None:
            lay_out(model.to(device))
            return model
        from pagedkv.engine.model.from_transformers.module_storage import ModuleStorage

        self.storage = storage = ModuleStorage(device, dtype, scheme, stored)
        storage.place(model)
        return model


def _text_class(config: Settings) -> Any:
    """The class of a multimodal model's text part, saved alone, that no auto class knows."""
    kind, classes = config.get("model_type"), modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    for name in class_names(config):
        if str(kind) not in classes and name in classes.values():
            found = getattr(transformers, name)
            return found if found.config_class.model_type == kind else None
    return None


def _auto_class(config: Settings, trust_remote_code: bool) -> str:
    """The one that gives the class which the checkpoint names."""
    kind, named = str(config.get("model_type")), class_names(config)
    remote = [name for name in _AUTO_CLASSES if name in config.section("auto_map").values]
    if remote and trust_remote_code:
        return remote[0]
    for auto_class, classes in _AUTO_CLASSES.items():
        if kind in classes and (not named or classes[kind].lower() in map(str.lower, named)):
            return auto_class
    subject = f"the architecture {named[0] if named else kind} (model_type {kind})"
    if remote:
        raise CheckpointError(
            f"{subject} is defined by code in the checkpoint. If you trust that code, pass "
            "trust_remote_code=True"
        )
    raise CheckpointError(
        f"{subject} is not a causal language model of transformers {transformers.__version__}"
    )


def _drop_other_modalities(model: Any) -> tuple[str, ...]:
    """Remove the towers for images and sound, and return the prefixes of their weights."""
    keys = ("vision_config", "audio_config")
    kinds = tuple(type(config) for key in keys if (config := getattr(model.config, key, None)))
    dropped: tuple[str, ...] = ()
    for path, module in list(model.named_modules()):
        is_tower = isinstance(module, transformers.PreTrainedModel) and type(module.config) in kinds
        if is_tower and not path.startswith(dropped):
            model.set_submodule(path, nn.Module())
            dropped += (f"{path}.",)
    return dropped


def _refuse_integer_weights(model: nn.Module, stored: Mapping[str, StoredTensor]) -> None:
    """transformers would cast them. It may rename a tensor, so only its last name counts."""
    weights = model.named_parameters()
    floats = {name.rpartition(".")[2] for name, weight in weights if weight.is_floating_point()}
    for name, tensor in stored.items():
        is_weight = name.rpartition(".")[2] in floats and not name.endswith(_OLD_BUFFERS)
        if is_weight and tensor.format not in FLOAT_FORMATS:
            raise not_float(tensor)


def _refuse_missing_experts(stored: Collection[str], folder: Path) -> None:
    """transformers stacks a layer's experts in order, and cannot say which one it lacked."""
    found = defaultdict(list)
    for name in stored:
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(.*)", name):
            found[match[1]].append((int(match[2]), match[3]))
    for layer, pairs in found.items():
        numbers, parts = zip(*pairs, strict=True)
        for number, part in itertools.product(range(len(set(numbers))), sorted(set(parts))):
            if (name := f"{layer}.{number}.{part}") not in stored:
                raise CheckpointError(f"the weight {name} is missing from {folder}")


def _warn_if_untied(empty: nn.Module, loaded: nn.Module, folder: Path) -> None:
    """transformers keeps both of two stored matrices that differ, though the config ties them."""
    weights = dict(loaded.named_parameters(remove_duplicate=False))
    first_names: dict[int, str] = {}
    for name, weight in empty.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(weight), name)
        if weights.get(name) is not weights.get(first):
            warn_of_untied(folder, name, first)


def _check_report(
    model: nn.Module, report: dict[str, Any], dropped: tuple[str, ...], folder: str
) -> None:
    for name in sorted(report["missing_keys"]):
        if name.startswith(dropped):
            continue
        module = name.rpartition(".")[0]
        if module.endswith(".experts") and any(
            each.startswith(f"{module}.0.") for each in report["unexpected_keys"]
        ):
            raise CheckpointError(
                f"{folder} stores {module} one by one, as Llama 4's fp8 checkpoints do, but "
                f"{type(model).__name__} takes only one tensor for all. Use a 16-bit checkpoint"
            )
        raise CheckpointError(f"the weight {name} is missing from {folder}")
    for name, found, expected in sorted(report["mismatched_keys"]):
        if not name.startswith(dropped):
            raise CheckpointError(
                f"{folder}: the weight {name} has shape {list(found)}, "
                f"but config.json implies {list(expected)}"
            )
    # Later layers and extra heads may go unused, but a bias or a norm inside a layer may not.
    paths = [path for path, _ in model.named_modules() if re.search(r"\.\d+$", path)]
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    layers = tuple(f"{each}." for path in paths for each in (path, path.removeprefix(prefix)))
    for name in sorted(report["unexpected_keys"]):
        if name.startswith(layers) and not name.endswith(_OLD_BUFFERS):
            raise CheckpointError(f"{folder} has the weight {name}, which config.json does not use")


@contextlib.contextmanager
def _blaming(subject: str, *configs: Settings) -> Iterator[None]:
    try:
        yield
    except (PagedKVError, MemoryError):
        raise
    except Exception as error:  # a model's code checks its config in its own way, if at all
        unknown = error.args if isinstance(error, KeyError) else ()
        for config in configs:
            for key, value in config.values.items():
                if isinstance(value, str) and value in unknown:
                    raise config.wrong(key, "a name that transformers knows") from error
        raise CheckpointError(f"transformers cannot load {subject}: {describe(error)}") from error
