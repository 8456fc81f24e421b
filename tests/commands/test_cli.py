import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from pagedkv import LLM, LLMEngine, SampledAttention, SamplingParams
from pagedkv.attention import available_backends
from pagedkv.cli import main
from pagedkv.commands import generate

TOY = ["generate", "--model", "toy", "--device", "cpu", "--max-tokens", "6", "--ignore-eos"]
GREEDY = [*TOY, "--temperature", "0"]
AUTO = "--generation-config auto"


@pytest.fixture(scope="module")
def llm():
    return LLM("toy", device="cpu")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def complete(llm, prompt, **options):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 6, "ignore_eos": True, **options})
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs


def write_jsonl(records):
    Path("in.jsonl").write_text("\n".join(map(json.dumps, records)))


def results():
    return [json.loads(line) for line in Path("out.jsonl").read_text("utf-8").splitlines()]


def test_one_prompt_streams_its_text_and_a_closing_line(llm, capsys):
    assert main([*GREEDY, "Hello"]) == 0
    out, err = capsys.readouterr()
    assert out == complete(llm, "Hello")[0].text + "\n"
    assert re.fullmatch(r"6 tokens .* tokens/s.*cache use: 1 of .*prefix hits: 0 of \d+ .*\n", err)


def test_the_peak_counts_blocks_that_are_freed_in_the_same_step(capsys):
    assert main([*GREEDY, "x" * 40, "--max-tokens", "1"]) == 0
    assert "cache use: 3 of" in capsys.readouterr().err


def test_no_prompt_continues_a_default_one(llm, capsys):
    assert main([*GREEDY, "--quiet"]) == 0
    out, err = capsys.readouterr()
    assert out == complete(llm, "Once upon a time")[0].text + "\n"
    assert re.fullmatch('pagedkv: no prompt.*"Once upon a time"\n', err)


def test_flags_switch_on_the_ways_of_reading_less(llm, capsys):
    flags = "--sampled-attention flash --sampled-num-samples 1 --sampled-min-length 2 --seed 1"
    flags += " --kv-cache-dtype fp8 --no-share-prefixes"
    assert main([*GREEDY, "Hello", *flags.split()]) == 0
    settings = SampledAttention("flash", 1, 2)
    rough = LLM("toy", device="cpu", kv_cache_dtype="fp8", sampled_attention=settings)
    expected = complete(rough, "Hello", seed=1)[0].text
    assert capsys.readouterr().out == expected + "\n"
    assert expected != complete(llm, "Hello")[0].text


def test_several_completions_come_in_order_under_headings(llm, capsys):
    write_jsonl([{"prompt": "a", "max_tokens": 9}, {"prompt": "b", "n": 2, "max_tokens": 2}])
    assert main([*TOY, "--input", "in.jsonl", "--seed", "3", "--quiet"]) == 0
    [a] = complete(llm, "a", max_tokens=9, temperature=0.7, seed=3)
    b, c = complete(llm, "b", max_tokens=2, n=2, temperature=0.7, seed=3)
    assert capsys.readouterr() == (
        f"--- prompt 0 ---\n{a.text}\n--- prompt 1, completion 0 ---\n{b.text}\n"
        f"--- prompt 1, completion 1 ---\n{c.text}\n",
        "",
    )


def test_jsonl_in_and_out(llm, capsys, monkeypatch):
    monkeypatch.setattr(generate, "PROGRESS_DELAY", 0)
    messages = [{"role": "user", "content": "Hi"}]
    records = [
        {"id": "007", "prompt": "Hi", "metadata": {"note": "\u2028\ud800"}, "seed": None},
        {"messages": messages},
        {"prompt_token_ids": [1, 2, 3], "max_tokens": 1.0},
    ]
    write_jsonl(records)
    assert main([*GREEDY, "--chat", "--input", "in.jsonl", "--output", "out.jsonl"]) == 0
    out, err = capsys.readouterr()
    assert out == ""
    assert "3/3" in err
    first, second, third = results()
    assert [(each["format"], each["index"]) for each in results()] == [(1, 0), (1, 1), (1, 2)]
    assert (first["id"], first["metadata"]) == ("007", records[0]["metadata"])
    [expected] = complete(llm, llm.llm_engine.chat_prompt(messages))
    assert first["outputs"] == second["outputs"]
    assert first["outputs"][0]["text"] == expected.text
    assert third["outputs"][0]["token_ids"] == complete(llm, [1, 2, 3])[0].token_ids[:1]


def test_an_interruption_keeps_finished_results(monkeypatch, capsys):
    step = LLMEngine.step

    def interrupted_step(engine):
        if engine.get_num_unfinished_requests() == 1:
            raise KeyboardInterrupt
        return step(engine)

    monkeypatch.setattr(LLMEngine, "step", interrupted_step)
    write_jsonl(["slow", {"prompt": "quick", "max_tokens": 1}])
    assert main([*TOY, "--input", "in.jsonl", "--output", "out.jsonl"]) == 130
    assert [result["prompt"] for result in results()] == ["quick"]
    assert capsys.readouterr().err == (
        "pagedkv: out.jsonl has 1 of 2 results\n\npagedkv: interrupted\n"
    )


