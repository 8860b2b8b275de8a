"""The first EAGLE, stored with the config of a few layers of its target's family."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from eyrie.models.drafters.chain import EagleDrafter, MultimodalEagleDrafter
from eyrie.models.drafters.eagle import EagleSpec
from eyrie.models.drafters.formats.drafter_config import DrafterConfig, parse_layers
from eyrie.models.errors import CheckpointError
from eyrie.models.families import llama, llama4, mistral, mistral4, qwen2
from eyrie.models.spec import DecoderSpec


class _Kind(NamedTuple):
    describe: Callable[[Any], DecoderSpec]
    drafter: type[EagleDrafter]


_KINDS = {
    "llama": _Kind(llama.describe, EagleDrafter),
    "llama4_text": _Kind(llama4.describe_text, MultimodalEagleDrafter),
    "ministral3": _Kind(mistral.describe, MultimodalEagleDrafter),
    "mistral": _Kind(mistral.describe, MultimodalEagleDrafter),
    "mistral4": _Kind(mistral4.describe, MultimodalEagleDrafter),
    "qwen2": _Kind(qwen2.describe, EagleDrafter),
}


def read(raw: dict[str, Any], target: DecoderSpec, tensors: Collection[str]) -> DrafterConfig:
    if (model_type := str(raw.get("model_type"))) not in _KINDS:
        raise CheckpointError(
            f"it is not Eagle-3, and its model_type is {model_type!r}; "
            f"EAGLE is supported for {', '.join(_KINDS)}"
        )
    kind = _KINDS[model_type]
    decoder = kind.describe(parse_layers(raw, model_type))
    if decoder.num_layers >= target.num_layers:
        raise CheckpointError(
            f"it has {decoder.num_layers} layers to the target's {target.num_layers}, "
            "so it is a whole model and not an EAGLE drafter"
        )
    # Trainers differ in the biases and the two outer norms, and their configs do not say.
    decoder = decoder.with_attention(qkv_bias="layers.0.self_attn.q_proj.bias" in tensors)
    has_first_norm = "layers.0.input_layernorm.weight" in tensors
    spec = EagleSpec(
        decoder=decoder.with_layers(lambda n: n == 0, has_input_norm=has_first_norm),
        aux_layer_ids=(target.num_layers,),
        target_size=decoder.hidden_size,
        draft_vocab_size=decoder.vocab_size,
        fc_bias="fc.bias" in tensors,
        target_norm_eps=target.norm_eps,
        has_final_norm="norm.weight" in tensors,
    )
    return DrafterConfig(spec, kind.drafter)
