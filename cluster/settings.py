"""The settings, in one model for the command's flags, the YAML file and `build_app`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from ipaddress import ip_address
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)

from eyrie.cluster.cores import parse_core_sets
from eyrie.cluster.errors import SettingsError
from eyrie.cluster.setting_groups import (
    GenerationDefaults,
    LoraModule,
    MediaIoKwargs,
    MultimodalLimits,
    SpeculativeConfig,
    StrictModel,
)
from eyrie.cluster.setting_names import resolve_names, suggest_spelling
from eyrie.cluster.setting_values import (
    DraftLength,
    Name,
    Size,
    off_is,
    read_json,
    read_length,
    read_lora_modules,
    read_names,
    read_pairs,
    read_served_names,
    read_template,
    split_commas,
    with_synonyms,
    without_kernel,
)
from eyrie.cluster.vllm_flags import VLLM_FLAGS, VLLM_SWITCHES, find_lacks, translate_flags

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_URL = "http://127.0.0.1:8000"
ONE_TILE = {"size": {"longest_edge": 512}}
NO_DRAFTER = "none"
KEY_VARIABLE = "EYRIE_API_KEY"

TransportChoice = Literal["auto", "distributed", "socket"]
ToolCallFormat = Literal[
    "auto", "hermes", "qwen3_xml", "gemma4", "llama3_json", "pythonic", "mistral", "inkling"
]
ReasoningFormat = Literal["auto", "none", "qwen3", "gemma4", "mistral", "inkling"]
UrlPolicy = Literal["off", "public", "all"]
DtypeChoice = Literal["auto", "float32", "bfloat16", "float16"]
KVCacheDtype = Literal["auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]
# The last four only confirm a checkpoint's own method.
QuantizationChoice = Literal["int8", "fp8", "compressed-tensors", "modelopt", "awq", "gptq"]


_FromJson = BeforeValidator(read_json)
_CoreSets = Annotated[list[frozenset[int]], BeforeValidator(parse_core_sets), Field(min_length=1)]
_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Dtype = Annotated[DtypeChoice, with_synonyms({"half": "float16", "float": "float32"})]
_ToolCallParser = Annotated[
    ToolCallFormat,
    with_synonyms(
        {"llama4_json": "llama3_json", "llama4_pythonic": "pythonic", "qwen3_coder": "qwen3_xml"}
    ),
]
_ReasoningParser = Annotated[
    ReasoningFormat, with_synonyms({"deepseek_r1": "qwen3"}), off_is("none")
]


class Settings(StrictModel):
    model: Name | None = Field(
        None, description=f"a hub name or a folder (default: {DEFAULT_MODEL}, one tile per image)"
    )
    revision: Name | None = Field(
        None, description="a branch, tag or commit of MODEL on the hub (default: main)"
    )
    host: Name = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8000, ge=1, le=65535, description="the port to listen on")
    pipeline_parallel_size: PositiveInt | None = Field(
        None, description="the number of stages (default: 2 without MODEL, else 1)"
    )
    tensor_parallel_size: PositiveInt = Field(
        1, description="the number of shards that each stage's heads and MLPs are divided among"
    )
    stage_layers: Annotated[list[PositiveInt] | None, BeforeValidator(split_commas)] = Field(
        None, min_length=1, description="the layers of each stage, as in 19,11 (default: by cost)"
    )
    stage_cores: _CoreSets | None = Field(
        None,
        description="dedicated CPU cores for each stage, as in '0-3|4-7' "
        "(default: the stages share all the cores)",
    )
    num_encoders: PositiveInt = Field(
        1, description="the number of vision encoders, each with its own cache"
    )
    num_replicas: PositiveInt | None = Field(
        None, description="the number of replicas (default: 1)"
    )
    autoscaling_config: Annotated[dict[str, Any] | None, _FromJson] = Field(
        None, description='Serve\'s autoscaling settings as JSON: {"max_replicas": 4}'
    )
    num_nodes: PositiveInt | None = Field(
        None,
        description="the most nodes that one replica on CPUs spreads over "
        "(default: its share of those that have CPUs)",
    )
    worker_resources: Annotated[dict[str, Name], _FromJson] = Field(
        {}, description='JSON that pins roles or workers to custom resources: {"stage-1": "big"}'
    )
    placement_timeout: _Seconds = Field(120, description="seconds to wait for nodes or GPUs")
    num_gpus: NonNegativeInt | None = Field(
        None,
        description="the GPUs for one replica, which takes at most one for each worker; "
        "0 serves on the CPU (default: its share of those that Ray reports)",
    )
    gpu_memory_utilization: float = Field(
        0.9, gt=0, le=1, description="the share of each GPU's memory that may be in use"
    )
    enforce_eager: bool = Field(False, description="do not use CUDA graphs")
    tensor_transport: TransportChoice = Field(
        "auto",
        description="auto: NCCL or CUDA IPC on GPUs, else sockets; distributed: the same, but "
        "Gloo on CPUs; socket: always sockets, through the host's memory",
    )
    drafter: Name | None = Field(
        None,
        description="a DFlash, Eagle-3 or EAGLE checkpoint, by hub name or folder, or 'none' "
        "(default: the bundled drafter, if it was trained for MODEL)",
    )
    num_speculative_tokens: DraftLength | None = Field(
        None,
        description="draft tokens per step; 0 turns speculation off "
        "(default: chosen for each step from measured speed)",
    )
    prompt_lookup: bool = Field(
        True, description="where the text repeats itself, draft by copying it, for any model"
    )
    learn_drafter: Name | None = Field(
        None,
        description="a folder for a drafter that learns from the requests while it serves. "
        "Its weights may remember what they saw (default: nothing is learnt)",
    )
    learner_buffer_bytes: Size = Field(
        2 << 30, description="memory for the hidden states that --learn-drafter trains on"
    )
    speculative_config: Annotated[SpeculativeConfig, _FromJson] = Field(
        SpeculativeConfig(), description="--drafter and its draft length in vLLM's JSON"
    )
    lora_modules: Annotated[list[LoraModule], BeforeValidator(read_lora_modules)] = Field(
        [],
        description="LoRA adapters of MODEL, each by hub name or folder; "
        "a request picks one by giving its NAME as the model",
    )
    max_model_len: Annotated[Annotated[int, Field(ge=2)] | None, BeforeValidator(read_length)] = (
        Field(
            None,
            description="the most tokens in a prompt and its completion; 8k is 8000 and 8K is 8192 "
            "(default: auto, the model's limit, or what the KV cache holds if that is less)",
        )
    )
    max_num_seqs: PositiveInt = Field(64, description="the most requests that run at once")
    max_waiting_requests: NonNegativeInt = Field(
        1024, description="the most requests that queue beyond those; the next gets a 429"
    )
    request_memory_bytes: Size = Field(
        512 << 20,
        description="memory for the bodies, image files and tokens of open requests; "
        "a request that does not fit gets a 429",
    )
    request_timeout: _Seconds | None = Field(
        None, description="seconds after which a request ends with a 504 (default: no limit)"
    )
    stall_timeout: _Seconds = Field(
        60, description="seconds that a step may take beyond an allowance for its computation"
    )
    drain_timeout: _Seconds = Field(
        60, description="seconds for running requests to finish, on SIGTERM or a redeploy"
    )
    max_num_batched_tokens: Size | None = Field(
        None, description="the most tokens in one step (default: 256, or 2048 on GPUs)"
    )
    mm_processor_kwargs: Annotated[dict[str, Any], _FromJson] = Field(
        {}, description="JSON settings for the model's image processor"
    )
    limit_mm_per_prompt: Annotated[MultimodalLimits, BeforeValidator(read_pairs)] = Field(
        MultimodalLimits(),
        description="the most images and videos in a request (default: image=64,video=4)",
    )
    media_io_kwargs: Annotated[MediaIoKwargs, _FromJson] = Field(
        MediaIoKwargs(),
        description='how videos are sampled, as JSON: {"video": {"num_frames": 64, "fps": 1}} '
        "(default: at the model's own rate, and at most 32 frames)",
    )
    dtype: _Dtype = Field(
        "auto",
        description="auto, float32, bfloat16 or float16; auto is bfloat16 on GPUs, and on the CPU "
        "keeps 16-bit weights in 16 bits and sums in float32",
    )
    quantization: Annotated[QuantizationChoice | None, BeforeValidator(without_kernel)] = Field(
        None,
        description="int8 (for CPUs) or fp8 (for GPUs) quantises 16-bit weights as they load; "
        "a quantised checkpoint needs no flag",
    )
    kv_cache_dtype: Annotated[KVCacheDtype, with_synonyms({"half": "float16"})] = Field(
        "auto",
        description="float16 or bfloat16 (for CPUs), or fp8, fp8_e4m3 or fp8_e5m2 (for GPUs), "
        "rounds the KV cache so that it holds twice the tokens; auto is the activations' type",
    )
    kv_cache_memory_bytes: Size | None = Field(
        None,
        description="KV memory on each device, shared by the workers on it "
        "(default: by the model and the free memory; on GPUs what --gpu-memory-utilization leaves)",
    )
    enable_prefix_caching: bool = Field(
        True, description="reuse the KV of a prompt's start that an earlier request computed"
    )
    encoder_cache_memory_bytes: Size | None = Field(
        None,
        description="memory for the embeddings of recent images "
        "(default: by the model and the free memory; at most 1 GiB on GPUs)",
    )
    served_model_name: Annotated[str | list[str] | None, BeforeValidator(read_served_names)] = (
        Field(
            None,
            description="the model's names in the API; replies carry the first (default: MODEL)",
        )
    )
    seed: int | None = Field(
        None, description="makes requests without a seed repeatable, if they come in the same order"
    )
    log_level: Annotated[LogLevel, with_synonyms({"trace": "debug"})] = Field(
        "info", description="debug, info, warning, error or critical; info logs every request"
    )
    chat_template: Annotated[str | None, BeforeValidator(read_template)] = Field(
        None, description="a Jinja file, or its text, in place of the model's chat template"
    )
    default_chat_template_kwargs: Annotated[dict[str, Any], _FromJson] = Field(
        {}, description='JSON for requests that do not set these: {"enable_thinking": false}'
    )
    override_generation_config: Annotated[GenerationDefaults, _FromJson] = Field(
        GenerationDefaults(),
        description='JSON that replaces the model\'s sampling defaults: {"temperature": 0.7}',
    )
    tool_call_parser: _ToolCallParser = Field(
        "auto",
        description="how the model writes tool calls: hermes, qwen3_xml, gemma4, llama3_json, "
        "pythonic, mistral or inkling; auto goes by the chat template",
    )
    reasoning_parser: _ReasoningParser = Field(
        "auto",
        description="how the model writes reasoning: qwen3, gemma4, mistral or inkling; auto "
        "goes by the chat template; none leaves it in the content",
    )
    image_links: Annotated[UrlPolicy, off_is("off")] = Field(
        "public",
        description="which image URLs are fetched: off, public, or all, which includes "
        "private, loopback and link-local addresses",
    )
    api_key: SecretStr | None = Field(
        None,
        min_length=1,
        description="a bearer token that every route but / and /health requires "
        f"(default: ${KEY_VARIABLE})",
    )
    allowed_origins: Annotated[list[Name], BeforeValidator(read_names)] = Field(
        [],
        description='sites whose pages may call the API, as JSON: ["https://app.example"] or ["*"]',
    )
    allowed_hosts: Annotated[list[Name], BeforeValidator(read_names)] = Field(
        [], description="domain names by which a server without a key may be reached, or *"
    )
    ray_address: Name | None = Field(
        None, description="a running Ray cluster to deploy on (default: for serve, a private one)"
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Takes vLLM's flags too. The error lists every fault."""
        given = resolve_names(values, _SWITCHES | VLLM_SWITCHES)
        faults, fields = list(find_lacks(given)), translate_flags(given)
        if fields.get("api_key") is None:
            # A server that vLLM's variable protected must not open when the command's name changes.
            fields["api_key"] = os.environ.get(KEY_VARIABLE, os.environ.get("VLLM_API_KEY") or None)
            if fields["api_key"] == "":  # a secret that failed to arrive must not open the server
                faults.append(f"{KEY_VARIABLE} is empty; give it a key, or unset it")
                del fields["api_key"]
        if faults := faults + list(cls._find_faults(fields)):
            raise SettingsError("\n".join(faults))
        return cls.model_validate(fields)

    @classmethod
    def _find_faults(cls, fields: dict[str, Any]) -> Iterator[str]:
        try:
            cls.model_validate(fields)
        except ValidationError as error:
            faults = error.errors(include_input=False)
            for fault in faults:
                path = [str(step)[:64] for step in fault["loc"]]
                message = fault["msg"].removeprefix("Value error, ")
                if fault["type"] == "extra_forbidden":
                    message = f"not a known name{cls._suggest_name(*path)}"
                place = f"{'.'.join(path)}: " if path else ""
                yield from (f"invalid setting: {place}{line}" for line in message.splitlines())
            # Conflicts between settings are only looked for once each is valid by itself.
            if invalid := {fault["loc"][0] for fault in faults if fault["loc"]} & fields.keys():
                yield from cls._find_faults({k: v for k, v in fields.items() if k not in invalid})

    @classmethod
    def _suggest_name(cls, *path: str) -> str:
        *outer, name = path
        holder: Any = cls
        for step in outer:
            holder = holder.model_fields[step].annotation
        return suggest_spelling(name, [*holder.model_fields, *(() if outer else VLLM_FLAGS)])

    @field_validator("autoscaling_config")
    @classmethod
    def _check_max_replicas(cls, config: dict[str, Any] | None) -> dict[str, Any] | None:
        """Serve checks the other keys, but this one is needed before Serve is imported."""
        most = (config or {}).get("max_replicas", 1)
        with suppress(ValueError, TypeError, OverflowError):
            if int(most) >= 1:
                return config
        raise ValueError(f"max_replicas is {most!r:.64}, but must be a whole number from 1")

    @model_validator(mode="after")
    def _check_settings_agree(self) -> Self:
        if conflicts := [*self._find_disagreements(), *self._find_bad_combinations()]:
            raise ValueError("\n".join(conflicts))
        return self

    def _find_disagreements(self) -> Iterator[str]:
        nested = self.speculative_config
        for name, *values in (
            ("drafter", self.drafter, nested.model),
            ("num_speculative_tokens", self.num_speculative_tokens, nested.num_speculative_tokens),
        ):
            if None not in values and values[0] != values[1]:
                yield f"{name} is {values[0]}, but speculative_config has {values[1]}"
        lists = {"stage_layers": self.stage_layers, "stage_cores": self.stage_cores}
        claims = [
            (len(each), f"{name} names {len(each)} stages") for name, each in lists.items() if each
        ]
        if size := self.pipeline_parallel_size:
            claims.insert(0, (size, f"pipeline_parallel_size is {size}"))
        for (count, claim), (other_count, other_claim) in pairwise(claims):
            if count != other_count:
                yield f"{claim}, but {other_claim}"

    def _find_bad_combinations(self) -> Iterator[str]:
        if self.num_replicas and self.autoscaling_config is not None:
            yield "give num_replicas or autoscaling_config, and not both"
        if self.learn_drafter and self.draft_length == 0:
            yield "learn_drafter needs speculation, but num_speculative_tokens is 0"
        if self.speculative_config.is_ngram and not self.prompt_lookup:
            yield "the method ngram is prompt lookup, but prompt_lookup is off"
        if self.stage_cores and self.num_gpus:
            yield f"stage_cores is for the CPU, but num_gpus is {self.num_gpus}"
        if (fewest := min(map(len, self.stage_cores or ()), default=0)) and (
            fewest < self.tensor_parallel_size
        ):
            yield (
                f"tensor_parallel_size is {self.tensor_parallel_size}, but stage_cores gives a "
                f"stage only {fewest}; give it a core for each shard"
            )
        if self.model is None and len(names := self.api_names) > 1:
            yield (
                f"served_model_name took {names[-1]!r} as a name, and no model is given; "
                "put MODEL first, or give it as --model"
            )
        taken = [*self.api_names, *(module.name for module in self.lora_modules)]
        for name in sorted({name for name in taken if taken.count(name) > 1}):
            yield f"two models are named {name!r}; give each of the lora_modules a name of its own"

    def gpus_among(self, num_present: int) -> int:
        if self.num_gpus is not None:
            return self.num_gpus
        if self.stage_cores or not num_present:
            return 0
        # One replica's spare GPUs could leave no node with room for another's shards.
        if self.tensor_parallel_size > 1 and self.max_replicas > 1:
            return min(self._share_of(num_present), self.num_stages * self.tensor_parallel_size)
        return self._share_of(num_present)

    def nodes_among(self, num_present: int) -> int:
        return self.num_nodes or (1 if self.stage_cores else self._share_of(num_present))

    def _share_of(self, count: int) -> int:
        return max(1, count // self.max_replicas)

    @property
    def max_replicas(self) -> int:
        return int((self.autoscaling_config or {}).get("max_replicas") or self.num_replicas or 1)

    @property
    def listens_on_loopback(self) -> bool:
        with suppress(ValueError):
            return ip_address(self.host).is_loopback
        return self.host == "localhost"

    @property
    def max_open_requests(self) -> int:
        return self.max_num_seqs + self.max_waiting_requests

    @property
    def target_name(self) -> str:
        return self.model or DEFAULT_MODEL

    @property
    def api_name(self) -> str:
        return self.api_names[0]

    @property
    def api_names(self) -> list[str]:
        names = self.served_model_name or self.target_name
        return [names] if isinstance(names, str) else list(dict.fromkeys(names))

    @property
    def num_stages(self) -> int:
        if each := self.stage_layers or self.stage_cores:
            return len(each)
        return self.pipeline_parallel_size or (1 if self.model else 2)

    @property
    def image_settings(self) -> dict[str, Any]:
        return self.mm_processor_kwargs if self.model else ONE_TILE | self.mm_processor_kwargs

    @property
    def drafter_name(self) -> str | None:
        return self.drafter or self.speculative_config.model

    @property
    def draft_length(self) -> int | None:
        if self.num_speculative_tokens is None:
            return self.speculative_config.num_speculative_tokens
        return self.num_speculative_tokens


_SWITCHES = {name for name, field in Settings.model_fields.items() if field.annotation is bool}


def is_setting(key: str) -> bool:
    """Whether `Settings.parse` knows this key, which may be dotted or one of vLLM's flags."""
    name = key.partition(".")[0]
    return name in Settings.model_fields or name in VLLM_FLAGS
