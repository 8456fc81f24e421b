"""What `ShardedDecoder` costs over `paged_decode` with one rank. Needs a GPU.

python -m bench.sharded [--output results.json]
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pagedkv.attention import ShardedDecoder, backends, paged_decode
from pagedkv.tuning import timing
from pagedkv.tuning.calls import Attend, make_plan
from pagedkv.tuning.cases import Case
from pagedkv.tuning.inputs import TOLERANCE, Inputs

ROUNDS = 31  # a small difference between two long calls needs many
CASES = [
    Case(32, 8, 128, (8_192,)),
    Case(32, 8, 128, (131_072,)),
    Case(96, 12, 128, (32_768,) * 4, block_size=1),
    Case(32, 8, 128, (4_096,) * 8),
    Case(32, 8, 128, (4_096,) * 64),
]


def contestants(inputs: Inputs) -> dict[str, Attend]:
    case, plan = inputs.case, make_plan(inputs)
    rows = inputs.block_tables, inputs.seq_lens
    plan.update(*rows)

    def bind(decode: Any) -> Attend:
        return lambda k, v: decode(inputs.q, k, v, *rows, plan=plan)

    def decoder(fused: bool) -> ShardedDecoder:
        return ShardedDecoder(
            max_batch_size=case.batch_size,
            num_heads=case.num_heads,
            v_head_dim=case.value_dim,
            fused=fused,
        )

    return {
        "paged_decode": bind(paged_decode),
        "fused": bind(decoder(fused=True)),
        "portable": bind(decoder(fused=False)),
    }


def measure(case: Case) -> dict[str, Any]:
    """Microseconds a call. An extra is the median of the differences within each round."""
    inputs, graphs = Inputs(case), {}
    for name, attend in contestants(inputs).items():
        if (error := inputs.error(attend(*inputs.caches[0]))) > TOLERANCE:
            raise SystemExit(f"{name} is off by {error:.3f} on {case.name}")
        graphs[name] = timing.CallGraph(inputs.calls(attend))
    times = timing.time_graphs(graphs, rounds=ROUNDS)
    plain = times.pop("paged_decode")
    result = {"case": case.name, "paged_decode_us": round(statistics.median(plain), 1)}
    for name, rounds in times.items():
        extras = (ours - theirs for ours, theirs in zip(rounds, plain, strict=True))
        result[f"{name}_extra_us"] = round(statistics.median(extras), 1)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    print("| Case | `paged_decode` | Fused adds | Portable adds |\n| --- | --- | --- | --- |")
    results = []
    for case in CASES:
        results.append(measure(case))
        print("|", " | ".join(map(str, results[-1].values())), "|")
    if args.output:
        report = {
            "format_version": 1,
            "card": torch.cuda.get_device_name(),
            "torch": str(torch.__version__),
            "triton": backends.load("triton", torch.device("cuda", 0)).version(),
            "results": results,
        }
        args.output.write_text(json.dumps(report, indent=2) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
