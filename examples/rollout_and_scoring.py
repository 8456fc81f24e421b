"""With `deterministic=True`, scoring a rollout gives exactly the logprobs that it was drawn with.

python examples/rollout_and_scoring.py [MODEL]
"""

import sys

from pagedkv import LLM, SamplingParams

MODEL = sys.argv[1] if len(sys.argv) > 1 else "toy"
PROMPTS = ["The capital of France is", "Once upon a time", "def fibonacci(n):"]
ROLLOUT = SamplingParams(seed=0, max_tokens=12, logprobs=0, ignore_eos=True)
SCORING = SamplingParams(max_tokens=0, prompt_logprobs=0)


def largest_difference(*, deterministic: bool) -> float:
    llm = LLM(MODEL, deterministic=deterministic, max_num_seqs=4, max_model_len=64)
    differences = []
    for rollout in llm.generate(PROMPTS, ROLLOUT, use_tqdm=False):  # together, a token at a time
        prompt, output = rollout.prompt_token_ids, rollout.outputs[0]
        [scored] = llm.generate([[*prompt, *output.token_ids]], SCORING, use_tqdm=False)  # at once
        later = scored.prompt_logprobs[len(prompt) :]
        for token, first, second in zip(output.token_ids, output.logprobs, later, strict=True):
            differences.append(abs(first[token].logprob - second[token].logprob))
    llm.shutdown()
    return max(differences)


print(f"by default, the largest difference is {largest_difference(deterministic=False):.1e}")
difference = largest_difference(deterministic=True)
print(f"with deterministic=True it is {difference}")
assert difference == 0
