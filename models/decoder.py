"""Consecutive layers of a target model: what one pipeline stage holds."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from torch import Tensor

from eyrie.models.attention import Packing, PagedKV, Span
from eyrie.models.layers import DecoderLayer, Embedding, RMSNorm
from eyrie.models.mlp import DenseSpec
from eyrie.models.multimodal import ImageRows
from eyrie.models.native.layer import WholeLayer
from eyrie.models.rotary import Rotary
from eyrie.models.runner import Runner, make_runner
from eyrie.models.spec import DecoderSpec
from eyrie.models.weights import Weights


class Head:
    def __init__(self, weights: Weights, spec: DecoderSpec) -> None:
        names = spec.names
        self._norm = RMSNorm(weights, names.final_norm, spec.width, spec.norm_eps)
        self._logits = weights.linear(spec.width, {names.head: spec.vocab_size})

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._logits(self._norm(hidden))


class DecoderSlice:
    """Reads only its own tensors: the first slice has the embeddings and the last has the head.

    Layers go by their number in the whole model. Boundary k is the residual stream after k
    layers; one on the edge between two slices belongs to the upstream slice.
    """

    def __init__(
        self, weights: Weights, spec: DecoderSpec, layers: range, num_pages: int, page_size: int
    ) -> None:
        is_first, is_last = layers.start == 0, layers.stop == spec.num_layers
        self.embedding = Embedding(weights, spec.names.embeddings, spec) if is_first else None
        self.head = Head(weights, spec) if is_last else None
        body = weights.under(spec.names.body)
        self._rotary = Rotary(spec, layers, weights.placement)
        self._kv = PagedKV(spec, layers, num_pages, page_size, weights.placement)
        parts = (DecoderLayer(body, spec, number) for number in layers)
        self._layers = {part.number: WholeLayer.of(part, self._kv) or part for part in parts}
        # Experts are chosen on the host, so a graph cannot hold them.
        self._is_dense = all(isinstance(spec.layers[number].mlp, DenseSpec) for number in layers)
        self._runners: dict[tuple[int, ...], Runner] = {}

    def forward(
        self,
        hidden: Tensor,
        spans: Sequence[Span],
        boundaries: Collection[int],
        extras: Mapping[int, ImageRows],
    ) -> tuple[Tensor, list[Tensor]]:
        """The stream after the last layer, and at those `boundaries` that are this slice's.

        `extras[m]` is added after layer m, before the boundary there is tapped.
        """
        hidden, *taps = self._runner(tuple(boundaries), extras)([spans], hidden)
        return hidden, taps

    def _runner(self, boundaries: tuple[int, ...], extras: Mapping[int, ImageRows]) -> Runner:
        step = partial(self._step, boundaries, extras)
        if extras:  # their number varies, which a graph cannot allow for
            return make_runner(step, self._kv, can_record=False)
        if boundaries not in self._runners:
            self._runners[boundaries] = make_runner(step, self._kv, can_record=self._is_dense)
        return self._runners[boundaries]

    def _step(
        self,
        boundaries: Collection[int],
        extras: Mapping[int, ImageRows],
        packings: Sequence[Packing],
        hidden: Tensor,
    ) -> list[Tensor]:
        (packing,) = packings
        rotations = self._rotary(packing.positions)
        taps = [hidden] if 0 in boundaries and 0 in self._layers else []
        for number, layer in self._layers.items():
            hidden = layer(hidden, rotations[number], packing)
            if extra := extras.get(number):
                hidden = hidden.index_add(0, extra.indices, extra.rows)
            if number + 1 in boundaries:
                taps.append(hidden)
        return [hidden, *taps]
