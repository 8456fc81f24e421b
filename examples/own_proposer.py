"""Speculative decoding with drafts of your own: a head that guesses from the model's last state.

The head is fitted here by least squares, to one text, so that the example needs no download.
A real one, as in Medusa, is trained on many.
"""

import torch

from pagedkv import LLM, DraftBatch, SamplingParams

NUM_DRAFTS = 3
VOCAB_SIZE = 257  # the toy's


class Head:
    """For each place ahead, a linear map from a state to scores for the tokens."""

    def __init__(self, weights: torch.Tensor) -> None:
        self.weights = weights  # [drafts, hidden, vocabulary]

    def propose(self, batch: DraftBatch, hidden: torch.Tensor) -> torch.Tensor:
        # On a GPU this becomes part of a CUDA graph: no `.item()`, and no branch on a tensor.
        return (hidden @ self.weights[: batch.num_drafts]).argmax(dim=-1).T


class Recorder:
    """Guesses nothing, and keeps each state under the length of its sequence. For a CPU only."""

    def __init__(self) -> None:
        self.states: dict[int, torch.Tensor] = {}

    def propose(self, batch: DraftBatch, hidden: torch.Tensor) -> torch.Tensor:
        if length := int(batch.lengths[0]):
            self.states[length] = hidden[0].clone()
        return torch.full((len(hidden), batch.num_drafts), -1)


def generate(proposer: Head | Recorder, device: str) -> tuple[list[int], int]:
    config = {"proposer": proposer, "num_speculative_tokens": NUM_DRAFTS, "adaptive": False}
    llm = LLM("toy", device=device, speculative_config=config, max_num_seqs=1, num_blocks=8)
    params = SamplingParams(max_tokens=48, seed=0, ignore_eos=True)
    [output] = llm.generate("Once upon a time", params, use_tqdm=False)
    return output.prompt_token_ids + output.outputs[0].token_ids, llm.stats().num_accepted_tokens


recorder = Recorder()
text, _ = generate(recorder, "cpu")
lengths = [length for length in recorder.states if length + NUM_DRAFTS <= len(text)]
states = torch.stack([recorder.states[length] for length in lengths])
ahead = torch.tensor([text[length : length + NUM_DRAFTS] for length in lengths]).T
weights = states.pinverse() @ torch.nn.functional.one_hot(ahead, VOCAB_SIZE).float()

device = "cuda" if torch.cuda.is_available() else "cpu"
again, num_accepted = generate(Head(weights.to(device)), device)
assert again == text
print(f"the same 48 tokens, in {48 - num_accepted} steps")
