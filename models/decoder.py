"""Consecutive layers of a target model: what one pipeline stage holds."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor

from eyrie.models.backends.cpu.fused_layers import FusedLayers
from eyrie.models.backends.reference.rope import CosSin, Rotary
from eyrie.models.backends.runner import Runner, make_runner
from eyrie.models.kv_cache import AttentionMetadata, PagedKV, Span
from eyrie.models.layers.decoder_layer import DecoderLayer, Embedding, RMSNorm
from eyrie.models.loading.weights import Weights
from eyrie.models.multimodal import ImageEmbeddings
from eyrie.models.spec import DecoderSpec

Layers = Callable[[Tensor, CosSin, AttentionMetadata], Tensor]


class LMHead:
    def __init__(self, weights: Weights, spec: DecoderSpec) -> None:
        names = spec.names
        self._norm = RMSNorm(weights, names.final_norm, spec.hidden_size, spec.norm_eps)
        self._logits = weights.linear(spec.hidden_size, {names.head: spec.vocab_size})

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
        self.head = LMHead(weights, spec) if is_last else None
        body = weights.under(spec.names.body)
        self._rotary = Rotary(spec, layers, weights.device_config)
        self._kv = PagedKV(spec, layers, num_pages, page_size, weights.device_config)
        self._layers = {number: DecoderLayer(body, spec, number) for number in layers}
        self._runners: dict[tuple[int, ...], Runner] = {}

    def forward(
        self,
        hidden: Tensor,
        spans: Sequence[Span],
        aux_layer_ids: Collection[int],
        extras: Mapping[int, ImageEmbeddings],
    ) -> tuple[Tensor, list[Tensor]]:
        """The stream after the last layer, and at those `aux_layer_ids` that are this slice's.

        `extras[m]` is added after layer m, before the boundary there is tapped.
        """
        hidden, *aux_hidden_states = self._runner(tuple(aux_layer_ids), extras)([spans], hidden)
        return hidden, aux_hidden_states

    def resize_kv(self, num_pages: int) -> None:
        """What was cached is lost, and so are the graphs, which hold the pool's addresses."""
        self._runners.clear()
        self._kv = self._kv.resized(num_pages)

    def _runner(
        self, aux_layer_ids: tuple[int, ...], extras: Mapping[int, ImageEmbeddings]
    ) -> Runner:
        if aux_layer_ids in self._runners and not extras:
            return self._runners[aux_layer_ids]
        stretches = self._stretches({*aux_layer_ids, *(number + 1 for number in extras)})
        step = partial(self._step, stretches, aux_layer_ids, extras)
        if extras:  # their number varies, which a graph cannot allow for
            return make_runner(step, self._kv, can_capture=False)
        self._runners[aux_layer_ids] = make_runner(step, self._kv)
        return self._runners[aux_layer_ids]

    def _stretches(self, stops: Collection[int]) -> dict[range, Layers]:
        """Layers that follow each other with one rotation, one kind of MLP and no stop between."""
        first, *rest = self._layers
        kinds = [(layer.rotary, type(layer.mlp)) for layer in self._kv.spec.layers]
        starts = [n for n in rest if n in stops or kinds[n] != kinds[n - 1]]
        stretches: dict[range, Layers] = {}
        for start, stop in pairwise([first, *starts, first + len(self._layers)]):
            parts = [self._layers[number] for number in range(start, stop)]
            whole = FusedLayers.of(parts, self._kv)
            stretches[range(start, stop)] = whole or partial(_one_by_one, parts)
        return stretches

    def _step(
        self,
        stretches: Mapping[range, Layers],
        aux_layer_ids: Collection[int],
        extras: Mapping[int, ImageEmbeddings],
        packings: Sequence[AttentionMetadata],
        hidden: Tensor,
    ) -> list[Tensor]:
        (packing,) = packings
        rotations = self._rotary(packing.positions)
        aux_hidden_states = [hidden] if 0 in aux_layer_ids and 0 in self._layers else []
        for numbers, layers in stretches.items():
            hidden = layers(hidden, rotations[numbers.start], packing)
            if extra := extras.get(numbers[-1]):
                hidden = hidden.index_add(0, extra.indices, extra.rows)
            if numbers.stop in aux_layer_ids:
                aux_hidden_states.append(hidden)
        return [hidden, *aux_hidden_states]


def _one_by_one(
    layers: Sequence[DecoderLayer], hidden: Tensor, cos_sin: CosSin, packing: AttentionMetadata
) -> Tensor:
    for layer in layers:
        hidden = layer(hidden, cos_sin, packing)
    return hidden
