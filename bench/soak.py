"""Soak a real server: good, bad and abandoned requests at once, on a pool that is too small.

    python -m bench.soak

It passes if every answer equals `LLM`'s, every block returns, and the server's memory is flat.
"""

import argparse
import collections
import contextlib
import http.client
import itertools
import json
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families

from pagedkv import LLM, SamplingParams, StructuredOutputsParams
from pagedkv.engine.chat.reply import REPLY, ReplyOptions

MAX_BODY_BYTES = 16_384
# Room for about a dozen requests, so that sequences are preempted all the time.
SERVER_FLAGS = f"--num-blocks 64 --block-size 16 --max-body-bytes {MAX_BODY_BYTES}".split()
MAX_GROWTH_MIB = 8.0  # after three tenths of the requests, in which the allocators' pools fill
# The tokenizer caches up to 10,000 words in each thread. Ever new prompts would look like a leak.
NUM_CASES = 400
TIMEOUT_SECONDS = 300
PREFIXES = ["", "You are a patient teacher of arithmetic. ", "Résumé, 履歴書 and a rocket 🚀: "]
TERMS = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": TERMS}}]
CYCLE = 8  # of so many cases, one is a chat with tools, and one has a schema
NUM_SCHEMAS = 16
BAD_BODIES: list[tuple[bytes, int]] = [
    (b'{"prompt": ""}', 400),
    (b'{"prompt": [-1]}', 400),
    (b'{"prompt": ["fine", [1, 2, 99999]]}', 400),
    (b'{"prompt": "a", "temperature": NaN}', 400),
    (b'{"prompt": "a", "stop_token_ids": [99999], "stream": true}', 400),
    (b'{"prompt": "a", "best_of": 3}', 400),
    (b'{"prompt": "a", "model": "another"}', 404),
    (b'{"prompt": "%b"}' % (b"a" * 1500), 400),  # within the model's limit, but not the pool's
    (b'{"prompt": "%b"}' % (b"a" * MAX_BODY_BYTES), 413),
    (b'{"prompt": ', 400),
    (b'{"messages": [{"role": "user", "content": "a"}], "tools": [{"name": ""}]}', 400),
    (b'{"prompt": "a", "structured_outputs": {"json": {"type": "colour"}}}', 400),
    (b'{"prompt": "a", "structured_outputs": {"regex": "aab"}, "allowed_token_ids": [97]}', 400),
]


class Case(NamedTuple):
    """A request, and the text and tokens of each of its choices."""

    fields: dict[str, Any]
    expected: list[tuple[str, list[int]]]


class Report(NamedTuple):
    outcomes: dict[str, int]
    metrics: dict[str, float]
    memory_mib: list[float]  # after each tenth of the requests
    seconds: float

    @property
    def growth_mib(self) -> float:
        return max(self.memory_mib[2:]) - self.memory_mib[2]

    def faults(self) -> list[str]:
        faults = [
            f"{count} times: {outcome}"
            for outcome, count in self.outcomes.items()
            if outcome not in ("answered", "refused", "abandoned")
        ]
        if not _is_idle(self.metrics):
            faults.append("requests or blocks were left over")
        if not self.metrics["num_preemptions_total"]:
            faults.append("the pool was never full")
        if self.growth_mib > MAX_GROWTH_MIB:
            faults.append(f"memory grew by {self.growth_mib:.1f} MiB")
        return faults


class RunningServer(NamedTuple):
    process: subprocess.Popen[str]
    port: int

    def connect(self) -> contextlib.closing[http.client.HTTPConnection]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        return contextlib.closing(connection)

    def metrics(self) -> dict[str, float]:
        """Each sample, summed over its labels."""
        with self.connect() as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        totals: dict[str, float] = collections.defaultdict(float)
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                totals[sample.name.removeprefix("pagedkv:")] += sample.value
        return totals


