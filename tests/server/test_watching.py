import asyncio

import pytest

pytest.importorskip("fastapi")

from pagedkv.server.watching import until


async def wait_for(event):
    with until(event) as scope:
        await asyncio.sleep(20)
    return scope.cancelled_caught


def test_the_event_ends_the_wait():
    assert asyncio.run(wait_for(asyncio.sleep(0)))


def test_an_error_of_the_event_reaches_the_caller():
    async def event():
        raise OSError("a host's middleware")

    with pytest.raises(OSError, match="middleware"):
        asyncio.run(wait_for(event()))


def test_no_task_outlives_the_block_and_nothing_after_it_is_cancelled():
    async def main():
        with until(asyncio.Event().wait()) as scope:
            await asyncio.sleep(0)
        await asyncio.sleep(0.01)
        return scope.cancel_called, len(asyncio.all_tasks())

    assert asyncio.run(main()) == (False, 1)
