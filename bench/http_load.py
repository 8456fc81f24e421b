"""Stream completions from a server on this machine, and count the tokens that arrive.

    pagedkv serve MODEL --no-access-log &
    python -m bench.http_load --port 8000 --streams 1 32 256

It works with any server of OpenAI's API that takes `ignore_eos`, such as vLLM's. Each stream sends
its next request when the last has ended. `bench.http_cost` uses it without a model.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import re
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

HOST = "127.0.0.1"
MAX_STREAMS, MAX_ROUNDS, MAX_SECONDS, MAX_PROCESSES = 4096, 100, 600, 16
LAST_CHUNK = b"\r\n0\r\n\r\n"
_USAGE = re.compile(rb'"completion_tokens": ?(\d+)')


class Load(NamedTuple):
    port: int
    streams: int
    rounds: int = 4  # requests in each stream
    tokens_in: int = 256
    tokens_out: int = 256
    chat: bool = False
    processes: int = 4
    seconds: int = 120  # after which the run fails


class Answer(NamedTuple):
    start: float  # by time.time(), which processes share
    first_event: float
    end: float
    num_events: int
    num_tokens: int


class Result(NamedTuple):
    num_tokens: int
    tokens_per_second: float
    tokens_per_event: float
    first_event_ms: float  # the median


def measure(load: Load) -> Result:
    count = min(load.processes, load.streams)
    shares = [len(range(index, load.streams, count)) for index in range(count)]
    start = time.time() + 1  # by then all of the processes are ready
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(_run, load._replace(streams=share), start) for share in shares]
        answers = [answer for job in jobs for answer in job.result()]
    num_tokens = sum(each.num_tokens for each in answers)
    seconds = max(each.end for each in answers) - min(each.start for each in answers)
    return Result(
        num_tokens,
        num_tokens / seconds,
        num_tokens / sum(each.num_events for each in answers),
        1000 * statistics.median(each.first_event - each.start for each in answers),
    )


def _run(load: Load, start: float) -> list[Answer]:
    async def run_all() -> list[list[Answer]]:
        await asyncio.sleep(start - time.time())
        streams = asyncio.gather(*(_stream(load) for _ in range(load.streams)))
        return await asyncio.wait_for(streams, load.seconds)

    return [answer for answers in asyncio.run(run_all()) for answer in answers]


async def _stream(load: Load) -> list[Answer]:
    reader, writer = await asyncio.open_connection(HOST, load.port, limit=2**26)
    try:
        return [await _ask(reader, writer, load) for _ in range(load.rounds)]
    finally:
        writer.close()


async def _ask(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, load: Load) -> Answer:
    """Events are not parsed, so that the client costs far less than the server."""
    request, start = _request(load), time.time()
    writer.write(request)
    head = await reader.readuntil(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 200"):
        raise RuntimeError(f"the server answered {head.splitlines()[0].decode()}")
    body = await reader.readuntil(b"data: ")
    first_event = time.time()
    body += await reader.readuntil(LAST_CHUNK)
    counts = _USAGE.findall(body)
    if not counts or int(counts[-1]) != load.tokens_out:
        raise RuntimeError(f"a stream ended early, with {body[-300:]!r}")
    num_events = body.count(b"data: ") - 2  # but for the usage and [DONE]
    return Answer(start, first_event, time.time(), num_events, load.tokens_out)


def _request(load: Load) -> bytes:
    """Each prompt is new, so that no server finds it in its prefix cache."""
    fields: dict[str, object] = {"prompt": random.choices(range(32, 127), k=load.tokens_in)}
    if load.chat:  # most tokenizers have a token for each digit
        text = "".join(random.choices("0123456789", k=load.tokens_in))
        fields = {"messages": [{"role": "user", "content": text}]}
    fields |= {"max_tokens": load.tokens_out, "temperature": 0.6, "ignore_eos": True}
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
    return (
        f"POST /v1/{'chat/' * load.chat}completions HTTP/1.1\r\nHost: {HOST}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


def parse_loads(
    parser: argparse.ArgumentParser, *, has_clients: bool = True
) -> tuple[argparse.Namespace, list[Load]]:
    """Add the flags for a load, and read the command line. The port is left at 0."""
    parser.add_argument("--streams", type=int, nargs="+", default=[256])
    parser.set_defaults(chat=False)
    limits = {"rounds": MAX_ROUNDS, "tokens_in": 2**17, "tokens_out": 2**15}
    if has_clients:
        parser.add_argument("--chat", action="store_true", help="use /v1/chat/completions")
        limits |= {"processes": MAX_PROCESSES, "seconds": MAX_SECONDS}
    for name in limits:
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=int, default=Load._field_defaults[name])
    arguments = parser.parse_args()
    options = {name: getattr(arguments, name) for name in limits}
    loads = [Load(0, count, chat=arguments.chat, **options) for count in arguments.streams]
    for name, limit in (limits | {"streams": MAX_STREAMS}).items():
        if not all(1 <= getattr(load, name) <= limit for load in loads):
            parser.error(f"--{name.replace('_', '-')} must be from 1 to {limit:,}")
    return arguments, loads


def describe(load: Load, result: Result) -> str:
    return (
        f"{load.streams} streams: {result.tokens_per_second:,.0f} tokens/s, "
        f"{result.tokens_per_event:.1f} an event, the first after {result.first_event_ms:.0f} ms"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True, help=f"the server's, on {HOST}")
    arguments, loads = parse_loads(parser)
    for load in loads:
        print(describe(load, measure(load._replace(port=arguments.port))), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