@contextlib.contextmanager
def running_server(device: str) -> Iterator[RunningServer]:
    command = [sys.executable, "-m", "pagedkv", "serve", "toy", "--port", "0", "--no-access-log"]
    command += ["--device", device, *SERVER_FLAGS]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        try:
            port = _wait_for_port(process.stderr)
            threading.Thread(
                target=sys.stderr.writelines, args=[process.stderr], daemon=True
            ).start()
            yield RunningServer(process, port)
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait()


def make_cases(count: int, device: str) -> list[Case]:
    draw = random.Random(0)
    prompts = [f"{draw.choice(PREFIXES)}Question {index}:" for index in range(count)]
    options: list[dict[str, Any]] = [
        {
            "max_tokens": draw.randint(1, 48),
            "temperature": draw.choice([0, 0.8]),
            "seed": index,
            "n": draw.choice([1, 1, 1, 2]),
            "stop": draw.choice([None, ["e", "\n"]]),
            "frequency_penalty": draw.choice([0, 0.5]),
        }
        for index in range(count)
    ]
    llm = LLM("toy", device=device, num_blocks=1024, block_size=16)
    asked: list[dict[str, Any]] = [{"prompt": prompt} for prompt in prompts]
    inputs, forms = list(asked), {}
    params = [SamplingParams(**each) for each in options]
    for index in range(CYCLE // 2, count, CYCLE):
        items = {"type": "integer", "minimum": 0, "maximum": 10 + index // CYCLE % NUM_SCHEMAS}
        grammar = {"json": {"type": "array", "items": items, "minItems": 2}}
        asked[index] = asked[index] | {"structured_outputs": grammar}
        params[index].structured_outputs = StructuredOutputsParams(**grammar)
    for index in range(0, count, CYCLE):
        messages = [{"role": "user", "content": prompts[index]}]
        choice = "auto" if index // CYCLE % 2 else "required"
        if choice == "required":  # room for a whole call
            options[index] |= {"max_tokens": 100, "stop": None}
        asked[index] = {"messages": messages, "tools": TOOLS, "tool_choice": choice}
        variables = {"tools": TOOLS, REPLY: ReplyOptions(tool_choice=choice)}
        inputs[index] = llm.llm_engine.chat_prompt(messages, chat_template_kwargs=variables)
        forms[index] = inputs[index].pop(REPLY)
        params[index] = forms[index].sampling_params(SamplingParams(**options[index]))
    outputs = llm.generate(inputs, params, use_tqdm=False)
    llm.shutdown()
    for index, form in forms.items():
        for completion in outputs[index].outputs:
            message, _ = form.parse(completion.text, completion.finish_reason)
            completion.text = _text_of(message)
    return [
        Case(
            {**fields, "return_token_ids": True, **each},
            [(completion.text, completion.token_ids) for completion in output.outputs],
        )
        for fields, each, output in zip(asked, options, outputs, strict=True)
    ]


def soak(server: RunningServer, cases: list[Case], num_requests: int, concurrency: int) -> Report:
    parent = psutil.Process(server.process.pid)
    processes = [parent, *parent.children()]  # the engine's, and the one for HTTP
    outcomes: collections.Counter[str] = collections.Counter()
    memory_mib, start = [], time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        results = pool.map(lambda index: _visit(server, cases, index), range(num_requests))
        for tenth in range(1, 11):
            count = num_requests * tenth // 10 - outcomes.total()
            outcomes.update(itertools.islice(results, count))
            memory_mib.append(sum(each.memory_info().rss for each in processes) / 2**20)
    seconds = time.perf_counter() - start
    return Report(dict(outcomes), _settled_metrics(server), memory_mib, seconds)


def _wait_for_port(lines: Any) -> int:
    for line in lines:
        if line.startswith("pagedkv: serving"):
            return int(line.rpartition(":")[2])
        sys.stderr.write(line)
    raise RuntimeError("the server did not start")


def _visit(server: RunningServer, cases: list[Case], index: int) -> str:
    """Be one client, and say what came of it."""
    draw = random.Random(index)
    case = draw.choice(cases)
    # A salt of its own keeps the prefix cache turning over.
    salt = draw.choice([None, str(index)])
    fields = case.fields | {"stream": draw.random() < 0.5, "cache_salt": salt}
    try:
        with server.connect() as connection:
            if index % 3 == 0:
                return _abandon(connection, fields, draw)
            if index % 10 == 1:
                return _misbehave(connection, *draw.choice(BAD_BODIES))
            return _ask(connection, fields, case)
    except (OSError, http.client.HTTPException) as error:
        return repr(error)


def _post(connection: http.client.HTTPConnection, body: bytes) -> None:
    path = "/v1/chat/completions" if b'"messages"' in body else "/v1/completions"
    connection.request("POST", path, body, {"Content-Type": "application/json"})


def _ask(connection: http.client.HTTPConnection, fields: dict[str, Any], case: Case) -> str:
    _post(connection, json.dumps(fields).encode())
    response = connection.getresponse()
    if response.status != 200:
        return f"status {response.status} for a good request"
    parts = [response.read()]
    if fields["stream"]:
        *parts, last = (event[len("data: ") :] for event in parts[0].strip().split(b"\n\n"))
        if last != b"[DONE]":
            return "a stream without its end"
    answer: list[tuple[str, list[int]]] = [("", []) for _ in case.expected]
    for part in parts:
        for choice in json.loads(part).get("choices", []):
            text, token_ids = answer[choice["index"]]
            message = choice.get("message") or choice.get("delta") or {}
            text += choice.get("text") or _text_of(message)
            answer[choice["index"]] = text, token_ids + choice["token_ids"]
    return "answered" if answer == case.expected else f"a wrong answer to {case.fields}"


def _text_of(message: dict[str, Any]) -> str:
    """Its calls, and then its content, which in the soak's replies is only a call cut short."""
    calls = (call["function"] for call in message.get("tool_calls", ()))
    return "".join(call["name"] + call["arguments"] for call in calls) + (
        message.get("content") or ""
    )


def _misbehave(connection: http.client.HTTPConnection, body: bytes, status: int) -> str:
    _post(connection, body)
    response = connection.getresponse()
    is_right = response.status == status and "error" in json.loads(response.read())
    return "refused" if is_right else f"status {response.status} for {body[:60]!r}"


def _abandon(
    connection: http.client.HTTPConnection, fields: dict[str, Any], draw: random.Random
) -> str:
    """Ask for a long answer, and leave at once, while it waits, or in mid-stream."""
    long = fields | {"max_tokens": 900, "ignore_eos": True, "stop": None}
    _post(connection, json.dumps(long).encode())
    if fields["stream"]:
        with connection.getresponse() as response:
            for _ in range(draw.choice([0, 1, 8])):
                response.readline()
    else:
        time.sleep(draw.choice([0, 0.01, 0.2]))
    connection.sock.shutdown(socket.SHUT_RDWR)
    return "abandoned"


def _is_idle(metrics: dict[str, float]) -> bool:
    names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    return all(name in metrics and metrics[name] == 0 for name in names)


def _settled_metrics(server: RunningServer) -> dict[str, float]:
    """The last disconnects may still be on their way."""
    for _ in range(100):
        if _is_idle(metrics := server.metrics()):
            break
        time.sleep(0.05)
    return metrics


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--concurrency", type=int, default=200)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    with running_server(arguments.device) as server:
        cases = make_cases(min(NUM_CASES, arguments.requests), arguments.device)
        report = soak(server, cases, arguments.requests, arguments.concurrency)
    print(f"{report.seconds:.0f} s: {report.outcomes}")
    for name in ("generation_tokens", "num_preemptions", "prefix_cache_hits"):
        print(f"{name}: {report.metrics[name + '_total']:,.0f}")
    print("memory in MiB:", *(f"{size:.1f}" for size in report.memory_mib))
    print("\n".join(report.faults()) or "passed")
    return 1 if report.faults() else 0


if __name__ == "__main__":
    sys.exit(main())
