"""The formats and constants that the kernels and their plain-torch reference share."""

import enum

from pagedkv.engine.sampling.params import MAX_LOGIT_BIASES


class Column(enum.IntEnum):
    """A row's settings, 32 bits each."""

    # Integers
    KEY_LOW = 0  # the noise key, a hash of the seed and the output index
    KEY_HIGH = 1
    POSITION = 2  # of the token to be sampled next
    MIN_POSITION = 3  # ending tokens are masked before this position
    IS_GREEDY = 4
    IS_ADJUSTED = 5  # has penalties, biases or min_tokens; only then are its marks valid
    IS_FILTERED = 6  # has min_p, top_k or top_p
    TOP_K = 7  # 0 for none
    # Floats
    INVERSE_TEMPERATURE = 8
    TOP_P = 9
    LOG_MIN_P = 10  # -inf for none
    PRESENCE_PENALTY = 11
    FREQUENCY_PENALTY = 12
    REPETITION_PENALTY = 13


NUM_COLUMNS = len(Column)
FIRST_FLOAT = Column.INVERSE_TEMPERATURE

# A row has a 32-bit mark for each token of the vocabulary:
#   | times in the output: 20 | slot of its bias, 0 for none: 10 | ends: 1 | in the prompt: 1 |
IN_PROMPT = 1
ENDS = 2
BIAS_SHIFT = 2
NUM_BIAS_SLOTS = MAX_LOGIT_BIASES + 1
COUNT_SHIFT = 12
COUNT_MASK = 2**20 - 1
COUNT_ONE = 1 << COUNT_SHIFT

TILE = 2048  # tokens; part of the definition of the noise, so not a setting to tune per card
# It stands in for +inf, so that subtracting the maximum gives no NaN. Its negative stands in for
# -inf where a mask allows the token, so that a masked token cannot tie with that one.
LARGEST_LOGIT = 1e30
# A token this far below the best one, in log-probability, is out of the noise's reach (19.5).
LOWEST_SCORE = -32.0

# The multipliers of a published low-bias 32-bit hash. Both are below 2^31, so that torch can form
# the products in int64.
MIX_FIRST = 0x21F0AAAD
MIX_SECOND = 0x735A2D97
