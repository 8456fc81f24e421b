"""Our decoder on a GPU. Its other kernels already treat each token by itself."""

import copy
from collections.abc import Collection
from typing import Any

from pagedkv.engine.deterministic import cublas, products
from pagedkv.engine.experts import Mixture, WithSharedExpert
from pagedkv.engine.layers import FeedForward, GatedMLP, Linear, Matrix, Projection, tiles
from pagedkv.engine.logprobs import PROMPT_CHUNK_TOKENS
from pagedkv.engine.model.decoder import Decoder
from pagedkv.gpu import runtime


def with_ordered_products(model: Decoder, step_sizes: Collection[int]) -> Decoder:
    """A copy over the same tensors."""
    weights, convert = model.weights, _Converter(step_sizes)
    layers = [
        layer._replace(
            qkv=convert.projection(layer.qkv),
            output=convert.projection(layer.output),
            mlp=convert.feed_forward(layer.mlp),
        )
        for layer in weights.layers
    ]
    head_sizes = {min(size, PROMPT_CHUNK_TOKENS) for size in step_sizes}
    twin = copy.copy(model)
    twin.weights = weights._replace(
        layers=layers, head=_Converter(head_sizes).projection(weights.head)
    )
    return twin


class _Converter:
    """It tries cuBLAS once for each shape of weight."""

    def __init__(self, sizes: Collection[int]) -> None:
        self._sizes = sizes
        self._approved: dict[tuple[int, ...], dict[int, cublas.Settings]] = {}

    def projection(self, old: Any) -> Projection:
        matrix = Matrix(old.weight) if isinstance(old, Linear) else old.matrix
        if old.bias is not None or not products.suits_hopper(matrix):
            return products.OrderedLinear(matrix, old.bias, {})
        weight, card = matrix.weight, runtime.hardware(matrix.weight.device)
        if weight.shape not in self._approved:
            sizes = (size for size in self._sizes if not tiles.is_skinny(size, weight, card))
            self._approved[weight.shape] = cublas.approve(weight, sizes, products.linear)
        return products.OrderedLinear(matrix, None, self._approved[weight.shape])

    def feed_forward(self, old: Any) -> FeedForward:
        if isinstance(old, WithSharedExpert):
            routed: Any = self.feed_forward(old.routed)
            return WithSharedExpert(
                routed, self.feed_forward(old.shared), self.projection(old.gate)
            )
        if isinstance(old, Mixture):
            experts = old.experts._replace(is_invariant=True)
            return Mixture(self.projection(old.router), old.routing, experts)
        return GatedMLP(self.projection(old.gate_up), self.projection(old.down))
