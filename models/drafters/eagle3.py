"""Eagle-3: its first layer reads several of the target's hidden states and the next token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eyrie.models.backends.interface import DenseDrafter, DenseLayer
from eyrie.models.drafters.chain import ChainSpec
from eyrie.models.errors import CheckpointError
from eyrie.models.layers.decoder_layer import DecoderLayer
from eyrie.models.layers.norm import Norm, RMSNorm, identity
from eyrie.models.loading.weights import Weights
from eyrie.models.spec import DecoderSpec

# Trainers store these norms only if they used them, whether or not the config says so.
INPUT_NORM, FC_NORM = "input_norm.weight", "fc_norm.0.weight"


def default_aux_layer_ids(target: DecoderSpec) -> list[int]:
    return [2, target.num_layers // 2, target.num_layers - 3]


@dataclass(frozen=True, kw_only=True)
class Eagle3Spec(ChainSpec):
    norm_before_fc: bool = False  # one norm over all the auxiliary hidden states
    fc_norm: bool = False  # one norm for each auxiliary layer
    norm_before_residual: bool = False  # the residual starts from the normed features
    norm_output: bool = False  # the next step is fed the normed state

    holds_window = True

    def __post_init__(self) -> None:
        if self.norm_before_fc and self.fc_norm:
            raise CheckpointError("it sets both norm_before_fc and fc_norm")

    @property
    def has_fc(self) -> bool:
        """A drafter that reads only the target's last hidden states has no layers to combine."""
        return self.target_norm_eps is None

    def network(self, weights: Weights) -> "Eagle3Network":
        return Eagle3Network(weights, self)


class Eagle3Network:
    """Serving and training share this, and each computes attention in its own way."""

    def __init__(self, weights: Weights, spec: Eagle3Spec) -> None:
        self._spec = spec
        decoder, num_aux_layers = spec.decoder, len(spec.aux_layer_ids)
        hidden_size, eps, aux_size = (
            decoder.hidden_size,
            decoder.norm_eps,
            num_aux_layers * spec.target_size,
        )
        self._aux_norms: list[Norm] = []
        if not spec.has_fc:
            self._aux_norms = [spec.target_norm(weights)]
        elif spec.norm_before_fc:
            self._aux_norms = [RMSNorm(weights, "input_norm", aux_size, eps)]
        elif spec.fc_norm:
            self._aux_norms = [
                RMSNorm(weights, f"fc_norm.{aux_index}", spec.target_size, eps)
                for aux_index in range(num_aux_layers)
            ]
        self._fc = (
            weights.linear(aux_size, {"fc": hidden_size}, spec.fc_bias) if spec.has_fc else identity
        )
        self._feature_norm = RMSNorm(weights, "layers.0.hidden_norm", hidden_size, eps)
        self.layers = [
            DecoderLayer(weights, decoder, number, hidden_size if number else 2 * hidden_size)
            for number in range(decoder.num_layers)
        ]
        self._norm = RMSNorm(weights, "norm", hidden_size, eps)
        self._head = weights.linear(hidden_size, {"lm_head": spec.draft_vocab_size})

    def features(self, aux_hidden_states: Tensor) -> Tensor:
        if self._aux_norms:
            parts = zip(
                self._aux_norms, aux_hidden_states.chunk(len(self._aux_norms), -1), strict=True
            )
            aux_hidden_states = torch.cat([norm(part) for norm, part in parts], -1)
        return self._fc(aux_hidden_states)

    def first_layer_inputs(self, features: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._feature_norm(features)
        joined = torch.cat([self.layers[0].input_norm(embeddings), normed], -1)
        return joined, normed if self._spec.norm_before_residual else features

    def logits_and_features(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._norm(hidden)
        return self._head(normed), normed if self._spec.norm_output else hidden

    def as_dense(self, layers: Sequence[DenseLayer]) -> DenseDrafter:
        return DenseDrafter(
            layers,
            self._head,
            self._norm.scale,
            feature_scale=self._feature_norm.scale,
            norm_before_residual=self._spec.norm_before_residual,
            norm_output=self._spec.norm_output,
        )
