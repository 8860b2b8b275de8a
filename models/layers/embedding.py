"""The token embeddings and the LM head."""

from torch import Tensor

from eyrie.models.layers.norm import RMSNorm
from eyrie.models.loading.linear_method import read_floats
from eyrie.models.loading.weights import Weights
from eyrie.models.spec import DecoderSpec


class Embedding:
    """The table stays in its stored type. Only the rows that are looked up are converted."""

    def __init__(self, weights: Weights, name: str, spec: DecoderSpec) -> None:
        table = read_floats(weights, f"{name}.weight", spec.vocab_size, spec.hidden_size)
        self.table = table.to(weights.device_config.device)
        self._dtype = weights.device_config.dtype

    def __call__(self, token_ids: Tensor) -> Tensor:
        return self.table.index_select(0, token_ids).to(self._dtype)


class LMHead:
    def __init__(self, weights: Weights, spec: DecoderSpec) -> None:
        names = spec.names
        self._norm = RMSNorm(weights, names.final_norm, spec.hidden_size, spec.norm_eps)
        self._logits = weights.linear(spec.hidden_size, {names.head: spec.vocab_size})

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._logits(self._norm(hidden))
