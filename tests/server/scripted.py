"""A model that says what a test tells it to, behind a real engine and server."""

import contextlib

import torch

from tests.engine.dialects import make_tokenizer
from tests.engine.gated import GatedToy
from tests.server.live import serve

ANSWER = "\x1e"  # the last token of each prompt


class Scripted(GatedToy):
    """It answers one request at a time, with the first of `replies`, or after a tool the last."""

    def __init__(self, dialect):
        super().__init__()
        self.tokenizer = make_tokenizer(dialect)
        self.tokenizer.chat_template += ANSWER
        self.vocab_size = len(self.tokenizer) + 3
        self.eos_token_ids = [self.tokenizer.eos_token_id]
        self.replies, self.prompts = [], []
        self._tokens, self._script = {}, {}

    def forward(self, token_ids, positions, attend):
        super().forward(token_ids % 256, positions, attend)
        self._tokens.update(zip(positions.tolist(), token_ids.tolist(), strict=True))
        if token_ids[-1] == ord(ANSWER):
            last = int(positions[-1])
            self.prompts.append(self.tokenizer.decode([self._tokens[at] for at in range(last)]))
            reply = self.replies[-1 if "tool: " in self.prompts[-1] else 0]
            self._script = dict(enumerate(self.tokenizer.encode(reply), last))
        wanted = [self._script.get(at, self.eos_token_ids[0]) for at in positions.tolist()]
        return torch.tensor(wanted)[:, None]

    def compute_logits(self, hidden):
        return 50.0 * torch.nn.functional.one_hot(hidden[:, 0], self.vocab_size)


@contextlib.contextmanager
def serve_scripted(dialect, **settings):
    model = Scripted(dialect)
    with serve(model, engine_options={"enable_prefix_caching": False}, **settings) as live:
        live.replies, live.prompts = model.replies, model.prompts
        yield live
