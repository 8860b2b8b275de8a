"""The first EAGLE: a few ordinary layers foresee the state that the target's head will read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from eyrie.models.drafters.chain import ChainSpec
from eyrie.models.layers.decoder_layer import DecoderLayer, Norm, RMSNorm, unchanged
from eyrie.models.loading.weights import Weights


@dataclass(frozen=True, kw_only=True)
class EagleSpec(ChainSpec):
    has_final_norm: bool

    def network(self, weights: Weights) -> "EagleNetwork":
        return EagleNetwork(weights, self)


class EagleNetwork:
    def __init__(self, weights: Weights, spec: EagleSpec) -> None:
        decoder, width = spec.decoder, spec.decoder.hidden_size
        self._target_norm = spec.target_norm(weights)
        self._fc = weights.linear(2 * width, {"fc": width}, spec.fc_bias)
        self.layers = [DecoderLayer(weights, decoder, n) for n in range(decoder.num_layers)]
        self._norm: Norm = (
            RMSNorm(weights, "norm", width, decoder.norm_eps) if spec.has_final_norm else unchanged
        )
        self._head = weights.linear(width, {"lm_head": spec.draft_vocab_size})

    def features(self, aux_hidden_states: Tensor) -> Tensor:
        return self._target_norm(aux_hidden_states)

    def enter(self, features: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self._fc(torch.cat([embeddings, features], -1))
        return self.layers[0].input_norm(hidden), hidden

    def leave(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        features = self._norm(hidden)
        return self._head(features), features
