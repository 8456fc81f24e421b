"""The options of a chat template, and the file that it may lie in."""

import json
import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pagedkv.engine.checks import is_template, kind_of
from pagedkv.errors import InvalidArgumentError

_OPTIONS: dict[str, tuple[Any, str]] = {
    "chat_template": (str | os.PathLike, "text or a path"),
    "add_generation_prompt": (bool, "True or False"),
    "continue_final_message": (bool, "True or False"),
    "tools": (list | tuple, "a list"),
}
# Arguments of `apply_chat_template` that cut, pad or repack its result.
_RESULT_OPTIONS = {"tokenize", "padding", "truncation", "max_length", "return_tensors"}


def template_options(chat_template_kwargs: Any, **named: Any) -> dict[str, Any]:
    """The keywords for `apply_chat_template`. Those of `named` that are given come first."""
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise InvalidArgumentError(
            f"chat_template_kwargs must be a dict, not {kind_of(chat_template_kwargs)}"
        )
    given = {name: value for name, value in named.items() if value is not None}
    for name, value in given.items():
        kind, expected = _OPTIONS[name]
        if not isinstance(value, kind):
            raise InvalidArgumentError(f"{name} must be {expected}, not {kind_of(value)}")
    options = {**(chat_template_kwargs or {}), **given}
    for name in sorted(options.keys() & _RESULT_OPTIONS):
        if options.pop(name):
            raise InvalidArgumentError(f"{name!r} in chat_template_kwargs is not supported")
    return options


def read_template(given: Any, named_templates: Any) -> str:
    """A template's source, given as itself, as its name in `named_templates`, or as a path."""
    if not isinstance(given, str | os.PathLike):
        raise InvalidArgumentError(f"chat_template must be text or a path, not {kind_of(given)}")
    if isinstance(named_templates, Mapping) and given in named_templates:
        return named_templates[given]
    if is_template(given):
        return str(given)
    path = Path(os.path.expanduser(given))
    if not os.path.isfile(path):
        shown = reprlib.repr(given) if len(str(given)) > 256 else repr(str(given))
        raise InvalidArgumentError(f"chat_template {shown} is neither a Jinja template nor a file")
    try:
        source = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":  # chat_template.json or tokenizer_config.json
            settings = json.loads(source)
            source = settings.get("chat_template", "") if isinstance(settings, dict) else ""
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"chat_template: {path} cannot be read: {error}") from None
    if not is_template(source):
        raise InvalidArgumentError(f"chat_template: {path} holds no Jinja template")
    return source
