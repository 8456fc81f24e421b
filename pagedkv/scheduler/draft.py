"""A step in the making, and how its token budget is shared."""

from pagedkv.scheduler.request import Epoch
from pagedkv.scheduler.step import Admission, NewBlock, Step


class Draft:
    """Collects one step's decodes, then its chunks in order of rank."""

    def __init__(self, max_num_tokens: int) -> None:
        self.decodes: list[Epoch] = []
        self.admissions: list[Admission] = []
        self.new_blocks: list[NewBlock] = []
        self.copies: list[tuple[int, int]] = []
        self._max_num_tokens = max_num_tokens
        self._chunks: dict[Epoch, int] = {}
        self._num_chunk_tokens = 0
        self._held_back: list[Epoch] = []

    @property
    def num_tokens_left(self) -> int:
        return self._max_num_tokens - len(self.decodes) - self._num_chunk_tokens

    def has_room_for(self, priority: int) -> bool:
        """Whether a sequence of `priority` would get a chunk, after more urgent ones had theirs."""
        if self._held_back and self._held_back[0].sequence.request.priority < priority:
            self._top_up()
        return self.num_tokens_left > 0

    def add_chunk(self, epoch: Epoch) -> None:
        """Let `epoch` catch up.

        One that needs several steps anyway takes only half of what is left, so that it does not
        hold up those behind it. It gets whatever they leave.
        """
        if epoch.num_behind > self._max_num_tokens - len(self.decodes):
            self._grant(epoch, (self.num_tokens_left + 1) // 2)
            self._held_back.append(epoch)
        else:
            self._grant(epoch, self.num_tokens_left)

    def finish(self, block_size: int) -> Step | None:
        """Freeze the step, and move each sequence's scheduled cursor past it."""
        self._top_up()
        decodes = self.decodes.copy()
        last_chunks: list[Epoch] = []
        other_chunks: list[Epoch] = []
        for epoch, count in self._chunks.items():
            if count < epoch.num_behind:
                other_chunks.append(epoch)
            else:
                (decodes if count == 1 else last_chunks).append(epoch)
        chunks = last_chunks + other_chunks
        epochs = tuple(decodes + chunks)
        if not epochs:
            return None
        query_lens = (1,) * len(decodes) + tuple(self._chunks[epoch] for epoch in chunks)
        start_positions = tuple([epoch.num_scheduled for epoch in epochs])
        for epoch, count in zip(epochs, query_lens, strict=True):
            epoch.num_scheduled += count
        return Step(
            rows=tuple([epoch.row for epoch in epochs]),
            start_positions=start_positions,
            query_lens=query_lens,
            num_tokens=self._max_num_tokens - self.num_tokens_left,
            num_decodes=len(decodes),
            num_samples=len(decodes) + len(last_chunks),
            admissions=tuple(self.admissions),
            new_blocks=tuple(self.new_blocks),
            copies=tuple(self.copies),
            block_size=block_size,
            _epochs=epochs,
            _num_known_tokens=tuple([epoch.sequence.length for epoch in epochs]),
        )

    def _grant(self, epoch: Epoch, limit: int) -> None:
        granted = self._chunks.get(epoch, 0)
        count = min(limit, epoch.num_behind - granted)
        self._chunks[epoch] = granted + count
        self._num_chunk_tokens += count

    def _top_up(self) -> None:
        for epoch in self._held_back:
            self._grant(epoch, self.num_tokens_left)
        self._held_back.clear()
