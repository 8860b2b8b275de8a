"""Measures a drafter's acceptance length by replaying greedy completions step by step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from eyrie.cluster.scheduler.ngram import NgramProposer
from eyrie.models.sampling import accept

NUM_DRAFTS = 3


@dataclass
class Acceptance:
    prompt_lookup: bool
    num_completions: int = 0
    num_steps: int = 0
    num_tokens: int = 0  # excluding each completion's first, as in `/metrics`
    num_accepted: list[int] = field(default_factory=lambda: [0] * NUM_DRAFTS)  # by position

    def replay(
        self, token_ids: list[int], num_prompt_tokens: int, proposals: Sequence[list[int]]
    ) -> None:
        """`proposals[n]` are the drafts after token n of the completion."""
        self.num_completions += 1
        known, proposer = num_prompt_tokens + 1, NgramProposer()
        while known < len(token_ids):
            following = token_ids[known : known + NUM_DRAFTS + 1]
            drafts = proposals[known - num_prompt_tokens - 1]
            if self.prompt_lookup and (match := proposer.update(token_ids[:known])):
                drafts = match.copy(token_ids[:known], NUM_DRAFTS)
            accepted = accept(drafts[: len(following) - 1], following)
            for position in range(len(accepted) - 1):
                self.num_accepted[position] += 1
            self.num_steps += 1
            self.num_tokens += len(accepted)
            known += len(accepted)

    @property
    def mean_acceptance_length(self) -> float:
        return self.num_tokens / self.num_steps
