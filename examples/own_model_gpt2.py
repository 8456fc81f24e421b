"""transformers' own GPT-2, unmodified, with paging and continuous batching.

transformers looks its attention function up by name, and hands it any extra keywords of the
model's call. That is all the engine needs. Downloads 550 MB.
"""

import torch
from transformers import AttentionInterface, GPT2LMHeadModel, GPT2Tokenizer

from pagedkv import LLM, SamplingParams

NAME = "openai-community/gpt2"
PROMPTS = ["The capital of France is", "Once upon a time, in a land far away,", "def main():"]
NUM_TOKENS = 16


def paged_attention(module, query, key, value, attention_mask, *, scaling, attend, **_):
    """transformers has [1, heads, tokens, dim], and `attend` wants [tokens, heads, dim]."""
    q, k, v = (part[0].transpose(0, 1) for part in (query, key, value))
    return attend(module.layer_idx, q, k, v, scale=scaling)[None], None


AttentionInterface.register("pagedkv", paged_attention)


class PagedGPT2(torch.nn.Module):
    """To GPT-2, the tokens of all sequences in a step look like one long text."""

    def __init__(self, gpt2):
        super().__init__()
        self.gpt2 = gpt2
        gpt2.set_attn_implementation("pagedkv")
        config = gpt2.config
        self.num_layers, self.head_dim = config.n_layer, config.n_embd // config.n_head
        self.num_heads = self.num_kv_heads = config.n_head
        self.vocab_size, self.max_model_len = config.vocab_size, config.n_positions

    def forward(self, token_ids, positions, attend):
        body = self.gpt2.transformer
        result = body(
            inputs_embeds=body.wte(token_ids)[None],  # given ids, it would sync to look for padding
            position_ids=positions[None],
            use_cache=False,
            attend=attend,
        )
        return result.last_hidden_state[0]

    def compute_logits(self, hidden):
        return self.gpt2.lm_head(hidden)


def generate_with_transformers(gpt2, tokenizer, prompt):
    inputs = tokenizer(prompt, return_tensors="pt").to(gpt2.device)
    [tokens] = gpt2.generate(
        **inputs, do_sample=False, max_new_tokens=NUM_TOKENS, pad_token_id=tokenizer.eos_token_id
    )
    return tokens[inputs.input_ids.shape[1] :].tolist()


tokenizer = GPT2Tokenizer.from_pretrained(NAME)
gpt2 = GPT2LMHeadModel.from_pretrained(NAME).to("cuda" if torch.cuda.is_available() else "cpu")
expected = [generate_with_transformers(gpt2, tokenizer, prompt) for prompt in PROMPTS]

llm = LLM(
    PagedGPT2(gpt2), tokenizer=tokenizer, num_blocks=16, max_num_seqs=4, max_num_batched_tokens=64
)
outputs = llm.generate(
    PROMPTS, SamplingParams(temperature=0, max_tokens=NUM_TOKENS), use_tqdm=False
)
for output in outputs:
    print(repr(output.prompt + output.outputs[0].text))
assert [output.outputs[0].token_ids for output in outputs] == expected
print("the same tokens as transformers' generate")
