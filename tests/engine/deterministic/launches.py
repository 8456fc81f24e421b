"""The mode's products at Qwen3-8B's shapes, for compiling without a GPU."""

import torch

from pagedkv.engine.deterministic.products import OrderedLinear
from pagedkv.engine.deterministic.row_sums import row_sums
from pagedkv.engine.experts import Experts
from pagedkv.engine.layers import GatedMLP, Matrix, Norm
from pagedkv.engine.sampling.sampler import Sampler
from pagedkv.gpu import runtime
from tests.engine.layers.launches import empty, fp8_matrix, of_another_router


def mlp(gate_up, down, sizes, dtype=torch.bfloat16):
    block = GatedMLP(OrderedLinear(gate_up, None, {}), OrderedLinear(down, None, {}))
    for num_tokens in sizes:
        hidden = empty(num_tokens, 4096, dtype=dtype)
        block(hidden[None], hidden, Norm(empty(4096, dtype=dtype), 1e-6))


def everything():
    shapes = (24_576, 4096), (4096, 12_288)
    mlp(*(Matrix(empty(*shape)) for shape in shapes), [1, 16, 32, 1024])
    mlp(*(Matrix(empty(*each, dtype=torch.float32)) for each in shapes), [1], torch.float32)
    matrices = Matrix(empty(8 * 512, 1024)), Matrix(empty(8 * 1024, 256))
    of_another_router(1, Experts(8, *matrices, is_invariant=True), 2)
    if runtime.INTERPRETER.capability >= 89:
        for rounds in True, False:
            fp8 = (fp8_matrix(*shape, blocks=rounds) for shape in shapes)
            mlp(*(each._replace(rounds_inputs=rounds) for each in fp8), [1])
        fp8 = (fp8_matrix(*each.weight.shape, blocks=False) for each in matrices)
        of_another_router(1, Experts(8, *fp8, is_invariant=True), 2)
    row_sums(torch.empty(3, 2880))
    options = {"use_triton": True, "keeps_scores": True, "batch_invariant": True}
    sampler = Sampler(2, 151_936, device="cpu", **options)
    sampler.sample(empty(2, 151_936), torch.arange(2, dtype=torch.int32))
