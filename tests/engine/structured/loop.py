"""Sample under constraints as an engine would, with random logits in place of a model."""

import numpy as np
import torch

from pagedkv import SamplingParams
from pagedkv.engine.sampling.rows import Masks, RowSetup
from pagedkv.engine.sampling.sampler import Sampler
from pagedkv.engine.structured.constraints import Constraints
from pagedkv.engine.structured.masks import num_words

PADDING = 45  # ids that only the model has


class Loop:
    def __init__(self, tokenizer, *, padding=PADDING):
        self.tokenizer, self.size = tokenizer, len(tokenizer) + padding
        self.eos = tokenizer.eos_token_id
        self.constraints = Constraints(tokenizer, vocab_size=self.size, eos_token_ids=[self.eos])
        # It likes what closes a value, so that outputs end, and what no grammar allows.
        self.bias = torch.full((self.size,), 9.0)
        names = tokenizer.convert_ids_to_tokens(list(range(min(self.size, len(tokenizer)))))
        self.bias[: len(names)] = torch.tensor([3.0 * bool({*'"]}'} & {*n}) for n in names])
        self.bias[[each for each in tokenizer.added_tokens_decoder if each < self.size]] = 4

    def allowed(self, constraint):
        bits = np.empty((1, num_words(self.size)), np.int32)
        assert self.constraints.fill_masks([constraint], bits) == {}
        flags = np.unpackbits(bits.view(np.uint8), bitorder="little")[: self.size]
        return set(np.flatnonzero(flags).tolist())

    def takes(self, params, text):
        """Whether `text` and then an EOS may be the output."""
        [constraint] = self.constraints.make(1, structured_outputs=params)
        token_ids = self.tokenizer.encode(text) if isinstance(text, str) else text
        accepted = all(self.constraints.accept(constraint, each) is None for each in token_ids)
        return accepted and self.eos in self.allowed(constraint)

    def run(self, constraints, max_tokens=400):
        """Each one's text, or `None` if it did not end by itself."""
        count, generator = len(constraints), torch.Generator().manual_seed(0)
        sampler = Sampler(count, self.size, device="cpu")
        sampler.admit([RowSetup(row, SamplingParams(), 0, row, [0], 1) for row in range(count)])
        outputs, running = [[] for _ in constraints], list(range(count))
        for _ in range(max_tokens):
            bits = np.empty((len(running), num_words(self.size)), np.int32)
            assert self.constraints.fill_masks([constraints[row] for row in running], bits) == {}
            logits = torch.randn(len(running), self.size, generator=generator) + self.bias
            masks = Masks(torch.from_numpy(bits), torch.arange(len(running), dtype=torch.int32))
            tokens = sampler.sample(logits, torch.tensor(running), masks=masks)
            for row, token_id in zip(running, tokens.tolist(), strict=True):
                assert self.constraints.accept(constraints[row], token_id) is None
                outputs[row].append(token_id)
            if not (running := [row for row in running if outputs[row][-1] != self.eos]):
                break
        assert max(map(max, outputs)) < len(self.tokenizer)
        return [self.tokenizer.decode(ids[:-1]) if ids[-1] == self.eos else None for ids in outputs]

    def sample(self, params, count):
        """The texts of those that end by themselves, which most must."""
        texts = self.run(self.constraints.make(count, structured_outputs=params))
        assert texts.count(None) <= count // 4
        return [text for text in texts if text is not None]
