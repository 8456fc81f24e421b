"""The kernels' reference in plain torch: the same noise, so the same tokens up to rounding.

It reads the settings on the host, which costs nothing on a CPU and rules out CUDA graphs.
"""

import math

import torch

from pagedkv.engine.sampling import layout
from pagedkv.engine.sampling.layout import TILE, Column
from pagedkv.engine.sampling.rows import Masks, RowTables

_LOW_32 = 2**32 - 1


class TorchSampler:
    def __init__(self, tables: RowTables, keeps_scores: bool) -> None:
        self._tables = tables
        self.scores = torch.zeros_like(tables.marks, dtype=torch.float32) if keeps_scores else None

    def __call__(
        self, logits: torch.Tensor, rows: torch.Tensor, masks: Masks | None
    ) -> torch.Tensor:
        tokens = torch.zeros_like(rows, dtype=torch.int64)
        (lines,) = torch.where(rows >= 0)
        rows = rows[lines].long()
        settings = self._tables.settings[rows]
        logits = logits[lines].float()  # indexing copies, so the caller's stay raw

        adjusted = _lines_with(settings[:, Column.IS_ADJUSTED])
        for line in adjusted:
            row = int(rows[line])
            (marked,) = torch.where(self._tables.marks[row])
            logits[line, marked] = self._adjust(logits[line, marked], row, marked)
        logits.nan_to_num_(-math.inf, math.inf, -math.inf).clamp_(max=layout.LARGEST_LOGIT)
        if masks is not None:
            _apply_masks(logits, masks.bits, masks.indices[lines])
        if self.scores is not None:
            for line, values, own in zip(lines.tolist(), logits, settings, strict=True):
                self.scores[line] = _processed(values, own)
        chosen = _choose(logits, settings)

        self._tables.settings[rows, Column.POSITION] += 1
        if adjusted:
            self._tables.marks[rows[adjusted], chosen[adjusted]] += layout.COUNT_ONE
        tokens[lines] = chosen
        return tokens

    def _adjust(self, logits: torch.Tensor, row: int, token_ids: torch.Tensor) -> torch.Tensor:
        """Apply biases, min_tokens and penalties to the logits of `token_ids`."""
        marks, settings = self._tables.marks[row, token_ids], self._tables.settings[row]
        floats = settings.view(torch.float32)
        counts = (marks >> layout.COUNT_SHIFT) & layout.COUNT_MASK
        slots = (marks >> layout.BIAS_SHIFT) & (layout.NUM_BIAS_SLOTS - 1)
        logits = logits + self._tables.biases[row][slots]
        if settings[Column.POSITION] < settings[Column.MIN_POSITION]:
            logits = logits.masked_fill((marks & layout.ENDS) != 0, -math.inf)
        repetition = floats[Column.REPETITION_PENALTY]
        penalised = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(((marks & layout.IN_PROMPT) != 0) | (counts > 0), penalised, logits)
        logits -= floats[Column.FREQUENCY_PENALTY] * counts
        return logits - floats[Column.PRESENCE_PENALTY] * (counts > 0)


def _apply_masks(logits: torch.Tensor, bits: torch.Tensor, indices: torch.Tensor) -> None:
    masked = _lines_with(indices >= 0)
    shifts = torch.arange(32, dtype=torch.int32, device=bits.device)
    is_allowed = ((bits[indices[masked], :, None] >> shifts) & 1).flatten(1)[:, : logits.shape[1]]
    lifted = logits[masked].clamp_(min=-layout.LARGEST_LOGIT)
    logits[masked] = lifted.masked_fill_(is_allowed == 0, -math.inf)


