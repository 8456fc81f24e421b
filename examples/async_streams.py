"""The whole engine inside an asyncio program, with a client that gives up. Needs no download."""

import asyncio
import contextlib

from pagedkv import AsyncLLMEngine, RequestOutputKind, SamplingParams


async def answer(engine, name, max_tokens):
    prompt = await engine.chat_prompt([{"role": "user", "content": f"Hello, I am {name}."}])
    params = SamplingParams(
        max_tokens=max_tokens, ignore_eos=True, output_kind=RequestOutputKind.DELTA
    )
    token_ids = []
    async for output in engine.generate(prompt, params):
        token_ids += output.outputs[0].token_ids  # a server would send output.outputs[0].text
    print(f"{name} got {len(token_ids)} tokens")


async def main(engine):
    impatient = asyncio.create_task(answer(engine, "impatient", max_tokens=2000))
    await asyncio.gather(answer(engine, "first", 8), answer(engine, "second", 16))
    impatient.cancel()  # aborts its request, and frees its blocks
    with contextlib.suppress(asyncio.CancelledError):
        await impatient
    await answer(engine, "third", 4)
    stats = engine.stats()
    print(f"{stats.num_free_blocks} of {stats.num_blocks} blocks are free again")


engine = AsyncLLMEngine("toy", block_size=16, num_blocks=256, max_num_seqs=4)
try:
    asyncio.run(main(engine))
finally:
    engine.shutdown()
