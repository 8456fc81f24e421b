"""Run a model over one whole sequence, with textbook attention in place of the engine's."""

import torch

from pagedkv.engine.layers import rope_and_write_kv

TOKENS = torch.arange(24) * 37 % 89


def dense_logits(loaded, token_ids=TOKENS, positions=None):
    steps = torch.arange(len(token_ids), device=loaded.device)

    def attend(layer, q, k, v, *, rope, window):
        keys, values = k.new_empty(2, 1, *k.shape)
        q = rope_and_write_kv(q, k, v, keys, values, steps, rope)
        distance = steps[:, None] - steps
        visible = (distance >= 0) & (distance < (window or len(steps)))
        heads_first = (tensor.transpose(0, 1) for tensor in (q, keys[0], values[0]))
        out = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, attn_mask=visible, enable_gqa=True
        )
        return out.transpose(0, 1)

    positions = steps if positions is None else positions.to(loaded.device)
    hidden = loaded.model.forward(token_ids.to(loaded.device), positions, attend)
    return loaded.model.compute_logits(hidden).float().cpu()
