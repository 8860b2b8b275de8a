"""The first EAGLE: a few ordinary layers predict the hidden state that the LM head will read."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eyrie.models.backends.interface import DenseDrafter, DenseLayer
from eyrie.models.drafters.chain import ChainSpec
from eyrie.models.layers.decoder_layer import DecoderLayer
from eyrie.models.layers.norm import Norm, RMSNorm, identity, scale_of
from eyrie.models.loading.weights import Weights


@dataclass(frozen=True, kw_only=True)
class EagleSpec(ChainSpec):
    has_final_norm: bool

    def network(self, weights: Weights) -> "EagleNetwork":
        return EagleNetwork(weights, self)


class EagleNetwork:
    def __init__(self, weights: Weights, spec: EagleSpec) -> None:
        decoder, hidden_size = spec.decoder, spec.decoder.hidden_size
        self._target_norm = spec.target_norm(weights)
        self._fc = weights.linear(2 * hidden_size, {"fc": hidden_size}, spec.fc_bias)
        self.layers = [DecoderLayer(weights, decoder, n) for n in range(decoder.num_layers)]
        self._norm: Norm = (
            RMSNorm(weights, "norm", hidden_size, decoder.norm_eps)
            if spec.has_final_norm
            else identity
        )
        self._head = weights.linear(hidden_size, {"lm_head": spec.draft_vocab_size})

    def features(self, aux_hidden_states: Tensor) -> Tensor:
        return self._target_norm(aux_hidden_states)

    def first_layer_inputs(self, features: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self._fc(torch.cat([embeddings, features], -1))
        return self.layers[0].input_norm(hidden), hidden

    def logits_and_features(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        features = self._norm(hidden)
        return self._head(features), features

    def as_dense(self, layers: Sequence[DenseLayer]) -> DenseDrafter | None:
        return DenseDrafter(layers, self._head, scale_of(self._norm), fc=self._fc)
