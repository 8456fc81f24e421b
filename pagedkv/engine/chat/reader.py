"""Render a conversation with its template, see that all of it is there, and tokenise it."""

import functools
import warnings
from typing import Any, NamedTuple

from pagedkv.engine.chat.calls import suit_calls
from pagedkv.engine.chat.dialect import Dialect
from pagedkv.engine.chat.escaping import Escaper, Masks
from pagedkv.engine.chat.messages import Message, read_messages
from pagedkv.engine.chat.omissions import find_omissions
from pagedkv.engine.chat.reply import REPLY, ReplyFormat, ReplyOptions
from pagedkv.engine.chat.roles import Roles
from pagedkv.engine.chat.template import read_template, template_options
from pagedkv.engine.prompts import PromptReader
from pagedkv.errors import InvalidArgumentError

# Python remembers each warning for good, to show it once, but a server's clients word these.
MAX_REMEMBERED_WARNINGS = 1024
_warned: dict[Any, Any] = {}


class _Refuses(NamedTuple):
    """Which serious faults of a conversation are errors, and not warnings."""

    roles: bool  # not in a plain `chat`, which gives the template any role, as transformers does
    omissions: bool


class ChatReader:
    """Turns conversations into prompts. Any thread may call it."""

    def __init__(
        self,
        tokenizer: Any,
        prompts: PromptReader,
        *,
        chat_template: Any = None,
        allow_special_tokens: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._allow_special_tokens = allow_special_tokens
        self._template = None if chat_template is None else self._read_template(chat_template)
        self._start_caches()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_escaper": None, "_dialect": None}  # caches cannot be pickled

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_caches()

    def read(self, messages: Any, chat_template_kwargs: Any) -> dict[str, Any]:
        """With `ReplyOptions` under the key `REPLY`, the result has a `ReplyFormat` there."""
        messages = read_messages(messages)
        options = template_options(chat_template_kwargs)
        wanted = options.pop(REPLY, None)
        if not isinstance(wanted, ReplyOptions | None):
            raise InvalidArgumentError(f"{REPLY!r} in chat_template_kwargs is not supported")
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        given = options.pop("chat_template", None)
        template = self._template if given is None else self._read_template(given)
        hides_tools = wanted is not None and wanted.tool_choice == "none"
        shown_tools = None if hides_tools else options.get("tools")
        options["chat_template"] = template or self._models_template(shown_tools)
        # A caller who brings a template may well mean what it does, and is only warned.
        refuses = _Refuses(roles=given is None and wanted is not None, omissions=given is None)
        if wanted is None:
            return self._prompt(messages, options, refuses)
        reply = ReplyFormat(self._dialect(options["chat_template"]), wanted, options.get("tools"))
        prompt = self._prompt(*reply.suit(messages, options), refuses)
        reply.follow(prompt["prompt"], None if prompt["starts_message"] else messages[-1])
        return prompt | {REPLY: reply}

    def _start_caches(self) -> None:
        self._escaper = functools.lru_cache(maxsize=8)(functools.partial(Escaper, self._tokenizer))
        self._dialect = functools.lru_cache(maxsize=8)(functools.partial(Dialect, self._tokenizer))

    def _prompt(
        self, messages: list[Message], options: dict[str, Any], refuses: _Refuses
    ) -> dict[str, Any]:
        text, token_ids = self._encode(messages, options, refuses)
        starts_message = not options.get("continue_final_message")
        return {"prompt": text, "prompt_token_ids": token_ids, "starts_message": starts_message}

    def _read_template(self, given: Any) -> str:
        if self._tokenizer is None:
            raise InvalidArgumentError("chat_template needs a tokenizer, and this model has none")
        return read_template(given, self._tokenizer.chat_template)

    def _models_template(self, tools: Any) -> str:
        if self._tokenizer is None:
            raise InvalidArgumentError(
                "messages need a tokenizer with a chat template, and this model has no tokenizer"
            )
        if not self._tokenizer.chat_template:
            raise InvalidArgumentError("messages need a chat template, and this model has none")
        try:
            return self._tokenizer.get_chat_template(tools=tools)
        except ValueError as error:  # it has several, and none is the default
            raise InvalidArgumentError(f"messages need a chat template: {error}") from None

    def _encode(
        self, messages: list[Message], options: dict[str, Any], refuses: _Refuses
    ) -> tuple[str, list[int]]:
        masks, escaper = Masks(), self._escaper(options["chat_template"])
        render = functools.partial(self._render, options=options)
        roles = Roles(options["chat_template"])
        messages = suit_calls(render, roles.suit(messages))
        if complaint := roles.complaint(render, messages):
            words, is_mistake = complaint
            _report(words, refuse=is_mistake and refuses.roles)
        if not self._allow_special_tokens:
            messages = [escaper.mask_message(message, masks) for message in messages]
            if "documents" in options:
                options["documents"] = escaper.mask(options["documents"], masks)
            roles.refuse_forgery(render, messages, escaper.controls_in)
        rendered = render(messages)
        if not rendered:
            raise InvalidArgumentError("the chat template leaves out all of the messages")
        text = masks.restore(rendered)
        if masks:
            self._prompts.check_text(text)
            token_ids = escaper.encode(rendered, masks)
        else:  # a template writes BOS itself where the model wants one
            token_ids = self._prompts.encode(text, add_special_tokens=False)
        for what, is_essential in find_omissions(self._render, messages, options, rendered):
            _report(
                f"the chat template leaves out {what}", refuse=is_essential and refuses.omissions
            )
        return text, token_ids

    def _render(self, messages: list[Message], options: dict[str, Any]) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidArgumentError(
                f"the chat template refused the messages: {error}"
            ) from error


def _report(complaint: str, *, refuse: bool) -> None:
    if refuse:
        raise InvalidArgumentError(complaint)
    if len(_warned) > MAX_REMEMBERED_WARNINGS:
        _warned.clear()
    warnings.warn_explicit(complaint, UserWarning, __file__, 0, __name__, _warned)
