"""Several ranks answer as one does, started by the engine or by torchrun."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest
import torch

from bench.tensor_parallel import check, timing
from pagedkv import LLM, SamplingParams, StructuredOutputsParams, cli
from pagedkv.engine import pool
from pagedkv.engine.model import load_model
from pagedkv.engine.options import EngineOptions
from pagedkv.engine.ranks import torchrun
from pagedkv.engine.ranks.leader import Leader
from pagedkv.engine.ranks.place import Place
from pagedkv.engine.runner import Runner
from pagedkv.errors import CheckpointError, InvalidArgumentError, RankLostError
from tests.engine.ranks import processes

pytestmark = pytest.mark.usefixtures("leaves_nothing")
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
CPU = {"device": "cpu"}


def tokens(llm, prompt="A cache is", params=GREEDY):
    return llm.generate([prompt], params, use_tqdm=False)[0].outputs[0].token_ids


def complete(url, body):
    request = urllib.request.Request(
        url.removesuffix("/v1") + "/v1/completions",
        json.dumps(body).encode(),
        {"content-type": "application/json"},
    )
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)


class EmptyStore(dict):
    """It is false, as any container is until it has something."""

    put = dict.__setitem__


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each kind's folder, and what one rank answers."""
    folder = tmp_path_factory.mktemp("models")
    folders = {kind: check.save_model(kind, folder) for kind in check.MODELS}
    return {kind: (each, check.run(each, **CPU)) for kind, each in folders.items()}


def test_the_life_of_two_ranks(tmp_path, monkeypatch):
    """One engine for all of it, since a process takes seconds to start."""
    one = LLM("toy", **check.ENGINE, **CPU)
    was_listening = processes.listening([psutil.Process()])
    monkeypatch.setattr(pool, "choose_num_blocks", lambda *_: 1000)  # only rank 0 has such room
    two = LLM("toy", tensor_parallel_size=2, **check.ENGINE, **CPU)
    [other] = processes.followers(two)
    assert two.stats().num_blocks == check.ENGINE["num_blocks"]
    addresses = processes.listening([psutil.Process(), other]) - was_listening
    assert {address.ip for address in addresses} == {"127.0.0.1"}
    check.compare(check.answers(two), check.answers(one))

    grammar = SamplingParams(seed=1, structured_outputs=StructuredOutputsParams(regex="[a-f]{9}"))
    assert tokens(two, params=grammar) == tokens(one, params=grammar)
    with two.pin("x" * 40) as pin:
        assert pin.num_tokens == two.count_cached_tokens("x" * 40) == 32
    one.export_kv("x" * 40, tmp_path / "kv")
    for name, arguments in {
        "export_kv": ["x" * 40, tmp_path / "other"],
        "import_kv": [tmp_path / "kv"],
        "load_weights": [{"model.norm.weight": torch.ones(64)}],
        "sleep": [],
    }.items():
        with pytest.raises(InvalidArgumentError, match=f"{name} is not supported with tensor_par"):
            getattr(two, name)(*arguments)

    def interrupted(*arguments, run=Runner._run):
        os.kill(os.getpid(), signal.SIGINT)  # rank 1 has the step by now
        return run(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "_run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            tokens(two)
    assert tokens(two) == tokens(one)

    other.kill()
    for _ in range(2):
        with pytest.raises(RankLostError, match="rank 1 has ended"):
            tokens(two)
    two.shutdown()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_offloading_size": 0.1}, "kv_offloading_size is not supported"),
        ({"kv_store": "unused"}, "kv_store is not supported"),
        ({"kv_store": EmptyStore()}, "kv_store is not supported"),
        ({"deterministic": True}, "deterministic is not supported"),
        ({"speculative_config": {"method": "ngram"}}, "speculative_config is not supported"),
        ({"distributed_timeout_seconds": 0}, "distributed_timeout_seconds must be"),
        ({"distributed_timeout_seconds": "1"}, "distributed_timeout_seconds must be"),
        ({"model": load_model("toy", **CPU).model}, "a model object is not supported"),
        ({"device": "cuda"}, "needs 2 GPUs on this machine, but torch sees 1"),
        ({"device": "cuda:0"}, "would put all ranks on one card"),
    ],
)
def test_refusals_come_before_any_process(options, message, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    with pytest.raises(InvalidArgumentError, match=message):
        LLM(**{"model": "toy", **CPU} | options, tensor_parallel_size=2)


def test_other_ranks_do_not_choose_the_cpu_where_rank_0_has_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    options = Leader("toy", EngineOptions(tensor_parallel_size=2))._job.options
    other = Place(1, 2, 1, 2)
    assert other.device(options) == torch.device("cuda", 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(InvalidArgumentError, match="torch sees 0 GPUs"):
        other.device(options)


@pytest.mark.slow
def test_a_rank_imports_nothing_from_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit(7)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    llm = LLM("toy", tensor_parallel_size=2, **CPU)
    assert len(tokens(llm)) == GREEDY.max_tokens
    llm.shutdown()


def test_torchrun_must_have_started_as_many(monkeypatch):
    given = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4}
    for name, value in (given | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}).items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(InvalidArgumentError, match="is 2, but torchrun has started 4 processes"):
        LLM("toy", tensor_parallel_size=2, **CPU)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("kind", check.MODELS)
def test_ranks_that_the_engine_starts(models, kind, size):
    folder, expected = models[kind]
    check.compare(check.run(folder, tensor_parallel_size=size, **CPU), expected)


