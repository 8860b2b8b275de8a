"""The settings, in one model for the command's flags, the YAML file and `build_app`."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)

from eyrie.cluster.cores import parse_core_sets
from eyrie.cluster.errors import StartupError, describe_invalid, suggest
from eyrie.cluster.setting_values import (
    off_is,
    read_json,
    read_names,
    read_pairs,
    read_template,
    split_commas,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_URL = "http://127.0.0.1:8000"
ONE_TILE = {"size": {"longest_edge": 512}}
NO_DRAFTER = "none"
KEY_VARIABLE = "EYRIE_API_KEY"

TransportChoice = Literal["auto", "distributed", "socket"]
ToolCallFormat = Literal["auto", "hermes", "llama3_json", "pythonic", "mistral", "inkling"]
ReasoningFormat = Literal["auto", "none", "qwen3", "mistral", "inkling"]
UrlPolicy = Literal["off", "public", "all"]


_FromJson = BeforeValidator(read_json)
_Name = Annotated[str, Field(min_length=1)]
_CoreSets = Annotated[list[frozenset[int]], BeforeValidator(parse_core_sets), Field(min_length=1)]
_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_DraftLength = Annotated[int, Field(ge=0, le=16)]


def with_field_names(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Keys may be spelt as flags (`max-num-seqs`) or as fields. Of two spellings, the last wins."""
    return {str(key).replace("-", "_"): value for key, value in values.items()}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


# The last four only confirm a checkpoint's own method.
QuantizationChoice = Literal["int8", "fp8", "compressed-tensors", "modelopt", "awq", "gptq"]


def _without_kernel(name: object) -> object:
    """vLLM's names for a method may also name its kernel, as `awq_marlin` does."""
    return re.sub("^fbgemm_|_marlin$|_fp4$", "", name.lower()) if isinstance(name, str) else name


class SpeculativeConfig(_Strict):
    """vLLM's spelling of `drafter` and `num_speculative_tokens`."""

    model: _Name | None = None
    num_speculative_tokens: _DraftLength | None = None
    # "mtp" names the modules in the target's checkpoint. A drafter's own checkpoint gives its kind.
    method: Literal["eagle", "eagle3", "mtp"] | None = None
    draft_tensor_parallel_size: Literal[1] | None = None
    # Has no effect, since a drafter has its target's length.
    max_model_len: PositiveInt | None = None
    # Replaces the checkpoint's ids. Id k means the hidden states after k of the target's layers.
    eagle_aux_hidden_state_layer_ids: list[int] | None = Field(None, min_length=1)


class MultimodalLimits(_Strict):
    image: NonNegativeInt = 64
    video: int = Field(0, ge=0, le=0)  # vLLM's users write this to turn video off


class GenerationDefaults(_Strict):
    """Sampling values for requests that leave them out, under generation_config.json's names."""

    temperature: float = Field(1.0, ge=0, allow_inf_nan=False)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    max_new_tokens: PositiveInt | None = None


