"""The consecutive layers of the target model that one pipeline stage holds.

Layers keep their numbers in the whole model. Auxiliary layer id k means the hidden states after k
layers; an id on the edge between two stages belongs to the earlier stage.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby

from torch import Tensor

from eyrie.models.attention import AttentionMetadata, CacheAccess, ForwardContext, Span
from eyrie.models.backends.interface import Access, Layers, Runner
from eyrie.models.device import DeviceConfig
from eyrie.models.kv_layout import KVLayout
from eyrie.models.layers.decoder_layer import load_layer
from eyrie.models.layers.delta_net import DeltaNetLayer
from eyrie.models.layers.embedding import Embedding, LMHead, PerLayerEmbedding
from eyrie.models.loading.weights import Weights
from eyrie.models.multimodal import ImageEmbeddings
from eyrie.models.quantization.kv_scales import KVScales, read_kv_scales
from eyrie.models.recurrence import StateAccess, StateMetadata, StateSpan
from eyrie.models.spec import DecoderSpec, Layer


class DecoderSlice:
    """Loads only its own tensors. The first slice has the embeddings, and the last the LM head.

    If `weights` are a shard's, so is the slice. Only a leader has the embeddings.
    """

    def __init__(
        self,
        weights: Weights,
        spec: DecoderSpec,
        layers: range,
        num_pages: int,
        page_size: int,
        kv_layout: KVLayout | None = None,
        num_states: int = 1,
        max_drafts: int = 0,
    ) -> None:
        """Each recurrent layer gets `num_states` slots, with room for `max_drafts` in each."""
        self._sharding = weights.sharding
        embeds = layers.start == 0 and self._sharding.is_leader
        self.embedding = Embedding(weights, spec.names.embeddings, spec) if embeds else None
        self.per_layer_embedding = None
        if embeds and spec.per_layer_inputs:
            self.per_layer_embedding = PerLayerEmbedding(weights, spec, spec.per_layer_inputs)
        self.head = LMHead(weights, spec) if layers.stop == spec.num_layers else None
        body = weights.under(spec.names.body)
        self._kv_scales = _load_kv_scales(body, spec, layers)
        self._layers = [load_layer(body, spec, number) for number in layers]
        self._numbers, self._backend, self._page_size = layers, weights.backend, page_size
        self._kv_layout = kv_layout or KVLayout.single(self._sharding.caches(spec.caches))
        self._max_drafts = max_drafts
        # The model's last layers, if they store no KV. No token then needs another's results there.
        num_storing = max(n + 1 for n, cache in enumerate(spec.caches) if cache.source is None)
        self._readers = range(num_storing, layers.stop)
        self.resize_kv(num_pages, num_states)

    def forward(
        self,
        hidden: Tensor,
        spans_by_group: Sequence[Sequence[Span]],
        aux_layer_ids: Collection[int],
        extras: Mapping[int, ImageEmbeddings],
        state_spans: Sequence[StateSpan] = (),
        per_layer_inputs: Tensor | None = None,
        num_outputs: Sequence[int] | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the hidden states after the last layer, and at this slice's `aux_layer_ids`.

        `extras[m]` is added after layer m, before the auxiliary hidden states there are taken.
        `per_layer_inputs` is [tokens, this slice's layers, size]. With `num_outputs`, only that
        many of each span's last tokens are sure to get their results.
        """
        run = partial(self._run, tuple(aux_layer_ids), extras, state_spans)
        inputs = [hidden] if per_layer_inputs is None else [hidden, per_layer_inputs]
        if num_outputs is None or not self._readers:
            hidden, *aux_hidden_states = run(self._numbers, spans_by_group, inputs)
            return hidden, aux_hidden_states
        storing = range(self._numbers.start, self._readers.start)
        inputs[0], *earlier = run(storing, spans_by_group, inputs)
        if any(num_outputs):
            hidden, *later = _on_last_tokens(
                partial(run, self._readers),
                spans_by_group,
                inputs,
                num_outputs,
                self._backend.device_config,
            )
        else:
            hidden, later = inputs[0], [inputs[0] for n in aux_layer_ids if n > self._readers.start]
        return hidden, earlier + later

    def resize_kv(self, num_pages: int, num_states: int = 1) -> None:
        """Drops the KV, the states and the CUDA graphs, which hold the old pools' addresses."""
        self._runners: dict[tuple[range, tuple[int, ...]], Runner] = {}
        self._caches = self._kv_layout.allocate(
            self._numbers, num_pages, self._page_size, self._backend.device_config, self._kv_scales
        )
        self._states = self._kv_layout.allocate_states(
            self._numbers, num_states, self._max_drafts, self._backend.device_config
        )

    def _run(
        self,
        aux_layer_ids: tuple[int, ...],
        extras: Mapping[int, ImageEmbeddings],
        state_spans: Sequence[StateSpan],
        numbers: range,
        spans_by_group: Sequence[Sequence[Span]],
        inputs: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        caches = (kv for kv in self._caches if max(kv.pools) >= numbers.start)
        accesses: list[Access] = [
            *(CacheAccess(kv, spans_by_group[kv.cache_group]) for kv in caches),
            *(StateAccess(pool, state_spans) for pool in self._states),
        ]
        self._backend.select_adapters((span.lora_id, span.length) for span in spans_by_group[0])
        return self._runner(numbers, aux_layer_ids, extras)(accesses, *inputs)

    def _runner(
        self, numbers: range, aux_layer_ids: tuple[int, ...], extras: Mapping[int, ImageEmbeddings]
    ) -> Runner:
        if (key := (numbers, aux_layer_ids)) in self._runners and not extras:
            return self._runners[key]
        segments = self._segments(numbers, {*aux_layer_ids, *(number + 1 for number in extras)})
        own_ids = [n for n in aux_layer_ids if n or 0 in numbers]
        forward = partial(self._forward, segments, own_ids, extras)
        if extras:  # the number of image embeddings varies, which a CUDA graph cannot allow for
            return self._backend.make_runner(forward, can_capture=False)
        self._runners[key] = self._backend.make_runner(forward)
        return self._runners[key]

    def _segments(self, numbers: range, cuts: Collection[int]) -> dict[int, Layers]:
        """The layers in as few calls as the backend can make, each under the number that follows.

        A fused call has layers with the same cache and RoPE, and no cut between them.
        """
        kv_of = {number: kv for kv in self._caches for number in kv.pools}
        pool_of = {number: pool for pool in self._states for number in pool.matrices}

        def fuse(layers: Sequence[Layer]) -> Layers | None:
            if self._sharding.size > 1:  # a fused call could not stop for the sums
                return None
            dense = [parts for layer in layers if (parts := layer.as_dense())]
            if len(dense) == len(layers):
                return self._backend.fuse_layers(dense, kv_of[layers[0].number])
            recurrent = (layer for layer in layers if isinstance(layer, DeltaNetLayer))
            delta = [own for layer in recurrent if (own := layer.as_dense_delta())]
            if len(delta) == len(layers):
                return self._backend.fuse_delta_layers(delta, pool_of[layers[0].number])
            return None

        def kind(layer: Layer) -> object:
            dense, num_cuts = layer.as_dense(), sum(cut <= layer.number for cut in cuts)
            return (
                kv_of.get(layer.number),
                pool_of.get(layer.number),
                dense and dense.rope,
                num_cuts,
            )

        segments: dict[int, Layers] = {}
        for _, group in groupby((layer for layer in self._layers if layer.number in numbers), kind):
            layers = list(group)
            if fused := fuse(layers):
                segments[layers[-1].number + 1] = fused
            else:
                segments |= {layer.number + 1: layer for layer in layers}
        return segments

    def _forward(
        self,
        segments: Mapping[int, Layers],
        aux_layer_ids: Collection[int],
        extras: Mapping[int, ImageEmbeddings],
        metadata: Sequence[AttentionMetadata | StateMetadata],
        hidden: Tensor,
        per_layer_inputs: Tensor | None = None,
    ) -> list[Tensor]:
        context = ForwardContext(*metadata)
        if per_layer_inputs is not None:
            context.per_layer_inputs |= zip(self._numbers, per_layer_inputs.unbind(1), strict=True)
        aux_hidden_states = [hidden] if 0 in aux_layer_ids else []
        for num_done, layers in segments.items():
            hidden = layers(hidden, context)
            if extra := extras.get(num_done - 1):
                hidden = hidden.index_add(0, extra.indices, extra.embeddings)
            if num_done in aux_layer_ids:
                aux_hidden_states.append(hidden)
        return [hidden, *aux_hidden_states]


def _load_kv_scales(body: Weights, spec: DecoderSpec, layers: range) -> dict[int, KVScales]:
    """A latent takes none, since a checkpoint's are for the keys and values that it expands to."""
    return {
        number: read_kv_scales(body.under(f"layers.{number}.self_attn"))
        for number, cache in enumerate(spec.caches)
        if body.device_config.has_fp8_kv and number in layers
        if cache.is_paged and not cache.latent_size
    }


def _on_last_tokens(
    run: Callable[[Sequence[Sequence[Span]], Sequence[Tensor]], Sequence[Tensor]],
    spans_by_group: Sequence[Sequence[Span]],
    inputs: Sequence[Tensor],
    counts: Sequence[int],
    device_config: DeviceConfig,
) -> Sequence[Tensor]:
    """Run layers on the end of each span. In the results, other tokens keep their first input."""
    if sum(counts) == len(inputs[0]):
        return run(spans_by_group, inputs)
    stops = accumulate(span.length for span in spans_by_group[0])
    kept = device_config.indices(
        [at for stop, count in zip(stops, counts, strict=True) for at in range(stop - count, stop)]
    )
    ends = [
        [s._replace(start=s.end - n, length=n) for s, n in zip(spans, counts, strict=True) if n]
        for spans in spans_by_group
    ]
    results = run(ends, [each[kept] for each in inputs])
    return [inputs[0].index_copy(0, kept, result) for result in results]
