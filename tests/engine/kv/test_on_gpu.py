"""Copies beside CUDA graphs, and memory that really leaves the card."""

import gc
import json

import pytest
import torch

from bench.engine.models import CONFIGS
from pagedkv import LLM, SamplingParams
from pagedkv.engine.kv.copier import TorchCopier
from pagedkv.engine.model_tensors import named_weights
from tests.engine.kv.helpers import NOTHING, churn, sources, start
from tests.engine.layered import Layered, generate_and_check, text
from tests.engine.test_layer_kinds import MODELS
from tests.engine.test_llm import drain, generate

pytestmark = pytest.mark.gpu

SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=2, ignore_eos=True)
SIZES = {"max_model_len": 2048, "max_num_seqs": 4, "max_num_batched_tokens": 256, "block_size": 128}


@pytest.fixture
def folder(tmp_path):
    """Two layers of Qwen3-0.6B, whose blocks have 1 MiB."""
    config = CONFIGS["Qwen3-0.6B"] | {"num_hidden_layers": 2, "vocab_size": 20_000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_blocks_come_back_bit_for_bit_and_no_step_syncs(folder, device):
    options = {"load_format": "dummy", "device": device, "num_blocks": 32, **SIZES}
    llm = LLM(folder, kv_offloading_size=0.25, **options)
    generate(llm, text(1500), NOTHING)
    [near] = generate(llm, text(1500), SCORED)
    torch.cuda.set_sync_debug_mode("error")  # waiting for a step's own event is not counted
    try:
        churn(llm, 1900)
        [far] = generate(llm, text(1500), SCORED)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (sources(far), far.outputs) == ((0, 1408, 0), near.outputs)

    # With steps that are still running when their blocks are saved over, and loaded into.
    engine, runner = llm.llm_engine, llm.llm_engine._runner
    for seed in range(6):
        engine.add_request(str(seed), text(1900, 50 + seed), NOTHING)
    engine.add_request("back", text(1500), NOTHING)
    for stream in runner.stream, engine._keeper._copier._streams[0]:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
    assert sources(drain(engine)["back"])[1] == 1408
    assert generate(llm, text(1500), SCORED)[0].outputs == near.outputs

    assert llm.export_kv(text(1500), folder / "kv") == 1408
    llm.reset_prefix_cache()
    assert llm.import_kv(folder / "kv") == 1408
    assert generate(llm, text(1500), SCORED)[0].outputs == near.outputs
    llm.shutdown()


def test_every_kind_of_layer_passes_through_a_store_and_a_file(device, tmp_path):
    model = Layered(*MODELS["everything"], device=device)
    llm = start(model, kv_store=tmp_path, attention_backend="torch")
    llm.export_kv(text(21), tmp_path / "kv")
    llm.sleep()
    llm.wake_up()
    assert sources(generate_and_check(llm, model, [text(21)])[0]) == (0, 0, 20)
    llm.reset_prefix_cache()
    llm.import_kv(tmp_path / "kv")
    assert sources(generate_and_check(llm, model, [text(21)])[0]) == (20, 0, 0)
    llm.shutdown()


def test_a_block_past_2_to_the_31_words(device):
    if torch.cuda.mem_get_info(device)[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB")
    store = torch.empty(36, 1900, 2**18, dtype=torch.uint8, device=device)
    store[:, -1].copy_(torch.randint(256, (36, 2**18), device=device))
    copier = TorchCopier(2, 36 * 2**18, device)
    copier.attach([store], torch.cuda.current_stream(device))
    copier.save([(1899, 1)]).wait()
    copier.load([(1898, 1)]).wait()
    assert store[:, -2].equal(store[:, -1])
    copier.close()


def test_sleep_frees_the_card_and_new_weights_keep_the_graphs(folder, device):
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(device)

    before = reserved()
    llm = LLM(folder, load_format="dummy", device=device, num_blocks=4000, **SIZES)
    [first], awake = generate(llm, text(100), SCORED), reserved()
    llm.sleep(level=2)
    assert torch.cuda.memory_reserved(device) - before < 0.05 * (awake - before)
    llm.wake_up()
    assert generate(llm, text(100), SCORED)[0].outputs == first.outputs

    runner = llm.llm_engine._runner
    graphs, weights = runner._graphs, named_weights(runner._model)
    old = {name: weight.clone() for name, weight in weights.items()}
    llm.load_weights({name: weight.flip(0) for name, weight in old.items()})
    assert generate(llm, text(100), SCORED)[0].outputs != first.outputs
    llm.load_weights(old)
    assert generate(llm, text(100), SCORED)[0].outputs == first.outputs
    assert llm.llm_engine._runner._graphs is graphs is not None
    llm.shutdown()