@pytest.mark.slow
def test_eight_ranks(models):
    folder, expected = models["dense"]
    check.compare(check.run(folder, tensor_parallel_size=8, **CPU), expected)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_ranks_that_torchrun_starts(models, size, tmp_path):
    folders, expected = zip(*models.values(), strict=True)
    script, result = Path(__file__).with_name("script.py"), tmp_path / "result"
    with processes.python(*processes.torchrun(size, script, size, result, *folders)) as agent:
        assert agent.wait(2 * processes.PATIENCE) == 0
    for pair in zip(json.loads(result.read_text()), expected, strict=True):
        check.compare(*pair)


REFUSED = """
from pagedkv import LLM
from pagedkv.errors import InvalidArgumentError

try:
    LLM("toy", device="cpu", tensor_parallel_size=2, deterministic=True)
except InvalidArgumentError:
    print("refused")
"""


@pytest.mark.slow
def test_torchrun_ends_with_a_program_whose_only_engine_was_refused(tmp_path):
    (script := tmp_path / "program.py").write_text(REFUSED)
    with processes.python(*processes.torchrun(2, script), stdout=subprocess.PIPE) as agent:
        assert agent.communicate(timeout=processes.PATIENCE)[0] == "refused\n"
        assert agent.returncode == 0


@pytest.mark.parametrize("command", ["serve", "generate"])
def test_under_torchrun_other_ranks_need_no_port_and_no_input(command, tmp_path, monkeypatch):
    """Those are rank 0's, which may be on another machine."""
    given = {"RANK": 1, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1}
    for name, value in (given | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torchrun, "jobs", list)  # rank 0 has finished
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = {
            "serve": ["--port", taken.getsockname()[1]],
            "generate": ["--input", tmp_path / "a"],
        }
        with pytest.raises(SystemExit) as caught:
            cli.main([command, "--tensor-parallel-size", "2", *map(str, flags[command])])
    assert caught.value.code == 0


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_on_three_ranks():
    def texts(size):
        llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", tensor_parallel_size=size, **CPU)
        prompts = ["The capital of France is", "def fibonacci(n):"]
        outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=24))
        llm.shutdown()
        return [output.outputs[0].text for output in outputs]

    expected = texts(1)
    assert "Paris" in expected[0]
    assert texts(3) == expected


@pytest.mark.slow
def test_recurrent_state_and_a_calibrated_fp8_cache(tmp_path):
    from bench.architectures.tiny import tiny_model

    tiny_model("qwen3_5_text").save_pretrained(tmp_path)
    options = {"num_blocks": 14, "kv_cache_dtype": "fp8", "calculate_kv_scales": True, **CPU}
    found, expected = (check.run(tmp_path, tensor_parallel_size=n, **options) for n in (2, 1))
    assert found["num_preemptions"]
    assert found["num_cached_tokens"]
    assert found["tokens"] == expected["tokens"]


@pytest.mark.slow
def test_a_bad_checkpoint_gives_its_own_error(write_config):
    with pytest.raises(CheckpointError, match=r"has neither model\.safetensors"):
        LLM(write_config(), tensor_parallel_size=2, **CPU)


@pytest.mark.slow
def test_the_server_under_torchrun_until_a_rank_is_killed():
    flags = ["--tensor-parallel-size", "2", "--device", "cpu", "--port", "0"]
    command = processes.torchrun(2, "-m", "pagedkv", "serve", "toy", *flags)
    with processes.python(*command, stderr=subprocess.PIPE) as agent:
        url = processes.line_with("pagedkv: serving", agent.stderr).split()[-1]
        ranks = sorted(agent.children(), key=lambda each: each.environ()["RANK"])
        assert {each.ip for each in processes.listening([agent, *ranks])} == {"127.0.0.1"}
        body = {"model": "toy", "prompt": "A cache is", "temperature": 0, "max_tokens": 12}
        with complete(url, body) as reply:
            text = json.load(reply)["choices"][0]["text"]
        assert text == LLM("toy", **CPU).generate(body["prompt"], GREEDY)[0].outputs[0].text
        with complete(url, body | {"max_tokens": 900, "ignore_eos": True, "stream": True}) as reply:
            reply.readline()
            ranks[1].kill()
            # torchrun may end rank 0 before it has sent the error.
            with contextlib.suppress(http.client.IncompleteRead, ConnectionError):
                assert b"rank 1" in reply.read()
        agent.communicate(timeout=processes.PATIENCE)
        assert agent.returncode
        processes.wait_until_gone(ranks)


def test_the_benchmarks_share_of_a_model(tmp_path, monkeypatch):
    for name, value in {"BATCHES": (1, 3), "CONTEXT": 16, "PROMPT": 32, "STEPS": 2}.items():
        monkeypatch.setattr(timing, name, value)
    with timing.as_one_of(2, "cpu"), timing.engine("tiny", tmp_path, "cpu") as llm:
        assert llm.llm_engine._runner._model.num_heads == 1
        assert timing.step_ms(llm).keys() == timing.collectives_ms("tiny", 2).keys()


@pytest.mark.gpu
def test_two_ranks_on_one_card():
    options = {"device": "cuda:0", "enforce_eager": True}
    check.compare(check.run("toy", tensor_parallel_size=2, **options), check.run("toy", **options))


@pytest.mark.gpu
def test_nccl_inside_the_graphs_with_a_group_of_one():
    with timing.as_one_of(1, "cuda"):
        found = check.run("toy")
    check.compare(found, check.run("toy"))
