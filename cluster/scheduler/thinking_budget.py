"""Counts the tokens of a request's reasoning, and ends it when its budget is spent."""

from itertools import takewhile

from eyrie.cluster.engine_messages import ThinkingBudget

# A bias, and not a mask, so that a grammar can still finish a character first.
_FORCING_BIAS = 10_000.0


class ThinkingCounter:
    def __init__(self, budget: ThinkingBudget) -> None:
        self._budget, self._is_thinking = budget, budget.has_begun
        self._num_left = budget.num_tokens

    @property
    def bias(self) -> dict[int, float]:
        is_spent = self._is_thinking and self._num_left <= 0
        return {self._budget.end_id: _FORCING_BIAS} if is_spent else {}

    def limit(self, drafts: list[int]) -> list[int]:
        """A step yields one token more than its drafts, and must not pass the budget."""
        if self._is_thinking:
            return drafts[: max(self._num_left - 1, 0)]
        return list(takewhile(lambda draft: draft != self._budget.start_id, drafts))

    def advance(self, token_ids: list[int]) -> None:
        for token_id in token_ids:
            if not self._is_thinking:
                self._is_thinking = token_id == self._budget.start_id
            elif token_id == self._budget.end_id:
                self._is_thinking = False
            else:
                self._num_left -= 1
