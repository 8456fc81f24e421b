"""Time the products of Qwen3-8B and Qwen3-30B-A3B in bf16 and fp8. Needs a GPU.

python -m bench.products

Each figure is microseconds for one call in a CUDA graph, on weights that are not in L2. Ours
include what the decoder fuses with them: the norm, the gating, quantising the inputs, and routing.
torch's are its scaled or grouped products alone, on inputs that are already quantised or sorted.
"fp8, forced" quantises any batch and never calls torch, which shows whether the limits are right.
"""

import functools
import itertools
import multiprocessing
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagedkv.engine.experts import Experts, Mixture, Routing
from pagedkv.engine.layers import Linear, Matrix, Norm
from pagedkv.engine.quantization import products
from pagedkv.engine.quantization.linear import Fp8Linear
from pagedkv.engine.quantization.scales import Block, quantise
from pagedkv.tuning.timing import CallGraph, num_copies, time_graphs

DEVICE, DTYPE = "cuda", torch.bfloat16
TOKENS = (1, 16, 256, 2048)
NUM_EXPERTS, NUM_CHOICES = 128, 8
NUM_ROUTINGS = 8  # one token reads few experts, so the calls take turns with this many tokens
COLUMNS = ("bf16", "fp8", "fp8 blocks", "fp8, forced", "torch")

Calls = dict[str, list[Callable[[], object]]]  # for each column, those that a graph cycles through


class Product(NamedTuple):
    name: str
    outputs: int
    inputs: int
    kind: str  # "normed", "gated", "parts" or "experts"


PRODUCTS = (
    Product("30B experts", 768, 2048, "experts"),
    Product("30B qkv", 5120, 2048, "normed"),
    Product("30B output", 2048, 4096, "parts"),
    Product("8B qkv", 6144, 4096, "normed"),
    Product("8B output", 4096, 4096, "parts"),
    Product("8B gate and up", 24576, 4096, "gated"),
    Product("8B down", 4096, 12288, "parts"),
)


class Forced(Fp8Linear):
    def quantises(self, num_tokens: int) -> bool:
        return num_tokens > 1

    def uses_torch(self, num_tokens: int, dtype: torch.dtype) -> bool:
        return False


def random(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, device=DEVICE, dtype=DTYPE).normal_(std=std)


def matrices(rows: int, columns: int) -> dict[str, Matrix]:
    weight = random(rows, columns, std=columns**-0.5)
    return {
        "bf16": Matrix(weight),
        "fp8": Matrix(*quantise(weight, Block(1, columns)), rounds_inputs=True),
        "fp8 blocks": Matrix(*quantise(weight, Block(128, 128)), rounds_inputs=True),
    }


def projection_calls(product: Product, num_tokens: int) -> Calls:
    def call(projection: Any) -> object:
        if product.kind == "parts":
            return projection.parts(x)
        return projection.after_norm(x[None], x, norm, gated=product.kind == "gated")

    x, norm = random(num_tokens, product.inputs), Norm(random(product.inputs), 1e-6)
    quantised, bind = products.quantise(x), functools.partial
    calls: Calls = {column: [] for column in COLUMNS}
    for _ in range(num_copies(product.outputs * product.inputs)):
        plain, fp8, blocks = matrices(product.outputs, product.inputs).values()
        ours = Linear(plain.weight), Fp8Linear(fp8), Fp8Linear(blocks), Forced(fp8)
        for column, projection in zip(COLUMNS, ours, strict=False):
            calls[column].append(bind(call, projection))
        calls["torch"].append(bind(products.torch_matmul, quantised, fp8, None, DTYPE))
    return calls


def expert_calls(product: Product, num_tokens: int) -> Calls:
    def torch_call(x: Tensor, ends: Tensor) -> object:
        gate_up, down = (
            each["bf16"].weight.unflatten(0, (NUM_EXPERTS, -1)).mT for each in (gate_ups, downs)
        )
        torch._grouped_mm(x, gate_up, ends)
        return torch._grouped_mm(activations, down, ends)

    inner, hidden = product.outputs, product.inputs
    gate_ups = matrices(NUM_EXPERTS * 2 * inner, hidden)
    downs = matrices(NUM_EXPERTS * hidden, inner)
    router = Linear(random(NUM_EXPERTS, hidden, std=hidden**-0.5))
    norm, activations = Norm(random(hidden), 1e-6), random(num_tokens * NUM_CHOICES, inner)
    calls: Calls = {column: [] for column in (*gate_ups, "torch")}
    for x in random(NUM_ROUTINGS, num_tokens, hidden):
        for column in gate_ups:
            experts = Experts(NUM_EXPERTS, gate_ups[column], downs[column])
            mixture = Mixture(router, Routing(NUM_CHOICES, True), experts)
            calls[column].append(functools.partial(mixture, x[None], x, norm))
        chosen = ((x * norm.weight) @ router.weight.T).topk(NUM_CHOICES).indices
        ends = chosen.flatten().bincount(minlength=NUM_EXPERTS).cumsum(0).int()
        calls["torch"].append(functools.partial(torch_call, x.repeat(NUM_CHOICES, 1), ends))
    return calls


def make_calls(product: Product, num_tokens: int) -> Calls:
    return (expert_calls if product.kind == "experts" else projection_calls)(product, num_tokens)


def compile_kernels(case: tuple[Product, int]) -> None:
    for column, calls in make_calls(*case).items():
        if column != "torch":
            calls[0]()
    torch.cuda.empty_cache()  # the processes share the card's memory


def main() -> None:
    cases = list(itertools.product(PRODUCTS, TOKENS))
    # Forked before this process touches the card, the workers need not import torch again.
    workers = min(os.cpu_count() or 1, 16)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        list(pool.map(compile_kernels, cases))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Product | Tokens |", " | ".join(COLUMNS), "|\n" + "| --- " * (2 + len(COLUMNS)) + "|")
    for product, num_tokens in cases:
        calls = make_calls(product, num_tokens)
        times = time_graphs({column: CallGraph(each) for column, each in calls.items()}, rounds=5)
        cells = (
            f"{statistics.median(times[each]):.1f}" if each in times else "" for each in COLUMNS
        )
        print(f"| {product.name} | {num_tokens:,} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
