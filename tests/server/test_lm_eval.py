"""lm-evaluation-harness gets the same scores through the server as from transformers."""

import json

import pytest

from tests.server.live import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a fish"], "answer": 0},
    {"question": "Two and two make", "choices": ["seven", "four", "café ☕"], "answer": 1},
    {"question": "Snow is usually", "choices": ["white", "very warm"], "answer": 1},
]


@pytest.mark.hub
@pytest.mark.slow
def test_a_local_task_has_the_scores_that_transformers_gives(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1", prepend=",")
    lm_eval = pytest.importorskip("lm_eval")
    import datasets
    from lm_eval.tasks import TaskManager

    path = tmp_path / "questions.jsonl"
    path.write_text("\n".join(map(json.dumps, QUESTIONS)))
    questions = datasets.Dataset.from_json(str(path), cache_dir=tmp_path)
    task = {
        "task": "questions",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=questions),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }

    def evaluate(kind, **arguments):
        manager = TaskManager(include_defaults=False)
        results = lm_eval.simple_evaluate(
            kind,
            arguments,
            tasks=[dict(task)],
            task_manager=manager,
            device="cpu",
            bootstrap_iters=0,
        )
        pairs = [
            pair for each in results["samples"]["questions"] for pair in each["filtered_resps"]
        ]
        return results["results"]["questions"]["acc,none"], *zip(*pairs, strict=True)

    accuracy, scores, are_greedy = evaluate("hf", pretrained=MODEL, dtype="float32")
    with serve(MODEL, engine_options={"dtype": "float32"}) as live:
        url = f"{live.client.base_url}completions"
        served = evaluate("local-completions", model="toy", tokenizer=MODEL, base_url=url)
    assert served == (accuracy, pytest.approx(scores, abs=1e-3), are_greedy)
    assert (len(scores), accuracy) == (7, pytest.approx(2 / 3))
