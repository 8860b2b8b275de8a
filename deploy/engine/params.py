"""Resolves a request's sampling parameters against the checkpoint's defaults."""

import hashlib
import logging
import secrets
from collections.abc import Iterable

from pydantic import ValidationError

from eyrie.cluster.errors import RequestError, describe_invalid
from eyrie.cluster.messages import LogitsParams, SamplingParams
from eyrie.cluster.setting_groups import GenerationDefaults
from eyrie.deploy.engine.request import GenerationParams
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.target import Target

logger = logging.getLogger(__name__)

_CONFIG = "generation_config.json"


def read_defaults(checkpoint: Checkpoint, override: GenerationDefaults) -> GenerationDefaults:
    config = checkpoint.read_json(_CONFIG) if checkpoint.has(_CONFIG) else {}
    if config.get("do_sample") is False:
        config = config | {"temperature": 0}
    values = {}
    for name in GenerationDefaults.model_fields:
        if config.get(name) is None:
            continue
        try:
            values[name] = getattr(GenerationDefaults.model_validate({name: config[name]}), name)
        except ValidationError as error:
            logger.warning("Not using %s's %s", _CONFIG, describe_invalid(error))
    return GenerationDefaults(**values | override.model_dump(exclude_unset=True))


class ResolvedParams:
    """The parameters that all of one request's choices have in common."""

    def __init__(
        self,
        params: GenerationParams,
        defaults: GenerationDefaults,
        target: Target,
        eos_token_ids: Iterable[int],
    ) -> None:
        check_token_ids(params.logit_bias, target, "logit_bias")
        check_token_ids(params.stop_token_ids, target, "stop_token_ids")
        names = GenerationDefaults.model_fields
        given = {k: v for k, v in vars(params).items() if k in names and v is not None}
        self._params, self._values = params, defaults.model_copy(update=given)
        eos_ids = () if params.ignore_eos else eos_token_ids
        self.stop_token_ids = frozenset([*eos_ids, *params.stop_token_ids])

    def max_tokens(self, room: int) -> int:
        """`room` is what the context has left. A completion that fills it ends with "length"."""
        params = self._params
        if params.max_tokens == 0:
            return 1  # a request ends with a token, which is then dropped
        wanted = params.max_tokens or max(self._values.max_new_tokens or room, params.min_tokens)
        if params.min_tokens > (limit := min(wanted, room)):
            message = f"min_tokens is {params.min_tokens}, but the completion may have only {limit}"
            raise RequestError(message, param="min_tokens")
        return limit

    def sampling(self, choice: int) -> SamplingParams:
        values = self._values
        return SamplingParams(
            values.temperature,
            values.top_p or 1,
            max(values.top_k, 0) if values.top_p else 1,  # the likeliest token is always kept
            _seed_of(self._params.seed, choice),
            values.min_p,
            self._params.num_top_logprobs,
        )

    def logits_params(self, num_prompt_tokens: int) -> LogitsParams:
        params = self._params
        return LogitsParams(
            bias=params.logit_bias,
            banned_token_ids=sorted(self.stop_token_ids) if params.min_tokens else [],
            banned_until=num_prompt_tokens + params.min_tokens if params.min_tokens else 0,
            repetition_penalty=self._values.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
        )


def check_token_ids(token_ids: Iterable[int], target: Target, param: str) -> None:
    """An id that the model lacks would fail a whole batch, and the stage with it."""
    size = target.spec.vocab_size
    if not 0 <= min(token_ids, default=0) <= max(token_ids, default=0) < size:
        raise RequestError(f"{param} has a token id outside 0 to {size - 1}", param=param)


def _seed_of(seed: int | None, choice: int) -> int:
    """The choice is hashed in.

    With a sum, one seed's second choice would be the next seed's first.
    """
    if seed is None:
        return secrets.randbits(64)
    if choice == 0:
        return seed
    return int.from_bytes(hashlib.sha256(b"%d %d" % (seed % 2**64, choice)).digest()[:8])