def _choose(logits: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    best, tokens = logits.max(dim=1)
    is_random = (settings[:, Column.IS_GREEDY] == 0) & (best > -math.inf)
    if not is_random.any():
        return tokens
    inverse_temperature = settings.view(torch.float32)[:, Column.INVERSE_TEMPERATURE]
    scores = logits.sub_(best[:, None]).mul_(inverse_temperature[:, None])
    is_filtered = settings[:, Column.IS_FILTERED] != 0
    if plain := _lines_with(is_random & ~is_filtered):
        tokens[plain] = _draw_by_tile(scores[plain], settings[plain])
    for line in _lines_with(is_random & is_filtered):
        survivors = _filter(scores[line], settings[line])
        noisy = scores[line, survivors] + noise(settings[line, None], survivors[None])[0]
        tokens[line] = survivors[noisy.argmax()]
    return tokens


def _processed(logits: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    """One line's scores, with -inf for the tokens that its filters rule out."""
    best = logits.max().nan_to_num(neginf=0)
    scores = (logits - best) * settings.view(torch.float32)[Column.INVERSE_TEMPERATURE]
    is_filtered = settings[Column.IS_FILTERED] or settings[Column.TOP_K] == 1
    if not is_filtered or scores.max() == -math.inf:
        return scores
    survivors = _filter(scores, settings)
    return torch.full_like(scores, -math.inf).index_copy_(0, survivors, scores[survivors])


def _draw_by_tile(scores: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    """Draw a tile in proportion to its mass, then a token of that tile."""
    batch, vocab_size = scores.shape
    width = min(TILE, vocab_size)
    padded = torch.nn.functional.pad(scores, (0, -vocab_size % width), value=-math.inf)
    tiles = padded.view(batch, -1, width)
    tile_ids = torch.arange(tiles.shape[1], device=scores.device)
    tile = (tiles.logsumexp(dim=2) + noise(settings, vocab_size + tile_ids[None])).argmax(dim=1)
    token_ids = tile[:, None] * width + torch.arange(width, device=scores.device)
    return tile * width + (padded.gather(1, token_ids) + noise(settings, token_ids)).argmax(dim=1)


def _filter(scores: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    """The ids that pass min_p, then top_k, then top_p. Ties with the last to pass pass too."""
    floats = settings.view(torch.float32)
    top_k, top_p = int(settings[Column.TOP_K]), float(floats[Column.TOP_P])
    floor = max(float(floats[Column.LOG_MIN_P]), layout.LOWEST_SCORE)
    if top_k:
        floor = max(floor, float(scores.topk(top_k).values[-1]))
    if top_p < 1:
        kept = scores[scores >= floor]
        mass = kept.exp().sum()
        # All tokens lighter than this together weigh less than what top_p leaves out.
        lightest = (1 - top_p) * mass / len(kept)
        ranked = kept[kept >= lightest.log().clamp(max=0)].sort(descending=True).values
        last = torch.searchsorted(ranked.exp().cumsum(0), top_p * mass)
        floor = float(ranked[min(int(last), len(ranked) - 1)])
    return torch.where(scores >= floor)[0]


def noise(settings: torch.Tensor, counters: torch.Tensor) -> torch.Tensor:
    """Standard Gumbel noise [batch, count] from each row's key and position, and the counters."""
    words = settings.long() & _LOW_32
    first = _mix(words[:, Column.KEY_LOW, None] ^ _mix(words[:, Column.POSITION, None]))
    second = _mix(words[:, Column.KEY_HIGH, None] ^ first)
    return gumbel(_mix(_mix(counters ^ first) ^ second))


def gumbel(bits: torch.Tensor) -> torch.Tensor:
    """From 32 random bits. The uniform draw is never 0 or 1, so the result is finite."""
    uniform = ((bits >> 9).float() + 0.5) * 2.0**-23
    return -torch.log(-torch.log(uniform))


def _mix(word: torch.Tensor) -> torch.Tensor:
    word = ((word ^ (word >> 16)) * layout.MIX_FIRST) & _LOW_32
    word = ((word ^ (word >> 15)) * layout.MIX_SECOND) & _LOW_32
    return word ^ (word >> 15)


def _lines_with(flags: torch.Tensor) -> list[int]:
    return torch.where(flags)[0].tolist()
