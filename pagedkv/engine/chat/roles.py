"""Check the roles that a template does not name. Many templates write any role as it is given."""

import collections
import difflib
import re
import reprlib
import secrets
from collections.abc import Callable, Mapping

from pagedkv.engine.chat.messages import Message
from pagedkv.errors import InvalidArgumentError

Render = Callable[[list[Message]], str]

_USUAL = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation")
_OTHER_NAMES = {"human": "user"} | dict.fromkeys(("ai", "bot", "gpt", "model"), "assistant")
_QUOTED_WORD = re.compile(r"""(?<![\w\]]\[)(["'])(\w[\w -]*)\1""")  # but not the key in m["role"]


class Roles:
    """The roles that one template knows: the usual ones, and those that it names."""

    def __init__(self, template: str) -> None:
        self._named = {match[2] for match in _QUOTED_WORD.finditer(template)}

    def suit(self, messages: list[Message]) -> list[Message]:
        """`developer` is OpenAI's newer name for `system`, which few templates have."""
        if "developer" in self._named:
            return messages
        return _renamed(messages, {"developer": "system"})

    def unknown(self, messages: list[Message]) -> dict[str, int]:
        """Each with the index of its first message."""
        found: dict[str, int] = {}
        for index, role in enumerate(message["role"] for message in messages):
            if role not in _USUAL and role not in self._named:
                found.setdefault(role, index)
        return found

    def complaint(self, render: Render, messages: list[Message]) -> tuple[str, bool] | None:
        """What is odd about the roles, and whether it looks like a mistake that spoils the text."""
        unknown = self.unknown(messages)
        meant = {role: usual for role in unknown if (usual := _meant_by(role))}
        text = _try(render, messages) if meant else None
        is_harmless = text is not None and text == _try(render, _renamed(messages, meant))
        if is_harmless:  # a template may ignore case
            unknown = {role: at for role, at in unknown.items() if meant.get(role) != role.lower()}
        for role, index in unknown.items():
            is_no_name = not role.strip() or not role.isprintable()
            if (role in meant and not is_harmless) or is_no_name:
                hint = f"did you mean {meant[role]!r}?" if role in meant else "it must be a name"
                return f"{_not_known([role])} of messages[{index}]: {hint}", True
        return (_not_known(list(unknown)), False) if unknown else None

    def refuse_forgery(
        self, render: Render, messages: list[Message], controls_in: Callable[[str], list[str]]
    ) -> None:
        """A template that writes `<|` + role + `|>` would make `<|end|>` of the role "end"."""
        roles = [role for role in self.unknown(messages) if role.lower() not in _USUAL]
        if not roles:
            return
        secret = str(secrets.randbits(64))
        stand_ins = {role: f"{secret}{index}" for index, role in enumerate(roles)}
        harmless = _try(render, _renamed(messages, stand_ins))
        if harmless is None or secret not in harmless:  # it does not write just any role
            return
        made = collections.Counter(controls_in(render(messages)))
        for token in made - collections.Counter(controls_in(harmless)):
            raise InvalidArgumentError(
                f"{_not_known(roles)}, and would write the control token {token!r} for it"
            )


def _meant_by(role: str) -> str | None:
    """The usual role that this one resembles. Numbered speakers, such as "user2", are meant so."""
    word = role.strip().lower()
    if word[-1:].isdigit():
        return None
    close = difflib.get_close_matches(word, _USUAL, n=1, cutoff=0.75)
    return close[0] if close else _OTHER_NAMES.get(word)


def _not_known(roles: list[str]) -> str:
    return f"the chat template does not know the role {reprlib.repr(roles)[1:-1]}"


def _renamed(messages: list[Message], names: Mapping[str, str]) -> list[Message]:
    return [
        message | {"role": names[message["role"]]} if message["role"] in names else message
        for message in messages
    ]


def _try(render: Render, messages: list[Message]) -> str | None:
    try:
        return render(messages)
    except InvalidArgumentError:
        return None
