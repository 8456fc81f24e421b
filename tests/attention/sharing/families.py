"""Batches whose rows share leading blocks, and what a plan makes of them."""

import math

import torch

from tests.attention.reference import make_batch


def make_family(device, rows, *, block_size=16, **shape):
    """Each row is its length, or (length, an earlier row, the keys that it has from that row).

    The blocks that a row gives up are filled with NaN.
    """
    rows = [row if isinstance(row, tuple) else (row, 0, 0) for row in rows]
    batch = make_batch(device, [length for length, _, _ in rows], block_size=block_size, **shape)
    for row, (length, parent, num_keys) in enumerate(rows):
        assert num_keys % block_size == 0 or num_keys == length
        if num_keys:
            count = math.ceil(num_keys / block_size)
            spoil(batch, batch.block_tables[row, :count])
            batch.block_tables[row, :count] = batch.block_tables[parent, :count]
            pairs = zip(batch.rows[parent], batch.rows[row], strict=True)
            batch.rows[row] = [
                torch.cat([theirs[:num_keys].float(), own[num_keys:].float()])
                for theirs, own in pairs
            ]
    return batch


def random_rows(draw, batch_size, longest, block_size=16):
    """Rows for `make_family`, which branch from an earlier one at its end or anywhere."""
    rows = [(longest, 0, 0)]
    while len(rows) < batch_size:
        parent = draw.choice([0, draw.randrange(len(rows))])
        blocks = rows[parent][0] // block_size
        num_keys = block_size * draw.choice([0, blocks, blocks, draw.randint(0, blocks)])
        rows.append(
            (num_keys + draw.choice([0, 5, draw.randint(0, longest // 2)]), parent, num_keys)
        )
    return rows


def spoil(batch, blocks):
    for cache in (batch.k_cache, batch.v_cache):
        cache.view(torch.uint8)[blocks.long()] = 0xFF  # NaN in every type


def found_cascades(plan):
    """The (start, end, rows) of each cascade in the plan's last update."""
    cascades = plan._workspace.cascades
    wholes = cascades.wholes[: 2 * plan._batch_size].tolist()
    return sorted(
        (start, end, [segment // 2 for segment in cascades.members[name, :size].tolist()])
        for leader, start, end, _, _, name, size, _ in wholes
        if leader != -1
    )
