"""Two replicas on a real Ray cluster. Starting them takes most of the time, so tests are few."""

import asyncio
import concurrent.futures
import contextlib
import http.client
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from pagedkv import LLM, SamplingParams
from pagedkv.engine.runner import Runner
from pagedkv.errors import EngineStoppedError, InvalidArgumentError
from tests.engine.ranks.processes import followers, wait_until_gone
from tests.replicas.fragile import FAIL, HOLD, KILL, FragileToy

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:ray"),
]

PATIENCE = 600
SIZES = {"block_size": 16, "max_num_seqs": 16, "max_num_batched_tokens": 2048}
NUM_BLOCKS = 256
MAX_IMBALANCE = 8
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer secret"}


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.2)
    return result


def test_a_batch_job_survives_a_killed_worker(cluster, tmp_path, monkeypatch):
    import pyarrow as pa
    import ray.data

    from pagedkv.ray.data import generate

    # Far less than a batch, so that Ray cuts whatever it can.
    monkeypatch.setattr(ray.data.DataContext.get_current(), "target_max_block_size", 256)
    prompts = [f"row {index}" for index in range(100)]
    prompts[50], prompts[7], prompts[93] = KILL, None, "x" * 3000
    dataset = ray.data.from_arrow(pa.table({"id": range(100), "prompt": prompts}))
    params = SamplingParams(max_tokens=6, temperature=0)
    options = {"num_blocks": NUM_BLOCKS, **SIZES}
    job = generate(dataset, FragileToy(tmp_path), params, num_replicas=2, batch_size=8, **options)
    rows = sorted(job.take_all(), key=lambda row: row["id"])

    assert (tmp_path / "killed").exists()
    assert "(Generate): 13 tasks executed, 13 blocks produced" in job.stats()
    assert [(row["id"], row["prompt"]) for row in rows] == list(enumerate(prompts))
    errors = {row["id"]: row["error"]["type"] for row in rows if row["error"]}
    assert errors == {7: "InvalidArgumentError", 93: "ContextLengthError"}
    good = [row for row in rows if not row["error"]]
    llm = LLM("toy", device="cpu", **options)
    expected = llm.generate([row["prompt"] for row in good], params, use_tqdm=False)
    assert [row["outputs"][0]["token_ids"] for row in good] == [
        output.outputs[0].token_ids for output in expected
    ]

    for wrong in [{"num_replicas": 0}, {"batch_size": 1.5}, {"ray_actor_options": 1}]:
        with pytest.raises(InvalidArgumentError, match=next(iter(wrong))):
            generate(dataset, "toy", **wrong)
    with pytest.raises(InvalidArgumentError, match="needs one of the columns"):
        generate(ray.data.from_items([{"text": "a"}]), "toy")


def other_ranks():
    """Those that the cluster's engines have started, and that still run."""
    found = []
    for each in psutil.process_iter():  # an orphan is no longer among our children
        with contextlib.suppress(psutil.Error):
            if (
                "ranks.child" in str(each.cmdline())
                and each.environ()["HOME"] == os.environ["HOME"]
            ):
                found.append(each)
    return found


def test_a_batch_job_on_two_ranks_survives_the_loss_of_either(cluster, tmp_path, monkeypatch):
    import ray.data

    from pagedkv.ray import data

    class Losing(data.Generate):
        """It kills rank 1 as the second batch comes, and rank 0 once it has done that batch."""

        async def __call__(self, batch):
            is_fatal = 8 in batch["id"].to_pylist() and not (tmp_path / "killed").exists()
            if is_fatal:
                followers(self._engine)[0].kill()
            result = await super().__call__(batch)
            if is_fatal:
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return result

    monkeypatch.setattr(data, "Generate", Losing)
    dataset = ray.data.from_items([{"id": index, "prompt": f"row {index}"} for index in range(24)])
    params, options = SamplingParams(max_tokens=6, temperature=0), {"num_blocks": 64, **SIZES}
    job = data.generate(dataset, "toy", params, batch_size=8, tensor_parallel_size=2, **options)
    rows = job.take_all()

    assert (tmp_path / "killed").exists()
    rows.sort(key=lambda row: row["id"])
    prompts = [f"row {index}" for index in range(24)]
    expected = LLM("toy", device="cpu", **options).generate(prompts, params, use_tqdm=False)
    assert [row["outputs"][0]["token_ids"] for row in rows] == [
        output.outputs[0].token_ids for output in expected
    ]
    wait_for(lambda: not other_ranks())


def test_a_batch_that_loses_a_rank_twice_fails(cluster, monkeypatch):
    import pyarrow as pa

    from pagedkv.ray.data import Generate

    def fail(*_):
        steps.append(None)
        raise MemoryError("no room")

    steps = []
    stage = Generate("toy", {"device": "cpu", "tensor_parallel_size": 2}, SamplingParams())
    monkeypatch.setattr(Runner, "_run", fail)
    with pytest.raises(EngineStoppedError, match="no room"):
        asyncio.run(stage(pa.table({"prompt": ["a"]})))
    assert len(steps) == 2
    wait_for(lambda: not other_ranks())


