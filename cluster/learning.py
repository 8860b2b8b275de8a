"""What the learner reports about a drafter that learns while it serves."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Promotion:
    """A candidate replaced the served drafter. Both were measured on requests new to them."""

    version: int  # the number of promotions so far, counting those of earlier starts
    time: float  # since the epoch
    num_requests: int
    served_length: float  # mean acceptance lengths, with three drafts and no prompt lookup
    candidate_length: float


@dataclass(frozen=True)
class LearnerStatus:
    pid: int | None = None
    version: int = 0
    promotions: tuple[Promotion, ...] = ()  # the latest since the learner started
    num_rejections: int = 0
    num_examples: int = 0
    buffer_bytes: int = 0
    num_trained_tokens: int = 0
    has_work: bool = False
    error: str | None = None  # why it is not running, or could not store its drafter
