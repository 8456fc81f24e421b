import io
import logging

import pytest

from bench.architectures.tiny import tiny_model
from pagedkv import LLM


class Stderr(io.StringIO):
    is_terminal = False

    def isatty(self):
        return self.is_terminal


@pytest.mark.parametrize(
    ("is_terminal", "is_wanted", "has_bar"),
    [(True, None, True), (True, False, False), (False, None, False)],
)
def test_start_up_is_logged_and_a_terminal_gets_bars(
    is_terminal, is_wanted, has_bar, tmp_path, monkeypatch, caplog
):
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    monkeypatch.setattr("sys.stderr", stderr := Stderr())
    stderr.is_terminal = is_terminal
    with caplog.at_level(logging.INFO, "pagedkv.engine.progress"):
        LLM(tmp_path, device="cpu", num_blocks=4, use_tqdm_on_load=is_wanted)
    assert caplog.messages[0] == "Loading weights"
    assert caplog.messages[1].startswith("Loading weights took ")
    assert ("Loading weights:   0%" in stderr.getvalue()) == has_bar
    assert bool(stderr.getvalue()) == has_bar