@pytest.fixture(scope="module")
def port(cluster):
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    yield port
    serve.shutdown()


class Client:
    def __init__(self, port):
        self._port = port

    def send(self, path, body=None, headers=HEADERS):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", "/llm" + path, data, headers)
        return connection

    def fetch(self, *request, **options):
        return read(self.send(*request, **options))

    def complete(self, prompt, **fields):
        status, text = self.fetch("/v1/completions", {"prompt": prompt, "max_tokens": 1} | fields)
        assert status == 200, text
        return json.loads(text)

    def metric(self, name):
        """By replica."""
        from prometheus_client.parser import text_string_to_metric_families

        status, text = self.fetch("/metrics", headers={})
        return {
            sample.labels["replica"]: sample.value
            for family in text_string_to_metric_families(text if status == 200 else "")
            for sample in family.samples
            if sample.name == f"pagedkv:{name}"
        }

    def total(self, name):
        """Of both replicas, or `None` if one did not answer."""
        values = self.metric(name).values()
        return sum(values) if len(values) == 2 else None


def read(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, response.read().decode()


def code_of(reply):
    status, text = reply
    return status, json.loads(text)["error"]["code"]


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@contextlib.contextmanager
def deployed(port, folder, **options):
    from ray import serve

    from pagedkv.ray.serve import build_app

    options |= {"served_model_name": "toy", "api_key": "secret", "num_blocks": NUM_BLOCKS, **SIZES}
    serve.run(build_app(FragileToy(folder), num_replicas=2, **options), route_prefix="/llm")
    try:
        client = Client(port)
        wait_for(lambda: client.total("num_requests_running") == 0)
        yield client
    finally:
        for held in folder.glob("held-*"):
            held.unlink()
        serve.delete("default")


def converse(ask, clients):
    """The hits of 12 conversations of 6 turns, which share a system prompt and outgrow one pool."""
    rng = random.Random(0)
    chats = [[{"role": "system", "content": "Be brief. " * 6}] for _ in range(12)]
    hits = 0
    with concurrent.futures.ThreadPoolExecutor(clients) as threads:
        for turn in range(6):
            rng.shuffle(chats)
            for chat in chats:
                chat.append({"role": "user", "content": rng.randbytes(36).hex()})
            # Who comes first decides the homes, and with that the result. It is not left to chance.
            hits += sum((threads.map if turn else map)(ask, chats))
            for chat in chats:
                chat.append({"role": "assistant", "content": "Yes."})
    return hits


def hits_of_one_engine(num_blocks):
    llm = LLM("toy", device="cpu", num_blocks=num_blocks, **SIZES)
    params = SamplingParams(max_tokens=2)
    return converse(lambda chat: llm.chat(chat, params, use_tqdm=False)[0].num_cached_tokens, 1)


def test_two_replicas_get_the_hits_of_one_with_both_pools_and_outlast_faults(port, tmp_path):
    import openai

    options = {"max_imbalance": MAX_IMBALANCE, "max_body_bytes": 10_000}
    with (
        deployed(port, tmp_path, kv_store=tmp_path / "store", **options) as client,
        openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/llm/v1", api_key="secret", max_retries=0
        ) as theirs,
    ):
        check_that_all_listen_on_loopback()
        check_hits(client, theirs)
        check_replies(client, theirs)
        check_refusals(client)
        check_a_client_that_leaves(client)
        check_busy_and_lost_replicas(client, tmp_path)


def check_that_all_listen_on_loopback():
    pids = {each.pid for each in psutil.Process().children(recursive=True)}
    addresses = {
        each.laddr.ip.removeprefix("::ffff:")
        for each in psutil.net_connections()
        if each.pid in pids and each.status == psutil.CONN_LISTEN
    }
    assert addresses - {"::1"} == {"127.0.0.1"}


def check_hits(client, theirs):
    def ask(chat):
        reply = theirs.chat.completions.create(model="toy", messages=chat, max_tokens=2)
        return reply.usage.prompt_tokens_details.cached_tokens

    hits = converse(ask, clients=4)
    hits -= settled(client, "store_cache_hits_total")  # the store would hide bad routing
    one_pool, both_pools = map(hits_of_one_engine, [NUM_BLOCKS, 2 * NUM_BLOCKS])
    print(f"hits: {hits:.0f} on two replicas, {both_pools} with both pools, {one_pool} with one")
    assert one_pool < 0.9 * both_pools <= hits


def settled(client, name):
    """The sum over both replicas, once they are idle."""
    wait_for(lambda: client.total("kv_cache_usage_perc") == 0)
    return wait_for(lambda: (total := client.total(name)) is not None and [total])[0]