@pytest.mark.parametrize(
    ("checkpoint", "flags", "line", "temperature", "max_tokens"),
    [
        ({"temperature": 0.1, "max_new_tokens": 5}, "", {}, 0.7, 128),
        ({"temperature": 0.1, "max_new_tokens": 5}, AUTO, {}, 0.1, 5),
        ({"temperature": 1.0, "max_new_tokens": 16}, AUTO, {}, 1.0, 16),
        ({"top_p": 0.5}, AUTO, {}, 0.7, 128),
        ({"temperature": 0.1, "max_new_tokens": 5}, f"{AUTO} --temperature 0.7", {}, 0.7, 5),
        ({"temperature": 0.1, "max_new_tokens": 5}, AUTO, {"max_tokens": 3}, 0.1, 3),
        ({"max_new_tokens": 130}, f"{AUTO} --min-tokens 129", {}, 0.7, 130),
    ],
)
def test_the_checkpoints_defaults_come_between_the_flags_and_ours(
    checkpoint, flags, line, temperature, max_tokens
):
    config = {"model_type": "llama", "vocab_size": 64, "hidden_size": 16, "intermediate_size": 16}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    Path("config.json").write_text(json.dumps(config))
    Path("generation_config.json").write_text(json.dumps(checkpoint))
    write_jsonl([{"prompt_token_ids": [1], **line}])
    command = "generate --model . --load-format dummy --device cpu --ignore-eos --seed 1 "
    with mock.patch.object(
        LLMEngine, "submit", autospec=True, side_effect=LLMEngine.submit
    ) as submit:
        assert main(f"{command} --input in.jsonl --output out.jsonl {flags}".split()) == 0
    params = submit.call_args.args[1].params
    assert (params.temperature, params.top_p) == (temperature, checkpoint.get("top_p", 1))
    assert len(results()[0]["outputs"][0]["token_ids"]) == max_tokens


@pytest.mark.parametrize(
    ("arguments", "record", "message"),
    [
        (["a", "--num-blocks", "2000000000"], None, "num_blocks=2,000,000,000 takes .* bytes"),
        (["a", "--input", "b"], None, "give either prompts"),
        (["a", "", "--chat"], None, "prompt 1: prompt is empty"),
        (["a", "--temperature", "nan"], None, "temperature"),
        (["a", "--max-tokens", "many"], None, "--max-tokens"),
        (["a", "--beams", "2"], None, "--beams"),
        (["a", "--device", "abacus"], None, "device"),
        (["a", "--kv-cache-dtype", "int4"], None, "kv_cache_dtype"),
        (["a", "--sampled-attention", "guess"], None, "--sampled-attention: method"),
        (["a", "--sampled-min-length", "9"], None, "--sampled-min-length needs --sampled-att"),
        (["a", "--model", "./missing"], None, "missing"),
        (["a", "--output", "missing/out"], None, "--output"),
        (["--input", "missing.txt"], None, "missing.txt"),
        (["--output", "in.jsonl"], "a", "overwrite"),
        ([], {"text": "a"}, "line 2: the key 'text'"),
        ([], {"id": 1}, "line 2: give exactly one"),
        ([], {"prompt": 7}, "line 2: .*prompt"),
        ([], {"prompt": "a", "top_p": 7}, "line 2: top_p"),
        ([], {"prompt_token_ids": [-1]}, "line 2: .*token ids"),
        ([], {"messages": "a"}, "line 2: .*messages"),
    ],
)
def test_a_mistake_gets_one_line_and_spares_old_results(arguments, record, message, capsys):
    Path("out.jsonl").write_text("old")
    if record is not None:
        write_jsonl(["good", record])
        arguments = ["--input", "in.jsonl", *arguments]
    with pytest.raises(SystemExit) as stopped:
        sys.exit(main([*TOY, "--output", "out.jsonl", *arguments]))
    assert stopped.value.code in (1, 2)
    out, err = capsys.readouterr()
    assert out == ""
    assert re.fullmatch(f"pagedkv: error: .*{message}.*\n", err)
    assert Path("out.jsonl").read_text() == "old"


def test_info_lists_each_back_end_with_its_reason(capsys):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"^device: (cpu|cuda:0) ", out, re.MULTILINE)
    kernel = "(Hopper|portable) kernel" if torch.cuda.is_available() else "plain torch"
    assert re.search(f"^  paged_prefill, fmha +{kernel}", out, re.MULTILINE)
    for name, backend in available_backends().items():
        status = "available" if backend.available else f"unavailable: {backend.reason}"
        assert re.search(f"  {name} +{re.escape(status)}", out)


def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "pagedkv", "generate", "--help"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0
    assert "--max-tokens" in result.stdout
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)
