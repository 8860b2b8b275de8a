"""One request's state for logits processing: its token counts for penalties, and its grammar.

It changes only with committed tokens, so rejected drafts and preemption leave nothing to undo.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import Protocol, Self

from msgspec.structs import replace

from eyrie.cluster.engine_messages import ThinkingBudget
from eyrie.cluster.messages import LogitsParams
from eyrie.cluster.scheduler.thinking_budget import ThinkingCounter


class GrammarMatcher(Protocol):
    """A grammar's state after the tokens that have been generated so far."""

    def copy(self) -> Self: ...

    def look_ahead(self, drafts: Sequence[int]) -> tuple[list[int], list[bytes]]:
        """Returns the drafts that the grammar allows, and a mask before each and after the last."""

    def advance(self, token_ids: list[int]) -> None:
        """Raises `EyrieError` if the grammar cannot be followed any further."""


class LogitsState:
    def __init__(
        self,
        base_params: LogitsParams,
        prompt: Iterable[int],
        grammar: GrammarMatcher | None = None,
        thinking_budget: ThinkingBudget | None = None,
    ) -> None:
        """`base_params` has the fields that stay the same in every step."""
        self._base_params, self._grammar = base_params, grammar
        self._thinking = ThinkingCounter(thinking_budget) if thinking_budget else None
        self._counts = dict.fromkeys(prompt if base_params.repetition_penalty != 1 else (), 0)

    def prepare_step(self, drafts: list[int]) -> tuple[list[int], LogitsParams]:
        """Returns the drafts that are worth verifying, and the `LogitsParams` for the next step."""
        logits_params = self._base_params
        if logits_params.has_penalties:
            seen_ids, counts = array("i", self._counts), array("i", self._counts.values())
            logits_params = replace(
                logits_params, seen_ids=seen_ids.tobytes(), counts=counts.tobytes()
            )
        if self._grammar:
            drafts, masks = self._grammar.look_ahead(drafts)
            logits_params = replace(logits_params, masks=masks)
        if self._thinking:  # after the grammar, which may replace a draft
            drafts = self._thinking.limit(drafts)
            logits_params = replace(
                logits_params,
                bias=logits_params.bias | self._thinking.bias,
                masks=logits_params.masks[: len(drafts) + 1],
            )
        return drafts, logits_params

    def advance(self, token_ids: list[int]) -> None:
        if self._grammar:
            self._grammar.advance(token_ids)
        if self._thinking:
            self._thinking.advance(token_ids)
        for token_id in token_ids:
            self._counts[token_id] = self._counts.get(token_id, 0) + 1