def check_replies(client, theirs):
    llm = LLM("toy", device="cpu", num_blocks=NUM_BLOCKS, **SIZES)
    messages, fields = [{"role": "user", "content": "Hello"}], {"temperature": 0, "max_tokens": 20}
    [expected] = llm.chat(messages, SamplingParams(**fields), use_tqdm=False)
    chunks = theirs.chat.completions.create(model="toy", messages=messages, stream=True, **fields)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == expected.outputs[0].text
    reply = theirs.responses.create(model="toy", input="Hello", temperature=0, max_output_tokens=20)
    assert reply.output_text == text
    assert [model.id for model in theirs.models.list()] == ["toy"]
    assert wait_for(lambda: client.fetch("/health", headers={})[0] == 200)


def check_refusals(client):
    path = "/v1/completions"
    assert code_of(client.fetch(path, b"{")) == (400, "invalid_json")
    assert code_of(client.fetch(path, {"prompt": [-1]})) == (400, "invalid_value")
    assert code_of(client.fetch(path, {"prompt": "x" * 3000})) == (400, "context_length_exceeded")
    assert code_of(client.fetch(path, {"prompt": "x" * 10_000})) == (413, "body_too_large")
    assert code_of(client.fetch(path, {"prompt": "x"}, headers={})) == (401, "invalid_api_key")
    assert code_of(client.fetch("/v1/nothing")) == (404, "not_found")
    assert client.complete("x")["usage"]["completion_tokens"] == 1


def check_a_client_that_leaves(client):
    before = settled(client, "request_generation_tokens_count")
    for stream in (False, True):
        fields = {"stream": stream, "max_tokens": 2000, "n": 16, "ignore_eos": True}
        connection = client.send("/v1/completions", {"prompt": "Go on."} | fields)
        wait_for(lambda: client.total("num_requests_running"))
        connection.close()
        assert settled(client, "request_generation_tokens_count") == before  # none came to its end


def check_busy_and_lost_replicas(client, folder):
    document = "A long document. " * 16
    assert cached_tokens(client.complete(document + "?")) == 0
    reader = LLM(FragileToy(folder), kv_store=folder / "store", num_blocks=NUM_BLOCKS, **SIZES)
    wait_for(lambda: reader.count_cached_tokens(document + "?") == len(document))
    reader.shutdown()
    before = settled(client, "store_cache_hits_total")

    # All go to the document's replica, and stay in its first step. Then it is busy.
    body = {"prompt": document + HOLD, "stream": True}
    streams = [client.send("/v1/completions", body).getresponse() for _ in range(MAX_IMBALANCE + 1)]
    [held] = wait_for(lambda: list(folder.glob("held-*")))
    assert cached_tokens(client.complete(document + "!")) == len(document)
    wait_for(lambda: client.total("store_cache_hits_total") == before + len(document))

    os.kill(int(held.name.removeprefix("held-")), signal.SIGKILL)
    held.unlink()
    for stream in streams:
        with stream:
            error, done = stream.read().decode().strip().split("\n\n")
        assert json.loads(error.removeprefix("data: "))["error"]["code"] == "replica_lost"
        assert done == "data: [DONE]"
    assert cached_tokens(client.complete(document + ".")) == len(document)

    # The other one's engine fails. Ray replaces both, and the store outlasts them.
    old = set(wait_for(lambda: client.metric("num_requests_running")))
    failed = client.fetch("/v1/completions", {"prompt": document + FAIL})
    assert code_of(failed) == (503, "engine_stopped")
    wait_for(lambda: len(now := client.metric("num_requests_running")) == 2 and old - now.keys())
    assert cached_tokens(client.complete(document + ";")) == len(document)
    assert code_of(client.fetch("/v1/completions", {"prompt": KILL})) == (503, "replica_lost")


def test_a_replica_on_two_ranks_is_replaced_when_it_loses_one(port):
    from ray import serve

    from pagedkv.ray.serve import build_app

    fields = {"temperature": 0, "max_tokens": 12}
    llm = LLM("toy", device="cpu", **SIZES)
    [expected] = llm.generate("A cache is", SamplingParams(**fields), use_tqdm=False)
    client = Client(port)

    def text():
        status, reply = client.fetch("/v1/completions", {"prompt": "A cache is"} | fields)
        assert status in (200, 503), reply
        return status == 200 and json.loads(reply)["choices"][0]["text"]

    serve.run(build_app("toy", tensor_parallel_size=2, **SIZES), route_prefix="/llm")
    try:
        assert text() == expected.outputs[0].text
        check_that_all_listen_on_loopback()
        [other] = other_ranks()
        other.kill()
        assert wait_for(text) == expected.outputs[0].text
        [replacement] = other_ranks()
        assert replacement != other
    finally:
        serve.delete("default")
    wait_until_gone([replacement])


def test_the_example_runs(cluster, port, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "replicas" / "batch_and_serve.py"
    result = subprocess.run(
        [sys.executable, example, "--replicas", "1", "--port", str(port)],
        cwd=tmp_path,
        env=os.environ | {"RAY_ADDRESS": cluster},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    assert "20 rows, of which 1 failed" in result.stdout
    assert "turn 3: 0 of" not in result.stdout
    assert "turn 3: " in result.stdout
