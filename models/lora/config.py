"""PEFT's adapter_config.json.

Which modules are adapted is read from the tensors, so `target_modules` and its like are not needed.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, Self, TypeVar

from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from eyrie.models.errors import CheckpointError

CONFIG_FILE = "adapter_config.json"
MERGE_ADVICE = "merge it into its base model with PEFT's merge_and_unload(), and serve the result"
# Each changes what an adapter computes in a way that its tensors' names need not show.
_UNSUPPORTED_OPTIONS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "use_bdlora",
    "use_qalora",
)
# The others, such as PiSSA and LoftQ, also change the base model's weights.
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")

_Value = TypeVar("_Value")


class LoraConfig(BaseModel):
    base_model_name_or_path: str = ""
    revision: str | None = None  # of the base model
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    rank_pattern: dict[re.Pattern[str], PositiveInt] = {}
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] = {}
    use_rslora: bool = False
    use_dora: bool = False

    @classmethod
    def parse(cls, raw: Mapping[str, Any]) -> Self:
        _refuse_unsupported(raw)
        given = {name: value for name, value in raw.items() if value is not None}
        for name in "rank_pattern", "alpha_pattern":
            if isinstance(by_key := given.get(name), dict):  # a key matches the end of a name
                given[name] = {rf"(.*\.)?({key})$": value for key, value in by_key.items()}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
            raise CheckpointError(f"{fault['loc'][0]} in {CONFIG_FILE}: {fault['msg']}") from None

    def rank_of(self, module: str) -> int:
        return _look_up(module, self.rank_pattern, self.r)

    def scale_of(self, module: str) -> float:
        rank, alpha = self.rank_of(module), _look_up(module, self.alpha_pattern, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _look_up(module: str, patterns: Mapping[re.Pattern[str], _Value], default: _Value) -> _Value:
    return next((value for pattern, value in patterns.items() if pattern.match(module)), default)


def _refuse_unsupported(raw: Mapping[str, Any]) -> None:
    if (kind := raw.get("peft_type")) != "LORA":
        raise CheckpointError(
            f"its peft_type is {kind!r:.64}, but only 'LORA' is supported; {MERGE_ADVICE}"
        )
    for name in _UNSUPPORTED_OPTIONS:
        if raw.get(name):
            raise CheckpointError(f"{name} is not supported; {MERGE_ADVICE}")
    if raw.get("target_parameters"):  # PEFT sets it by itself, for targets that match experts
        raise CheckpointError(
            f"LoRA on routed experts (target_parameters) is not supported; {MERGE_ADVICE}"
        )
    if str(init := raw.get("init_lora_weights") or False).lower() not in _PLAIN_INITS:
        raise CheckpointError(
            f"init_lora_weights is {init!r:.64}, so it was trained on changed base weights; "
            f"{MERGE_ADVICE}"
        )
