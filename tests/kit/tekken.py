"""tekken.json in each version, cut from the vocabulary that the mistral-common package ships."""

import json
from functools import cache
from importlib.resources import files

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

PIXTRAL_TEKKEN = files("mistral_common") / "data" / "tekken_240911.json"
NUM_SPECIAL = 48
_LATER_TOKENS = {
    11: {32: "[ARGS]", 33: "[CALL_ID]"},
    13: {34: "[THINK]", 35: "[/THINK]"},
    15: {36: "[MODEL_SETTINGS]", 37: "[/MODEL_SETTINGS]"},
}


@cache
def _shipped():
    content = json.loads(PIXTRAL_TEKKEN.read_bytes())
    return content["config"], content["vocab"][:5000]


def write_tekken(folder, version, vocab_size, patch_size=4, merge_size=2, effort="none"):
    config, vocab = _shipped()
    sizes = {"default_vocab_size": vocab_size, "default_num_special_tokens": NUM_SPECIAL}
    image = {"image_patch_size": patch_size, "max_image_size": 40, "spatial_merge_size": merge_size}
    content = {
        "config": config | sizes | {"version": f"v{version}"},
        "vocab": vocab[:vocab_size],  # as in the published files, more than are used
        "multimodal" if version == 7 else "image": image,
    }
    if version > 7:
        named = {each["rank"]: each["token_str"] for each in Tekkenizer.DEPRECATED_SPECIAL_TOKENS}
        for since, tokens in _LATER_TOKENS.items():
            named |= tokens if version >= since else {}
        content["special_tokens"] = [
            {"rank": rank, "token_str": named.get(rank, f"<SPECIAL_{rank}>"), "is_control": True}
            for rank in range(max(named) + 1)
        ]
    if version >= 15:
        choice = {"type": "enum", "accepts_none": True, "values": ["none", "high"]}
        content["model_settings_builder"] = {"reasoning_effort": choice | {"default": effort}}
    (folder / "tekken.json").write_text(json.dumps(content))
    return folder / "tekken.json"


@cache
def reference_for(path):
    return MistralTokenizer.from_file(str(path))


def reference_prompt(path, messages, **fields):
    """mistral-common's `tokens` and `images` for an OpenAI request."""
    request = ChatCompletionRequest.from_openai(messages, **fields)
    return reference_for(path).encode_chat_completion(request)
