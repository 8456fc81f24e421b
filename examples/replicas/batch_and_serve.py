"""Run a batch job on several engines, and then serve a conversation from several replicas.

It needs the extra `ray`. It joins the cluster at $RAY_ADDRESS, or starts one on this machine.
"""

import argparse

import ray
import requests
from ray import serve

from pagedkv import SamplingParams
from pagedkv.ray.data import generate
from pagedkv.ray.serve import build_app

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--replicas", type=int, default=2)
parser.add_argument("--port", type=int, default=8000)
arguments = parser.parse_args()
engines = {"num_replicas": arguments.replicas, "device": "cpu", "block_size": 16}

prompts = [f"Question {index}:" for index in range(19)] + ["far too long " * 1000]
dataset = ray.data.from_items([{"id": index, "prompt": text} for index, text in enumerate(prompts)])
rows = generate(dataset, "toy", SamplingParams(max_tokens=8), batch_size=5, **engines).take_all()
failed = [row for row in rows if row["error"]]
print(f"{len(rows)} rows, of which {len(failed)} failed: {failed[0]['error']['message']}")

serve.start(http_options={"host": "127.0.0.1", "port": arguments.port})
serve.run(build_app("toy", **engines), name="example")
messages = []
for turn in (1, 2, 3):
    messages.append({"role": "user", "content": "Tell me more about paged caches."})
    reply = requests.post(
        f"http://127.0.0.1:{arguments.port}/v1/chat/completions",
        json={"messages": messages, "max_tokens": 8},
    ).json()
    messages.append(reply["choices"][0]["message"])
    hit, length = reply["usage"]["prompt_tokens_details"], reply["usage"]["prompt_tokens"]
    print(f"turn {turn}: {hit['cached_tokens']} of {length} prompt tokens were cached")
serve.delete("example")
