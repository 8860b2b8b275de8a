"""An MTP head: one layer in the target's checkpoint, which is used again for every draft.

It drafts as EAGLE does, and has a norm for each of its two inputs.
"""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eyrie.models.backends.interface import Backend, DenseLayer
from eyrie.models.drafters.chain import MAX_ADAPTIVE_DRAFTS, TARGET_NORM, MultimodalEagleDrafter
from eyrie.models.drafters.eagle import EagleNetwork, EagleSpec
from eyrie.models.kv_cache import AttentionRange
from eyrie.models.layers.norm import RMSNorm
from eyrie.models.loading.weights import Weights
from eyrie.models.spec import MtpHeadSpec
from eyrie.models.target import Target


@dataclass(frozen=True)
class MtpHeadPlan:
    """A `DrafterPlan`. The head uses the target's embeddings and LM head."""

    target: Target
    spec: MtpHeadSpec
    name = "mtp"
    lookahead, min_draft_slots, activation_size_per_token = 1, 0, 0
    reads_every_token = True
    num_speculative_tokens, max_draft_length = 3, MAX_ADAPTIVE_DRAFTS

    @property
    def aux_layer_ids(self) -> tuple[int, ...]:
        return (self.target.spec.num_layers,)

    @property
    def kv_size_per_token(self) -> int:
        return self.spec.layer.mixer.cache.size_per_token

    @property
    def attention_range(self) -> AttentionRange:
        return self.spec.layer.mixer.cache.attention_range

    def load(self, backend: Backend, num_pages: int, page_size: int) -> MultimodalEagleDrafter:
        target, weights = self.target.spec, self.target.weights(backend)
        borrowed = {
            "embed_tokens.weight": weights[f"{target.names.embeddings}.weight"],
            f"{TARGET_NORM}.weight": weights[f"{target.names.final_norm}.weight"],
            "d2t": torch.zeros(target.vocab_size, dtype=torch.int64),
        }
        renames = (f"^{self.spec.body}", ""), (f"^{target.names.head}", "lm_head")
        tensors = ChainMap(borrowed, self.target.tensors().renamed(renames))  # type: ignore[arg-type]
        spec = _NetworkSpec(
            decoder=replace(target, layers=(self.spec.layer,)),
            aux_layer_ids=self.aux_layer_ids,
            target_size=target.hidden_size,
            draft_vocab_size=target.vocab_size,
            target_norm_eps=target.norm_eps,
            has_final_norm=True,
        )
        return MultimodalEagleDrafter(replace(weights, tensors=tensors), spec, num_pages, page_size)


class _NetworkSpec(EagleSpec):
    def network(self, weights: Weights) -> "MtpHeadNetwork":
        return MtpHeadNetwork(weights, self)


class MtpHeadNetwork(EagleNetwork):
    def __init__(self, weights: Weights, spec: EagleSpec) -> None:
        super().__init__(weights, spec)
        size, eps = spec.decoder.hidden_size, spec.decoder.norm_eps
        self._feature_norm = RMSNorm(weights, "pre_fc_norm_hidden", size, eps)
        self._embedding_norm = RMSNorm(weights, "pre_fc_norm_embedding", size, eps)

    def first_layer_inputs(self, features: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._feature_norm(features), self._embedding_norm(embeddings)
        return super().first_layer_inputs(*normed)

    def as_dense(self, layers: Sequence[DenseLayer]) -> None:
        return None
