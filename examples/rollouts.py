"""A training loop: the engine samples, sleeps while transformers trains, and takes the new weights.

The model is a tiny random Llama, and the reward is for even token ids.
"""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from pagedkv import LLM, SamplingParams

PROMPT = list(range(1, 21))
ROLLOUTS = SamplingParams(n=16, max_tokens=8, logprobs=0, ignore_eos=True)

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
trainer = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_attention_heads=4, **sizes))
optimizer = torch.optim.Adam(trainer.parameters(), lr=5e-3)

with tempfile.TemporaryDirectory() as folder:
    trainer.save_pretrained(folder)
    llm = LLM(folder, block_size=16, num_blocks=64, max_num_seqs=16, max_model_len=64)

for turn in range(4):
    llm.load_weights(trainer.named_parameters())
    [output] = llm.generate(PROMPT, ROLLOUTS, use_tqdm=False)
    llm.sleep(level=2)  # the card is the trainer's now

    tokens = torch.tensor([PROMPT + each.token_ids for each in output.outputs])
    sampled = tokens[:, len(PROMPT) :]
    logits = trainer(tokens).logits[:, len(PROMPT) - 1 : -1]
    logprobs = logits.log_softmax(-1).gather(-1, sampled[..., None]).sum((1, 2))
    ours = torch.tensor([each.cumulative_logprob for each in output.outputs])
    torch.testing.assert_close(ours, logprobs.detach(), atol=1e-2, rtol=0)

    rewards = (sampled % 2 == 0).float().mean(1)
    optimizer.zero_grad()
    (-(rewards - rewards.mean()) * logprobs).mean().backward()
    optimizer.step()
    print(f"turn {turn}: reward {rewards.mean():.2f}, with the same logprobs as transformers")
    llm.wake_up()
