"""Find a checkpoint's files in a folder or on the Hugging Face hub."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pagedkv.engine.model.settings import Settings, unreadable, warn
from pagedkv.errors import CheckpointError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER = "tokenizer.json"
TEKKEN = "tekken.json"
SENTENCEPIECE = "tokenizer.model"
BPE_VOCABULARY = "vocab.json"
MERGES = "merges.txt"
BPE_FILES = (BPE_VOCABULARY, MERGES)
VOCABULARIES = (TOKENIZER, TEKKEN, SENTENCEPIECE, *BPE_FILES)
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TOKENIZER_SETTINGS = (TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS)
CHAT_TEMPLATE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"
SMALL_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    WEIGHTS_INDEX,
    TOKENIZER,
    *TOKENIZER_SETTINGS,
    CHAT_TEMPLATE,
    f"{TEMPLATE_FOLDER}/*.jinja",
)


class WeightFiles(NamedTuple):
    paths: list[Path]
    weight_map: dict[str, str]  # of a sharded model: the name of the file that holds each weight


class Checkpoint:
    """A folder of files. A hub model's weights are fetched last, once its config is accepted."""

    def __init__(self, name: str, revision: str | None, *, argument: str = "model") -> None:
        self.name, self._argument = os.path.expanduser(name), argument
        self.folder = Path(self.name)
        self.commit: str | None = None  # only for a hub model
        if not _is_folder(self.name, argument):
            self.folder = self._download_or_use_cache(SMALL_FILES, revision)
            self.commit = self.folder.name

    def has(self, name: str) -> bool:
        """A broken link counts, so that reading it fails and it is not taken for absent."""
        return os.path.lexists(self.folder / name)

    def config(self) -> Settings:
        return Settings.read(self.folder / CONFIG)

    def optional_settings(self, name: str) -> Settings:
        path = self.folder / name
        return Settings.read(path) if self.has(name) else Settings({}, str(path))

    def vocabulary_files(self) -> list[str]:
        """The files that define the tokenizer, of which there may be none."""
        if self.commit and not self.has(TOKENIZER):
            self._download_or_use_cache(VOCABULARIES, self.commit)
        for name in (TOKENIZER, TEKKEN):
            if self.has(name):
                return [name]
        if self.has(SENTENCEPIECE):
            names = BPE_FILES if self.has(BPE_VOCABULARY) else ()
            return [SENTENCEPIECE, *filter(self.has, names)]
        return list(BPE_FILES) if self.has(BPE_VOCABULARY) else []

    def fetch_code(self) -> None:
        if self.commit:
            self._download_or_use_cache(["*.py"], self.commit)

    def named_templates(self) -> list[str]:
        folder = self.folder / TEMPLATE_FOLDER
        try:
            names = os.listdir(folder) if self.has(TEMPLATE_FOLDER) else []
        except OSError as error:
            raise unreadable(folder, error) from error
        # macOS leaves a "._" file beside each one that it copies to another system.
        templates = [name for name in names if name.endswith(".jinja") and name[:2] != "._"]
        return [f"{TEMPLATE_FOLDER}/{name}" for name in sorted(templates)]

    def weight_files(self) -> WeightFiles:
        """A model that was saved whole over a sharded one leaves the old index behind."""
        index = self._index() if self.has(WEIGHTS_INDEX) and not self.has(WEIGHTS) else {}
        shards = sorted(set(index.values()))
        self._fetch_weights(shards)
        if self.has(ADAPTER_CONFIG):
            warn(f"{self.folder / ADAPTER_CONFIG} is ignored: merge the adapter into the weights")
        if self.has(WEIGHTS):
            if self.has(WEIGHTS_INDEX) and (self.folder / WEIGHTS).exists() and not self.commit:
                warn(f"{self.folder / WEIGHTS_INDEX} is ignored, since {WEIGHTS} is beside it")
            return WeightFiles([self.folder / WEIGHTS], {})
        if not shards:
            raise CheckpointError(
                f"the model {self.name!r} has neither {WEIGHTS} nor {WEIGHTS_INDEX}; "
                "other weight formats are not supported"
            )
        return WeightFiles([self.folder / name for name in shards], index)

    def _fetch_weights(self, shards: list[str]) -> None:
        def are_here(names: list[str]) -> bool:
            return bool(names) and all((self.folder / name).exists() for name in names)

        if not self.commit or are_here([WEIGHTS]) or are_here(shards):
            return
        self._download([WEIGHTS], self.commit, show_progress=True)
        if shards and not are_here([WEIGHTS]):
            self._download(shards, self.commit, show_progress=True)

    def _index(self) -> dict[str, str]:
        weight_map = Settings.read(self.folder / WEIGHTS_INDEX).section("weight_map")
        if not weight_map.values:
            raise CheckpointError(f"{weight_map.source} is missing or empty")
        for weight, name in weight_map.values.items():
            if not isinstance(name, str) or Path(name).name != name:
                raise weight_map.wrong(weight, "the name of a file in the same folder")
        return weight_map.values

    def _download_or_use_cache(self, patterns: Sequence[str], revision: str | None) -> Path:
        """Without the hub, a cache that lacks some of the files will do, as in transformers."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import LocalEntryNotFoundError

        try:
            return self._download(patterns, revision, show_progress=False)
        except CheckpointError as error:
            if not isinstance(error.__cause__, LocalEntryNotFoundError):
                raise
            try:
                folder = snapshot_download(
                    self.name, revision=revision, allow_patterns=[], local_files_only=True
                )
            except LocalEntryNotFoundError:
                raise error from error.__cause__
            warn(
                f"the {self._argument} {self.name!r} is loaded without the files that are not in "
                f"the hub's cache: {describe(error.__cause__)}"
            )
            return Path(folder)

    def _download(self, patterns: Sequence[str], revision: str | None, show_progress: bool) -> Path:
        from huggingface_hub import snapshot_download
        from tqdm.auto import tqdm

        class Silent(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                options["disable"] = True
                super().__init__(*args, **options)

        try:
            folder = snapshot_download(
                self.name,
                revision=revision,
                allow_patterns=list(patterns),
                tqdm_class=None if show_progress else Silent,
            )
            return Path(folder)
        except Exception as error:  # the hub's errors, its HTTP client's and the disk's
            at = f" at revision {revision!r}" if revision else ""
            raise CheckpointError(
                f"the {self._argument} {self.name!r} is not a folder, and could not be fetched "
                f"from the hub{at}: {describe(error)}"
            ) from error


def describe(error: Exception) -> str:
    """Another library's error, on one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def _is_folder(name: str, argument: str) -> bool:
    """True for a folder, false for what may be a hub name, and an error for anything else."""
    if os.path.isdir(name):
        return True
    if os.path.exists(name):
        raise CheckpointError(f"the {argument} {name!r} is a file; give the folder that holds it")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise CheckpointError(f"the {argument} {name!r} is neither a folder nor a hub name")
    return False
