"""Measures how fast a reply came, and reports it in one line."""

import time

from eyrie.deploy.cli.chat.connection import Chunk


class SpeedMeter:
    def __init__(self) -> None:
        self._asked = time.monotonic()
        self._arrivals: list[float] = []
        self._counts = Chunk()
        self._is_cut_short = False

    def observe(self, chunk: Chunk) -> None:
        if chunk.text or chunk.reasoning:
            self._arrivals.append(time.monotonic())
        if chunk.num_tokens:
            self._counts = chunk
        self._is_cut_short |= chunk.is_cut_short

    def __str__(self) -> str:
        num_tokens = self._counts.num_tokens
        facts = [f"{num_tokens} token{'s' * (num_tokens != 1)}"]
        if self._arrivals:
            facts.append(f"the first in {self._arrivals[0] - self._asked:.2f} s")
        # The first token comes from the prefill. A later step gives one, and its accepted drafts.
        if (num_later := num_tokens - 1) > 0:
            if len(self._arrivals) > 1 and (seconds := self._arrivals[-1] - self._arrivals[0]):
                facts.append(f"{num_later / seconds:.1f} tokens/s")
            num_steps = max(1, num_later - self._counts.num_accepted_drafts)
            facts.append(f"acceptance length {num_later / num_steps:.2f}")
        if self._is_cut_short:
            facts.append("cut short by the limit on tokens")
        return ", ".join(facts)
