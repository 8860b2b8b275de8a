"""The token embeddings and the LM head."""

import torch
from torch import Tensor

from eyrie.models.layers.norm import Norm, RMSNorm, identity
from eyrie.models.loading.linear_method import read_floats
from eyrie.models.loading.weights import Weights
from eyrie.models.spec import DecoderSpec


class Embedding:
    """The table stays in its stored type. Only the rows that are looked up are converted."""

    def __init__(self, weights: Weights, name: str, spec: DecoderSpec) -> None:
        table = read_floats(weights, f"{name}.weight", spec.vocab_size, spec.hidden_size)
        self.table = table.to(weights.device_config.device)
        self._dtype = weights.device_config.dtype
        self._norm: Norm = identity
        if spec.has_embedding_norm:
            self._norm = RMSNorm(weights, f"{name}.embed_norm", spec.hidden_size, spec.norm_eps)

    def __call__(self, token_ids: Tensor) -> Tensor:
        return self._norm(self.table.index_select(0, token_ids).to(self._dtype))


class LMHead:
    def __init__(self, weights: Weights, spec: DecoderSpec) -> None:
        names, self._spec = spec.names, spec
        self.norm = RMSNorm(weights, names.final_norm, spec.hidden_size, spec.norm_eps)
        self._linear = weights.linear(spec.hidden_size, {names.head: spec.vocab_size})

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.logits(self.norm(hidden))

    def logits(self, normed: Tensor) -> Tensor:
        scale, num_tokens = self._spec.logit_scale, self._spec.unpadded_vocab_size
        logits = self._linear(normed if scale == 1 else normed * scale)
        if num_tokens:
            logits[:, num_tokens:].fill_(-torch.inf)
        return logits
