import asyncio

import pytest

pytest.importorskip("fastapi")

from pagedkv.server.watching import until


@pytest.mark.parametrize("fails", [False, True])
def test_the_event_ends_the_wait_even_if_it_fails(fails):
    async def event():
        if fails:
            raise OSError

    async def main():
        with until(event()) as scope:
            await asyncio.sleep(20)
        return scope.cancelled_caught

    assert asyncio.run(main())


def test_no_task_outlives_the_block_and_nothing_after_it_is_cancelled():
    async def main():
        with until(asyncio.Event().wait()) as scope:
            await asyncio.sleep(0)
        await asyncio.sleep(0.01)
        return scope.cancel_called, len(asyncio.all_tasks())

    assert asyncio.run(main()) == (False, 1)
