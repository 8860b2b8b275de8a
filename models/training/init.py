"""A drafter's starting weights: new ones, or those of an existing Eagle-3 checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Self

from torch import Tensor

from eyrie.models.backends.select import META
from eyrie.models.drafters.chain import target_ids
from eyrie.models.drafters.eagle3 import Eagle3Spec, default_aux_layer_ids
from eyrie.models.drafters.formats import speculators
from eyrie.models.drafters.formats.drafter_config import layer_type_of
from eyrie.models.drafters.formats.flat_eagle3 import stored_layers
from eyrie.models.drafters.formats.speculators import Eagle3Config, SpeculatorsConfig, Verifier
from eyrie.models.drafters.plan import CheckpointPlan
from eyrie.models.errors import CheckpointError
from eyrie.models.target import Target
from eyrie.models.training.recipe import Recipe

_MIN_LAYERS = 7  # with fewer, the default auxiliary layers would not be distinct and in order


@dataclass(frozen=True)
class DraftInit:
    config: Eagle3Config
    vocabulary: Tensor  # the target ids that it drafts
    tensors: Mapping[str, Tensor]  # starting values, with embeddings and a head

    @staticmethod
    def new_config(target: Target, recipe: Recipe) -> Eagle3Config:
        """One layer of the target's shape."""
        spec = target.spec
        if spec.num_layers < _MIN_LAYERS:
            raise CheckpointError(
                f"the target has {spec.num_layers} layers; Eagle-3 needs {_MIN_LAYERS}"
            )
        cache = next(cache for cache in reversed(spec.caches) if not cache.state)
        heads, latent_size = cache.heads, cache.latent_size
        heads = heads._replace(head_dim=heads.head_dim - latent_size)  # a latent is too wide a head
        return Eagle3Config(
            speculators_config=_speculators_config(target),
            transformer_layer_config={
                "model_type": "llama",
                "vocab_size": spec.vocab_size,
                "hidden_size": spec.hidden_size,
                "intermediate_size": spec.layers[-1].mlp.active_size,
                "hidden_act": "silu",
                "num_hidden_layers": 1,
                "num_attention_heads": heads.num_heads,
                "num_key_value_heads": heads.num_kv_heads,
                "head_dim": heads.head_dim,
                "rms_norm_eps": spec.norm_eps,
                "max_position_embeddings": spec.max_positions,
                "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
                "layer_types": ["sliding_attention"],
                "sliding_window": recipe.window,
            },
            draft_vocab_size=min(recipe.draft_vocab_size, spec.vocab_size),
            eagle_aux_hidden_state_layer_ids=default_aux_layer_ids(spec),
            fc_norm=True,
            norm_output=True,
        )

    @classmethod
    def from_scratch(cls, target: Target, recipe: Recipe, vocabulary: Tensor) -> Self:
        """A new layer, between the target's embeddings and its head."""
        spec, names, target_tensors = target.spec, target.spec.names, target.tensors()
        config = cls.new_config(target, replace(recipe, draft_vocab_size=len(vocabulary)))
        tensors = {
            "embed_tokens.weight": target_tensors[f"{names.embeddings}.weight"],
            "norm.weight": target_tensors[f"{names.final_norm}.weight"] * spec.logit_scale,
            "lm_head.weight": target.read_head(vocabulary),
        }
        return cls(config, vocabulary, tensors)

    @staticmethod
    def config_of(plan: CheckpointPlan) -> Eagle3Config:
        """The drafter keeps its shape and auxiliary layers, in the speculators format."""
        spec, tensors = plan.drafter_config.spec, plan.own_tensors()
        if not isinstance(spec, Eagle3Spec) or spec.decoder.num_layers != 1:
            raise CheckpointError(f"cannot continue {plan.name}: only a one-layer Eagle-3 can be")
        if plan.drafter_config.quantization:
            raise CheckpointError(f"cannot continue {plan.name}: it is quantised; use its original")
        raw = plan.checkpoint.read_json()
        is_flat = not speculators.recognises(raw)
        layers = stored_layers(raw, list(tensors)) if is_flat else raw["transformer_layer_config"]
        shared = {f.name: getattr(spec, f.name) for f in fields(spec)}
        config = Eagle3Config(
            speculators_config=_speculators_config(plan.target),
            transformer_layer_config=layers | {"model_type": layer_type_of(tensors)},
            eagle_aux_hidden_state_layer_ids=list(spec.aux_layer_ids),
            **{name: value for name, value in shared.items() if name in Eagle3Config.model_fields},
        )
        if config.describe(plan.target.spec) != spec:
            raise CheckpointError(
                f"cannot continue {plan.name}: the speculators format has no room for M-RoPE, "
                "a bias in fc, another hidden size or a drafter without auxiliary layers"
            )
        return config

    @classmethod
    def from_checkpoint(cls, plan: CheckpointPlan) -> Self:
        config, tensors = cls.config_of(plan), plan.weights(META).tensors
        return cls(config, target_ids(tensors["d2t"]), tensors)

    def with_vocabulary(self, vocabulary: Tensor, target: Target) -> Self:
        """Change the draft vocabulary, unless the drafter has trained an LM head of its own."""
        own_head = self.tensors["lm_head.weight"].bfloat16()
        if not target.read_head(self.vocabulary).bfloat16().equal(own_head):
            return self
        tensors = {**self.tensors, "lm_head.weight": target.read_head(vocabulary)}
        return replace(self, vocabulary=vocabulary, tensors=tensors)


def _speculators_config(target: Target) -> SpeculatorsConfig:
    verifier = Verifier(name_or_path=target.checkpoint.name, architectures=[target.architecture])
    return SpeculatorsConfig(verifier=verifier)
