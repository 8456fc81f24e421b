"""GPT-2 in two ways: transformers' model object as it is, and a model of our own over its weights.

The first needs no code. The second shows all that a model has to do for paging and continuous
batching. Downloads 550 MB.
"""

import torch
from transformers import GPT2LMHeadModel, GPT2Tokenizer

from pagedkv import LLM, SamplingParams

NAME = "openai-community/gpt2"
PROMPTS = ["The capital of France is", "Once upon a time, in a land far away,", "def main():"]
NUM_TOKENS = 16


class OwnGPT2(torch.nn.Module):
    """The tokens of all sequences come as one flat batch, and meet only in `attend`."""

    def __init__(self, gpt2):
        super().__init__()
        self.body, self.head = gpt2.transformer, gpt2.lm_head
        config = gpt2.config
        self.num_layers, self.head_dim = config.n_layer, config.n_embd // config.n_head
        self.num_heads = self.num_kv_heads = config.n_head
        self.vocab_size, self.max_model_len = config.vocab_size, config.n_positions

    def forward(self, token_ids, positions, attend):
        x = self.body.wte(token_ids) + self.body.wpe(positions)
        for layer, block in enumerate(self.body.h):
            qkv = block.attn.c_attn(block.ln_1(x))
            q, k, v = qkv.view(-1, 3, self.num_heads, self.head_dim).unbind(1)
            x = x + block.attn.c_proj(attend(layer, q, k, v).flatten(1))
            x = x + block.mlp(block.ln_2(x))
        return self.body.ln_f(x)

    def compute_logits(self, hidden):
        return self.head(hidden)


def generate_with_transformers(gpt2, tokenizer, prompt):
    inputs = tokenizer(prompt, return_tensors="pt").to(gpt2.device)
    [tokens] = gpt2.generate(
        **inputs, do_sample=False, max_new_tokens=NUM_TOKENS, pad_token_id=tokenizer.eos_token_id
    )
    return tokens[inputs.input_ids.shape[1] :].tolist()


tokenizer = GPT2Tokenizer.from_pretrained(NAME)
gpt2 = GPT2LMHeadModel.from_pretrained(NAME).to("cuda" if torch.cuda.is_available() else "cpu")
params = SamplingParams(temperature=0, max_tokens=NUM_TOKENS)

results = []
for model in gpt2, OwnGPT2(gpt2):
    llm = LLM(model, tokenizer=tokenizer, num_blocks=16, max_num_seqs=4, max_num_batched_tokens=64)
    outputs = llm.generate(PROMPTS, params, use_tqdm=False)
    results.append([output.outputs[0].token_ids for output in outputs])
for output in outputs:
    print(repr(output.prompt + output.outputs[0].text))

expected = [generate_with_transformers(gpt2, tokenizer, prompt) for prompt in PROMPTS]
assert results == [expected, expected]
print("the same tokens as transformers' generate")
