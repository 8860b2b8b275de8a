"""Consecutive layers of a target model: what one pipeline stage holds."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor

from eyrie.models.backends.cpu.fused_layers import WholeLayers
from eyrie.models.backends.reference.rope import Rotary, Rotation
from eyrie.models.backends.runner import Runner, make_runner
from eyrie.models.kv_cache import Packing, PagedKV, Span
from eyrie.models.layers.decoder_layer import DecoderLayer, Embedding, RMSNorm
from eyrie.models.loading.weights import Weights
from eyrie.models.multimodal import ImageRows
from eyrie.models.spec import DecoderSpec

Layers = Callable[[Tensor, Rotation, Packing], Tensor]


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
        self._layers = {number: DecoderLayer(body, spec, number) for number in layers}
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

    def resize_kv(self, num_pages: int) -> None:
        """What was cached is lost, and so are the graphs, which hold the pool's addresses."""
        self._runners.clear()
        self._kv = self._kv.resized(num_pages)

    def _runner(self, boundaries: tuple[int, ...], extras: Mapping[int, ImageRows]) -> Runner:
        if boundaries in self._runners and not extras:
            return self._runners[boundaries]
        stretches = self._stretches({*boundaries, *(number + 1 for number in extras)})
        step = partial(self._step, stretches, boundaries, extras)
        if extras:  # their number varies, which a graph cannot allow for
            return make_runner(step, self._kv, can_record=False)
        self._runners[boundaries] = make_runner(step, self._kv)
        return self._runners[boundaries]

    def _stretches(self, stops: Collection[int]) -> dict[range, Layers]:
        """Layers that follow each other with one rotation, one kind of MLP and no stop between."""
        first, *rest = self._layers
        kinds = [(layer.rotary, type(layer.mlp)) for layer in self._kv.spec.layers]
        starts = [n for n in rest if n in stops or kinds[n] != kinds[n - 1]]
        stretches: dict[range, Layers] = {}
        for start, stop in pairwise([first, *starts, first + len(self._layers)]):
            parts = [self._layers[number] for number in range(start, stop)]
            whole = WholeLayers.of(parts, self._kv)
            stretches[range(start, stop)] = whole or partial(_one_by_one, parts)
        return stretches

    def _step(
        self,
        stretches: Mapping[range, Layers],
        boundaries: Collection[int],
        extras: Mapping[int, ImageRows],
        packings: Sequence[Packing],
        hidden: Tensor,
    ) -> list[Tensor]:
        (packing,) = packings
        rotations = self._rotary(packing.positions)
        taps = [hidden] if 0 in boundaries and 0 in self._layers else []
        for numbers, layers in stretches.items():
            hidden = layers(hidden, rotations[numbers.start], packing)
            if extra := extras.get(numbers[-1]):
                hidden = hidden.index_add(0, extra.indices, extra.rows)
            if numbers.stop in boundaries:
                taps.append(hidden)
        return [hidden, *taps]


def _one_by_one(
    layers: Sequence[DecoderLayer], hidden: Tensor, rotation: Rotation, packing: Packing
) -> Tensor:
    for layer in layers:
        hidden = layer(hidden, rotation, packing)
    return hidden
