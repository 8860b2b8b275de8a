"""Running totals of what the scheduler has done."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Counters:
    prompt_tokens: int = 0
    generation_tokens: int = 0
    decode_steps: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_by_position: Counter[int] = field(default_factory=Counter)
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    encoder_cache_hits: int = 0
    encoder_cache_misses: int = 0
    preemptions: int = 0
