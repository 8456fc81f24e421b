"""Whatever ends `generate --output`, the results that had finished can be read."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pagedkv import LLMEngine
from pagedkv.cli import main
from pagedkv.commands.result_files import LineFile
from pagedkv.commands.stop_signals import Stopped, StopSignals

resource = pytest.importorskip("resource")

COMMAND = ["generate", "--model", "toy", "--device", "cpu", "--ignore-eos", "--temperature", "0"]
COMMAND += ["--input", "in.jsonl", "--output", "out.jsonl"]
OUT, BACKUP = Path("out.jsonl"), Path("out.jsonl.waiting")
KILLED_RUN = """
import os, signal, sys
from pagedkv import LLMEngine
from pagedkv.cli import main

step = LLMEngine.step
def killing_step(engine):
    if engine.get_num_unfinished_requests() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return step(engine)
LLMEngine.step = killing_step
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def four_prompts(tmp_path, monkeypatch):
    """The second is slow, so the last two wait for it."""
    monkeypatch.chdir(tmp_path)
    lines = [json.dumps({"prompt": "a", "max_tokens": count}) for count in (1, 4, 1, 1)]
    Path("in.jsonl").write_text("\n".join(lines))


@pytest.fixture(autouse=True)
def default_handlers():
    """The test runner may have been started with some ignored, or may use them itself."""
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            stack.callback(signal.signal, number, signal.signal(number, signal.SIG_DFL))
        yield


@pytest.fixture
def in_the_slow_prompt(monkeypatch):
    step = LLMEngine.step

    def install(action):
        def disturbed_step(engine):
            if engine.get_num_unfinished_requests() == 1:
                action()
            return step(engine)

        monkeypatch.setattr(LLMEngine, "step", disturbed_step)

    return install


def send(number):
    assert signal.getsignal(number) != signal.SIG_DFL, "this would end the test runner"
    signal.raise_signal(number)


def indices(path):
    text = path.read_text()
    assert text.endswith("\n")
    return [json.loads(line)["index"] for line in text.splitlines()]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_saves_the_results_that_were_waiting(in_the_slow_prompt, number, capsys):
    in_the_slow_prompt(lambda: send(number))
    assert main(COMMAND) == 128 + number
    assert indices(OUT) == [0, 2, 3]
    assert not BACKUP.exists()
    assert capsys.readouterr().err == (
        f"pagedkv: out.jsonl has 3 of 4 results\npagedkv: stopped by {number.name}\n"
    )
    assert signal.getsignal(number) == signal.SIG_DFL


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("first", "expected"), [(0, [0, 2, 3]), (1, [0, 1, 2, 3])])
def test_signals_wait_while_results_are_written(monkeypatch, capsys, number, first, expected):
    write = LineFile.write

    def disturbed_write(file, line):
        if first == 0 or '"index": 1' in line:
            send(number)
        write(file, line)

    monkeypatch.setattr(LineFile, "write", disturbed_write)
    assert main(COMMAND) == 128 + number
    assert indices(OUT) == expected
    assert f"out.jsonl has {len(expected)} of 4 results" in capsys.readouterr().err


def test_a_second_signal_ends_a_write_that_may_block():
    signals = StopSignals(may_block=True)
    with contextlib.suppress(Stopped), signals.held():
        send(signal.SIGTERM)
        with pytest.raises(Stopped):
            send(signal.SIGTERM)


def test_an_ignored_signal_stays_ignored(in_the_slow_prompt):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    in_the_slow_prompt(lambda: send(signal.SIGHUP))
    assert main(COMMAND) == 0
    assert indices(OUT) == [0, 1, 2, 3]
    assert not BACKUP.exists()


def test_an_error_in_the_model_saves_them_too(in_the_slow_prompt, capsys):
    in_the_slow_prompt(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(COMMAND)
    assert indices(OUT) == [0, 2, 3]
    assert "out.jsonl has 3 of 4 results" in capsys.readouterr().err


def test_sigkill_leaves_them_in_a_second_file_until_the_next_run():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run([sys.executable, "-c", KILLED_RUN, *COMMAND], env=environment)
    assert result.returncode == -signal.SIGKILL
    assert (indices(OUT), indices(BACKUP)) == ([0], [2, 3])
    Path("in.jsonl").write_text('"a"')
    assert main([*COMMAND, "--max-tokens", "1"]) == 0
    assert not BACKUP.exists()


def test_a_full_disk_leaves_whole_lines_and_says_where(in_the_slow_prompt, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    in_the_slow_prompt(
        lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (OUT.stat().st_size + 20, limits[1]))
    )
    try:
        assert main(COMMAND) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (indices(OUT), indices(BACKUP)) == ([0], [2, 3])
    assert capsys.readouterr().err.splitlines()[-2:] == [
        f"pagedkv: out.jsonl has 1 of 4 results; {BACKUP.resolve()} has 2 more; "
        "1 that had finished could not be written",
        "pagedkv: error: out.jsonl: File too large",
    ]


def test_a_second_file_that_cannot_be_made_gets_a_warning(capsys):
    BACKUP.mkdir()
    assert main(COMMAND) == 0
    assert indices(OUT) == [0, 1, 2, 3]
    assert f"warning: {BACKUP.resolve()}" in capsys.readouterr().err


def test_the_second_file_may_not_be_the_input(capsys):
    BACKUP.write_text("a")
    assert main([*COMMAND, "--input", str(BACKUP)]) == 1
    assert "would overwrite --input" in capsys.readouterr().err
    assert BACKUP.read_text() == "a"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_before_the_first_step_says_that_the_file_is_old(monkeypatch, capsys, number):
    OUT.write_text("old")
    monkeypatch.setattr(LLMEngine, "add_request", lambda *_: send(number))
    assert main(COMMAND) == 128 + number
    assert OUT.read_text() == "old"
    assert "nothing was written to out.jsonl" in capsys.readouterr().err
