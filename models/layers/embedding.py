"""The token embeddings, the per-layer inputs and the LM head."""

import torch
from torch import Tensor

from eyrie.models.layers.norm import Norm, RMSNorm, identity
from eyrie.models.loading.linear_method import read_floats
from eyrie.models.loading.weights import Weights
from eyrie.models.spec import DecoderSpec, PerLayerInputSpec


class Table:
    """It stays in its stored type, and on a CPU in its file. Only looked-up rows are converted."""

    def __init__(self, weights: Weights, name: str, num_rows: int, size: int) -> None:
        table = read_floats(weights, f"{name}.weight", num_rows, size)
        self.table = table.to(weights.device_config.device)
        self._dtype = weights.device_config.dtype

    def __call__(self, token_ids: Tensor) -> Tensor:
        return self.table.index_select(0, token_ids).to(self._dtype)


class Embedding(Table):
    def __init__(self, weights: Weights, name: str, spec: DecoderSpec) -> None:
        super().__init__(weights, name, spec.vocab_size, spec.hidden_size)
        self._scale = spec.embedding_scale
        self._norm: Norm = identity
        if spec.has_embedding_norm:
            self._norm = RMSNorm(weights, f"{name}.embed_norm", spec.hidden_size, spec.norm_eps)

    def __call__(self, token_ids: Tensor) -> Tensor:
        rows = super().__call__(token_ids)
        return self._norm(rows if self._scale == 1 else rows * self._scale)


class PerLayerEmbedding:
    """A small input for every layer: a row of a second table, plus a projected embedding."""

    def __init__(self, weights: Weights, decoder: DecoderSpec, spec: PerLayerInputSpec) -> None:
        body, total_size = weights.under(decoder.names.body), decoder.num_layers * spec.size
        table_name = decoder.names.per_layer_embeddings
        self._table = Table(weights, table_name, spec.vocab_size, total_size)
        self._project = body.linear(decoder.hidden_size, {"per_layer_model_projection": total_size})
        # The model divides the projection by the root of the hidden size. To a norm, that is the
        # same as a larger epsilon.
        eps = decoder.norm_eps * decoder.hidden_size
        self._norm = RMSNorm(body, "per_layer_projection_norm", spec.size, eps)
        self._spec, self._factor = spec, weights.device_config.put(torch.tensor([0.5**0.5]))

    def __call__(
        self, token_ids: Tensor, embeddings: Tensor, image_indices: Tensor | None
    ) -> Tensor:
        """[tokens, layers, size]. `embeddings` has the images' own in place already."""
        size = self._spec.size
        if image_indices is not None:
            token_ids = token_ids.index_fill(0, image_indices, self._spec.image_token_id)
        rows = self._table(token_ids).view(-1, size) * size**0.5
        projected = self._project(embeddings).view(-1, size)
        return self._norm.norm_and_add(rows, projected, self._factor).view(len(token_ids), -1, size)


class LMHead:
    """Each shard computes the logits of a part of the vocabulary, and gets those of all of it."""

    def __init__(self, weights: Weights, spec: DecoderSpec) -> None:
        names, self._spec, self._backend = spec.names, spec, weights.backend
        self.norm = RMSNorm(weights, names.final_norm, spec.hidden_size, spec.norm_eps)
        self._sharding = weights.sharding
        tokens = self._sharding.features(spec.vocab_size)
        self._linear = weights.linear(spec.hidden_size, {names.head: tokens})

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.logits(self.norm(hidden))

    def logits(self, normed: Tensor) -> Tensor:
        scale, num_tokens = self._spec.logit_scale, self._spec.unpadded_vocab_size
        own = self._linear(normed if scale == 1 else normed * scale)
        logits = self._sharding.gather(own, self._spec.vocab_size)
        if self._spec.logit_cap:
            logits = self._backend.soft_cap(logits, self._spec.logit_cap)
        if num_tokens:
            logits[:, num_tokens:].fill_(-torch.inf)
        return logits
