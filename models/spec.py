"""A decoder's dimensions as plain data, so that stages need not import transformers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TensorNames:
    """Where a checkpoint keeps its decoder."""

    body: str = "model"  # holds embed_tokens, layers and norm
    is_tied: bool = False  # the head is the embedding table

    @property
    def embeddings(self) -> str:
        return f"{self.body}.embed_tokens"

    @property
    def final_norm(self) -> str:
        return f"{self.body}.norm"

    @property
    def head(self) -> str:
        return self.embeddings if self.is_tied else "lm_head"


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    width: int
    mlp_width: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    rotary_frequencies: tuple[float, ...]  # head_dim / 2 of them
    rotary_scale: float = 1.0
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    names: TensorNames = TensorNames()

    @property
    def kv_width(self) -> int:
        """Numbers cached for each token in each layer."""
        return 2 * self.num_kv_heads * self.head_dim
