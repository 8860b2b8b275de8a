"""vLLM's flags that are no setting of Eyrie's: translated, dropped, or refused with a way out."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from eyrie.cluster.setting_groups import GenerationDefaults
from eyrie.cluster.setting_values import is_on, put_at, read_json


@dataclass(frozen=True)
class VllmFlag:
    way_out: str | None = None  # without one, every value is accepted
    accepted: tuple[str, ...] = ()  # the values that ask for what Eyrie does anyway
    same_as: str | None = None  # a setting whose value is accepted too
    is_switch: bool = False


def _lacking_switch(way_out: str) -> VllmFlag:
    return VllmFlag(way_out, ("false",), is_switch=True)


# These tune vLLM's own kernels, processes and logs, or turn on what is always on here.
_SWITCHES_WITHOUT_EFFECT = (
    "async_scheduling",
    "disable_chunked_mm_input",
    "disable_custom_all_reduce",
    "disable_log_requests",
    "disable_log_stats",
    "disable_mm_preprocessor_cache",
    "disable_uvicorn_access_log",
    "enable_auto_tool_choice",
    "enable_chunked_prefill",
    "enable_expert_parallel",
    "enable_log_requests",
    "enable_lora",
    "enable_prompt_tokens_details",
    "enable_reasoning",
    "enable_tower_connector_lora",
    "fully_sharded_loras",
    "specialize_active_lora",
    "trust_remote_code",
)
_VALUES_WITHOUT_EFFECT = (
    "api_server_count",
    "attention_backend",
    "block_size",
    "code_revision",
    "compilation_config",
    "distributed_executor_backend",
    "guided_decoding_backend",
    "kernel_config",
    "linear_backend",
    "lora_dtype",
    "lora_extra_vocab_size",
    "max_cpu_loras",
    "max_cudagraph_capture_size",
    "max_lora_rank",
    "max_loras",
    "max_seq_len_to_capture",
    "mm_encoder_tp_mode",
    "mm_processor_cache_gb",
    "mm_processor_cache_type",
    "moe_backend",
    "safetensors_load_strategy",
    "swap_space",
)
_BY_FILES = "Eyrie goes by the checkpoint's own files; leave the flag out"
_ON_NODES = "start Ray on every node, and run `eyrie deploy` once"
_IN_CONFIG = "make the change in config.json, in a copy of the model's folder"
_NO_TLS = "Eyrie speaks plain HTTP; put a proxy that ends TLS in front of it"
_GENERATES = VllmFlag("Eyrie only generates text; leave the flag out", ("auto", "generate"))

VLLM_FLAGS = {
    **dict.fromkeys(_SWITCHES_WITHOUT_EFFECT, VllmFlag(is_switch=True)),
    **dict.fromkeys(_VALUES_WITHOUT_EFFECT, VllmFlag()),
    "calculate_kv_scales": _lacking_switch(
        "an FP8 KV cache takes the checkpoint's scales, or else 1; leave the flag out"
    ),
    "cpu_offload_gb": VllmFlag(
        "weights stay on their GPU; use --quantization fp8, or more GPUs with "
        "--pipeline-parallel-size",
        ("0", "0.0"),
    ),
    "tokenizer_mode": VllmFlag(_BY_FILES, ("auto", "hf", "mistral", "inkling")),
    "config_format": VllmFlag(_BY_FILES, ("auto", "hf", "mistral")),
    "load_format": VllmFlag(
        _BY_FILES, ("auto", "hf", "mistral", "safetensors", "fastsafetensors", "pt")
    ),
    "chat_template_content_format": VllmFlag(_BY_FILES, ("auto",)),
    "tokenizer": VllmFlag("put its files in a copy of the model's folder", same_as="model"),
    "tokenizer_revision": VllmFlag("--revision covers the tokenizer too", same_as="revision"),
    "generation_config": VllmFlag(
        "give the values as --override-generation-config", ("auto", "vllm")
    ),
    "allowed_local_media_path": VllmFlag("requests cannot name files; send them as data URLs"),
    "download_dir": VllmFlag("set HF_HUB_CACHE on every node"),
    "hf_token": VllmFlag("set HF_TOKEN on every node"),
    "default_mm_loras": VllmFlag("give the adapter in --lora-modules, and name it in requests"),
    "lora_target_modules": VllmFlag("all of an adapter's modules are applied; leave the flag out"),
    "nnodes": VllmFlag(_ON_NODES, ("1",)),
    **dict.fromkeys(
        ("node_rank", "master_addr", "master_port", "data_parallel_address"), VllmFlag(_ON_NODES)
    ),
    **dict.fromkeys(("headless", "data_parallel_hybrid_lb"), _lacking_switch(_ON_NODES)),
    **dict.fromkeys(("hf_overrides", "rope_scaling"), VllmFlag(_IN_CONFIG)),
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile"), VllmFlag(_NO_TLS)),
    **dict.fromkeys(("task", "runner"), _GENERATES),
    "language_model_only": VllmFlag(is_switch=True),
}
VLLM_SWITCHES = {name for name, flag in VLLM_FLAGS.items() if flag.is_switch}
# vLLM's names for settings of Eyrie's.
SYNONYMS = {"data_parallel_size": "num_replicas", "uvicorn_log_level": "log_level"}


def translate_flags(values: Mapping[str, Any]) -> dict[str, Any]:
    """Only Eyrie's own settings. Two of vLLM's flags stand for those, and the rest are dropped."""
    fields = {name: value for name, value in values.items() if name not in VLLM_FLAGS}
    if is_on(values.get("language_model_only")):
        for kind in "image", "video":
            fields["limit_mm_per_prompt"] = put_at(fields.get("limit_mm_per_prompt"), [kind], 0)
    if values.get("generation_config") == "vllm":  # no default may come from the checkpoint
        with suppress(ValueError, TypeError):  # validation reports an unreadable override
            override: Any = read_json(fields.get("override_generation_config", {}))
            fields["override_generation_config"] = GenerationDefaults().model_dump() | override
    return fields


def find_lacks(values: Mapping[str, Any]) -> Iterator[str]:
    """A fault for each flag that asks for something that Eyrie lacks."""
    for name, value in values.items():
        flag = VLLM_FLAGS.get(name)
        if not (flag and flag.way_out) or value is None or str(value).lower() in flag.accepted:
            continue
        if flag.same_as and value == values.get(flag.same_as):
            continue
        # Where no value would do, the value is not the fault, and it may be a secret.
        shown = f" {value!s:.64}" if flag.accepted and not flag.is_switch else ""
        yield f"{as_flag(name)}{shown} is not supported: {flag.way_out}"
    if is_on(values.get("enable_expert_parallel")) and str(values.get("num_replicas") or 1) != "1":
        yield (
            "--enable-expert-parallel is not supported across replicas, since each holds all the "
            "experts: leave it out, or spread one replica with --tensor-parallel-size"
        )


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