class Settings(_Strict):
    model: _Name | None = Field(
        None, description=f"a hub name or a folder (default: {DEFAULT_MODEL}, one tile per image)"
    )
    host: _Name = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8000, ge=1, le=65535, description="the port to listen on")
    pipeline_parallel_size: PositiveInt | None = Field(
        None, description="the number of stages (default: 2 without MODEL, else 1)"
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
    worker_resources: Annotated[dict[str, _Name], _FromJson] = Field(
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
    drafter: _Name | None = Field(
        None,
        description="an Eagle-3 or EAGLE checkpoint, by hub name or folder, or 'none' "
        "(default: the bundled drafter, if it was trained for MODEL)",
    )
    num_speculative_tokens: _DraftLength | None = Field(
        None,
        description="draft tokens per step; 0 turns the drafter off "
        "(default: chosen for each step from measured speed, up to 7)",
    )
    prompt_lookup: bool = Field(
        True, description="where the text repeats itself, draft by copying in place of the drafter"
    )
    speculative_config: Annotated[SpeculativeConfig, _FromJson] = Field(
        SpeculativeConfig(), description="--drafter and its draft length in vLLM's JSON"
    )
    max_model_len: int | None = Field(
        None,
        ge=2,
        description="the most tokens in a prompt and its completion "
        "(default: the model's limit, or what the KV cache holds if that is less)",
    )
    max_num_seqs: PositiveInt = Field(64, description="the most requests that run at once")
    max_waiting_requests: NonNegativeInt = Field(
        1024, description="the most requests that queue beyond those; the next gets a 429"
    )
    request_memory_bytes: PositiveInt = Field(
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
    max_num_batched_tokens: PositiveInt | None = Field(
        None, description="the most tokens in one step (default: 256, or 2048 on GPUs)"
    )
    mm_processor_kwargs: Annotated[dict[str, Any], _FromJson] = Field(
        {}, description="JSON settings for the model's image processor"
    )
    limit_mm_per_prompt: Annotated[MultimodalLimits, BeforeValidator(read_pairs)] = Field(
        MultimodalLimits(), description="the most images in a request (default: image=64)"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto",
        description="auto, float32, bfloat16 or float16; auto is bfloat16 on GPUs, and on the CPU "
        "keeps 16-bit weights in 16 bits and sums in float32",
    )
    quantization: Annotated[QuantizationChoice | None, BeforeValidator(_without_kernel)] = Field(
        None,
        description="int8 (for CPUs) or fp8 (for GPUs) quantises 16-bit weights as they load; "
        "a quantised checkpoint needs no flag",
    )
    kv_cache_memory_bytes: PositiveInt | None = Field(
        None,
        description="KV memory on each device, shared by the workers on it "
        "(default: by the model and the free memory; on GPUs what --gpu-memory-utilization leaves)",
    )
    enable_prefix_caching: bool = Field(
        True, description="reuse the KV of a prompt's start that an earlier request computed"
    )
    encoder_cache_memory_bytes: PositiveInt | None = Field(
        None,
        description="memory for the embeddings of recent images "
        "(default: by the model and the free memory; 1 GiB on GPUs)",
    )
    served_model_name: _Name | None = Field(
        None, description="the model's name in the API (default: MODEL)"
    )
    chat_template: Annotated[str | None, BeforeValidator(read_template)] = Field(
        None, description="a Jinja file, or its text, in place of the model's chat template"
    )
    override_generation_config: Annotated[GenerationDefaults, _FromJson] = Field(
        GenerationDefaults(),
        description='JSON that replaces the model\'s sampling defaults: {"temperature": 0.7}',
    )
    tool_call_parser: ToolCallFormat = Field(
        "auto",
        description="how the model writes tool calls: hermes (Qwen), llama3_json, pythonic, "
        "mistral or inkling; auto goes by the chat template",
    )
    reasoning_parser: Annotated[ReasoningFormat, off_is("none")] = Field(
        "auto",
        description="how the model writes reasoning: qwen3, mistral or inkling; auto goes by the "
        "chat template; none leaves it in the content",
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
    allowed_origins: Annotated[list[_Name], BeforeValidator(read_names)] = Field(
        [],
        description='sites whose pages may call the API, as JSON: ["https://app.example"] or ["*"]',
    )
    allowed_hosts: Annotated[list[_Name], BeforeValidator(read_names)] = Field(
        [], description="domain names by which a server without a key may be reached, or *"
    )
    ray_address: _Name | None = Field(
        None, description="a running Ray cluster to deploy on (default: for serve, a private one)"
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        fields = with_field_names(values)
        if fields.get("api_key") is None:
            fields["api_key"] = os.environ.get(KEY_VARIABLE)
            if fields["api_key"] == "":  # a secret that failed to arrive must not open the server
                raise StartupError(f"{KEY_VARIABLE} is empty; give it a key, or unset it")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            reason = describe_invalid(error) + cls._suggest_name(error)
            raise StartupError(f"invalid setting: {reason}") from None

    @classmethod
    def _suggest_name(cls, error: ValidationError) -> str:
        fault = error.errors()[0]
        if fault["type"] != "extra_forbidden":
            return ""
        *outer, name = map(str, fault["loc"])
        holder: Any = cls.model_fields[outer[0]].annotation if outer else cls
        return suggest(name, holder.model_fields)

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
    def _check_spellings_agree(self) -> Self:
        nested = self.speculative_config
        for name, *values in (
            ("drafter", self.drafter, nested.model),
            ("num_speculative_tokens", self.num_speculative_tokens, nested.num_speculative_tokens),
        ):
            if None not in values and values[0] != values[1]:
                raise ValueError(f"{name} is {values[0]}, but speculative_config has {values[1]}")
        lists = {"stage_layers": self.stage_layers, "stage_cores": self.stage_cores}
        claims = [
            (len(each), f"{name} names {len(each)} stages") for name, each in lists.items() if each
        ]
        if size := self.pipeline_parallel_size:
            claims.insert(0, (size, f"pipeline_parallel_size is {size}"))
        for (count, claim), (other_count, other_claim) in pairwise(claims):
            if count != other_count:
                raise ValueError(f"{claim}, but {other_claim}")
        return self

    @model_validator(mode="after")
    def _check_alternatives(self) -> Self:
        if self.num_replicas and self.autoscaling_config is not None:
            raise ValueError("give num_replicas or autoscaling_config, and not both")
        if self.stage_cores and self.num_gpus:
            raise ValueError(f"stage_cores is for the CPU, but num_gpus is {self.num_gpus}")
        return self

    def gpus_among(self, num_present: int) -> int:
        if self.num_gpus is not None:
            return self.num_gpus
        return 0 if self.stage_cores or not num_present else self._share_of(num_present)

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
        return self.served_model_name or self.target_name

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
