"""What the scheduler remembers: a request has sequences, and a running sequence has an epoch."""

from __future__ import annotations

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Literal

from pagedkv.cache.prefix import Prefix


@dataclass(slots=True, eq=False)
class Request:
    """A prompt, and the rules that all its samples follow."""

    prompt: array[int]
    min_length: int
    """A stop token ends only a sequence that it makes longer than this."""
    max_length: int
    """Like `min_length`, it counts the prompt and the output."""
    stop_token_ids: frozenset[int]
    n: int
    priority: int
    prefix: Prefix
    """The salted prompt, which is hashed once however often it is looked up.

    Its `max_hit` binds only sample 0, until that has an output.
    """
    forks: bool
    """Whether later samples fork the prompt. A recurrent state cannot give its last token back."""
    is_streamed: bool
    id: Hashable = None
    unfinished: dict[int, Sequence] = field(default_factory=dict)
    """By sample."""
    unstarted: set[int] = field(default_factory=set)
    """The unfinished samples that have never been admitted."""
    counted: bool = False
    """Whether the prompt is in the statistics yet."""

    @property
    def wants_output(self) -> bool:
        return self.max_length > len(self.prompt)


@dataclass(slots=True, eq=False)
class Sequence:
    """One sample of a request. It outlives preemption, and holds only committed tokens."""

    request: Request
    sample: int
    rank: tuple[int, int]
    """(priority, order of arrival). Lower runs first and is preempted last."""
    output: array[int] = field(default_factory=lambda: array("Q"))
    epoch: Epoch | None = None

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.output)

    @property
    def finished(self) -> bool:
        return self.sample not in self.request.unfinished

    @property
    def may_reuse(self) -> bool:
        """Whether it may skip any prompt tokens that are computed, and not only the first."""
        return self.request.prefix.max_hit is None or self.sample > 0 or bool(self.output)

    def all_tokens(self) -> array[int]:
        return self.request.prompt + self.output

    def prefix(self) -> Prefix:
        prompt = self.request.prefix
        if not self.output:
            return replace(prompt, max_hit=None) if self.sample else prompt
        return Prefix(self.all_tokens(), prompt.block_size, prompt.chain.copy())

    def tokens(self, start: int, end: int) -> array[int]:
        prompt = self.request.prompt
        output = self.output[max(start - len(prompt), 0) : max(end - len(prompt), 0)]
        return prompt[start:end] + output

    def append(self, token_id: int) -> Literal["stop", "length"] | None:
        """Add an output token, and say why it is the last, if it is."""
        self.output.append(token_id)
        request, length = self.request, self.length
        if token_id in request.stop_token_ids and length > request.min_length:
            return "stop"
        return "length" if length == request.max_length else None


@dataclass(slots=True, eq=False)
class Epoch:
    """A sequence's stay in a row, from admission until it finishes or is preempted.

    Steps refer to epochs. A result for one that is no longer its sequence's `epoch` is dropped,
    which covers abort, preemption and a stop token that was seen a step late. The epoch is also
    the `seq_id` in the block tables.

        | num_committed | in flight | not scheduled yet
                          Rows.num_scheduled
    """

    sequence: Sequence
    row: int
    num_admitted: int
    """The tokens it came in with. They are computed in chunks, and later ones one at a time."""
    num_to_compute: int
    """Where scheduling stops. The last token of an output needs no K and V."""
    num_reserved: int = 0
    """The positions that its block tables cover."""
    num_committed: int = 0
    """As the block tables know it: while decoding it advances a block at a time."""
    blocks: list[list[int]] = field(default_factory=list)
    """By group. Only ever appended to, so a step can read it at any later time."""
    num_held: int = 0
    """How many of `blocks` it has not released."""
    snapshot_lengths: list[int] = field(default_factory=list)
    """Where its chunks have yet to end, so that its recurrent state can be saved. Rising."""
