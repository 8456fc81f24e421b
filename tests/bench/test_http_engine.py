import re
import sys

import pytest

from bench import http_engine


def test_it_gives_a_rate_for_each_number_of_streams(tmp_path, monkeypatch, capsys):
    flags = "--model tiny --streams 1 3 --rounds 1 --tokens-in 4 --tokens-out 2"
    monkeypatch.setattr(sys, "argv", ["http_engine", *flags.split()])
    monkeypatch.setattr(http_engine, "MODELS", tmp_path)
    http_engine.main()
    assert re.findall(r"(\d) streams: [1-9][\d,]* tokens/s", capsys.readouterr().out) == ["1", "3"]
    assert (tmp_path / "tiny" / "config.json").exists()


@pytest.mark.parametrize("flag", ["--chat", "--processes=2", "--seconds=5"])
def test_it_refuses_the_flags_of_an_http_client(flag, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["http_engine", "--streams=0", flag])
    with pytest.raises(SystemExit):
        http_engine.main()
    assert f"unrecognized arguments: {flag}" in capsys.readouterr().err
