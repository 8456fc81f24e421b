"""Step an engine by hand: requests come and go while others run. Needs no download."""

from pagedkv import LLMEngine, RequestOutputKind, SamplingParams

SYSTEM = "You are a small model over bytes, and all that you say is noise. "
ARRIVALS = {0: ("first", "Hello"), 2: ("second", "Good morning"), 3: ("impatient", "Hurry up")}

engine = LLMEngine("toy", block_size=16, num_blocks=32, max_num_seqs=4, max_num_batched_tokens=48)
params = SamplingParams(max_tokens=6, ignore_eos=True, output_kind=RequestOutputKind.DELTA)

step = 0
while step <= max(ARRIVALS) or engine.has_unfinished_requests():
    if step in ARRIVALS:
        request_id, question = ARRIVALS[step]
        engine.add_request(request_id, SYSTEM + question, params)
    if step == 6:
        engine.abort_request("impatient")
    for output in engine.step():
        print(f"step {step}: {output.request_id} gained {output.outputs[0].token_ids}")
        if output.finished:
            print(f"{output.request_id} is done; {output.num_cached_tokens} tokens were cached")
    step += 1

stats = engine.stats()
print(f"{stats.num_free_blocks} of {stats.num_blocks} blocks are free again")
engine.shutdown()
