"""An order of admission: serve first the requests whose prefix is cached, before it is evicted."""

from pagedkv import LLM, SamplingParams
from pagedkv.scheduler.admission import WaitingRequest


class LongestPrefixFirst:
    def rank(self, request: WaitingRequest) -> float:
        if request.num_times_passed >= 32:  # so that a request with nothing cached does not starve
            return float("-inf")
        return -request.num_cached_tokens


def count_hits(policy: LongestPrefixFirst | None) -> int:
    """Questions about three documents arrive in turn, and the pool holds only one document."""
    sizes = {"block_size": 16, "num_blocks": 10, "max_num_seqs": 1, "enforce_eager": True}
    llm = LLM("toy", admission_policy=policy, **sizes)
    prompts = [[document] * 144 + [question] for question in range(4) for document in range(3)]
    llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
    return llm.stats().num_cached_tokens


if __name__ == "__main__":
    in_order, longest_first = count_hits(None), count_hits(LongestPrefixFirst())
    assert longest_first > in_order
    print(f"{in_order} cached tokens in order of arrival, and {longest_first} with the policy")
