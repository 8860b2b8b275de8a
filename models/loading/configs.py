"""Loads transformers' config, tokenizer and processor, whichever release wrote their files.

transformers 5 refuses a config value of another type than its field's. Earlier releases took any,
so published configs have `"attn_temperature_tuning": 4` for true, and 0 for 0.0.
"""

from dataclasses import fields
from typing import Any, get_args

from huggingface_hub.errors import StrictDataclassError

from eyrie.models.loading.checkpoint import LOAD_OPTIONS, TOKENIZER_FILE, Checkpoint
from eyrie.models.loading.mistral.params import PARAMS_FILE, with_attention_scale

TEKKEN_FILE = "tekken.json"


def load_config(checkpoint: Checkpoint) -> Any:
    from transformers import PreTrainedConfig

    if checkpoint.is_in_mistral_format:
        return parse_config(checkpoint.read_config())
    raw, _ = PreTrainedConfig.get_config_dict(checkpoint.folder)
    if checkpoint.has(PARAMS_FILE):
        raw = with_attention_scale(raw, checkpoint.read_json(PARAMS_FILE))
    if raw["model_type"] == "mistral" and "layer_types" in raw:  # as `AutoConfig` has it
        raw["model_type"] = "ministral"
    return parse_config(raw)


def parse_config(raw: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    config_class = CONFIG_MAPPING[raw["model_type"]]
    return config_class.from_dict(_with_declared_types(raw, config_class))


def uses_tekken(checkpoint: Checkpoint) -> bool:
    """A fine-tune may have its own tokens and template, and a stale tekken.json beside them."""
    is_converted = checkpoint.has(TOKENIZER_FILE) and not checkpoint.has(PARAMS_FILE)
    return checkpoint.has(TEKKEN_FILE) and not is_converted


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    from transformers import AutoTokenizer

    from eyrie.models.loading.mistral.tekken import TekkenTokenizer

    if uses_tekken(checkpoint):
        return TekkenTokenizer(checkpoint.folder / TEKKEN_FILE)
    config = load_config(checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, config=config, **LOAD_OPTIONS)
    source = checkpoint.tokenizer_source
    return _load_in_place_of(tokenizer, source) if source else tokenizer


def load_processor(checkpoint: Checkpoint) -> Any:
    from transformers import AutoProcessor

    if uses_tekken(checkpoint):
        from eyrie.models.loading.mistral.processor import build_processor

        return build_processor(load_tokenizer(checkpoint), load_config(checkpoint))
    options = LOAD_OPTIONS | {"config": load_config(checkpoint)}
    try:
        processor = AutoProcessor.from_pretrained(checkpoint.folder, **options)
    except StrictDataclassError:
        # Most processors read config.json again to choose a tokenizer. Those that do not, such as
        # Pixtral's, choose better than `AutoTokenizer` does, so they must not be handed one.
        options["tokenizer"] = load_tokenizer(checkpoint)
        return AutoProcessor.from_pretrained(checkpoint.folder, **options)
    if not (source := checkpoint.tokenizer_source):
        return processor
    options["tokenizer"] = _load_in_place_of(processor.tokenizer, source)
    return AutoProcessor.from_pretrained(checkpoint.folder, **options)


def _load_in_place_of(original: Any, source: Checkpoint) -> Any:
    """An adapter has no config.json to choose a tokenizer's class by, and may lack a template."""
    tokenizer = type(original).from_pretrained(source.folder, **LOAD_OPTIONS)
    tokenizer.chat_template = tokenizer.chat_template or original.chat_template
    return tokenizer


def _with_declared_types(raw: dict[str, Any], config_class: Any) -> dict[str, Any]:
    from transformers import CONFIG_MAPPING, AutoConfig

    declared = {field.name: field.type for field in fields(config_class)}
    typed = {name: _convert(value, declared.get(name)) for name, value in raw.items()}
    for name, section_class in config_class.sub_configs.items():
        if not isinstance(section := raw.get(name), dict):
            continue
        if section_class is not AutoConfig:
            typed[name] = _with_declared_types(section, section_class)
        elif section.get("model_type") in CONFIG_MAPPING:
            typed[name] = _with_declared_types(section, CONFIG_MAPPING[section["model_type"]])
    return typed


def _convert(value: Any, declared: Any) -> Any:
    """Convert a value to its declared type, where that cannot change the model's behaviour."""
    types = get_args(declared) or (declared,)
    if type(value) in types:
        return value
    if bool in types and isinstance(value, int | None):
        return bool(value)
    if float in types and type(value) is int:
        return float(value)
    if int in types and isinstance(value, float) and value.is_integer():
        return int(value)
    return value
