"""One request's counts and timings, from its arrival."""

import time
import uuid
from collections.abc import Sequence

from eyrie.cluster.engine_messages import NewRequest, RequestOutput, Scheduled


class RequestStats:
    def __init__(self, route: str = "", x_request_id: str = "") -> None:
        self.id, self.route, self.x_request_id = uuid.uuid4().hex, route, x_request_id
        self.is_logged = False
        self._choices: Sequence[NewRequest] = ()
        self.scheduled: Scheduled | None = None  # of the first choice
        self._arrived_at = self._admitted_at = self._first_at = self._last_at = time.monotonic()
        self._num_tokens = self._num_first_tokens = 0
        self._queue_s: float | None = None
        self._encoder_s = 0.0

    @property
    def age(self) -> float:
        return time.monotonic() - self._arrived_at

    def record_admission(self, choices: Sequence[NewRequest]) -> None:
        self._choices, self._admitted_at = choices, time.monotonic()

    def record_waits(self, output: RequestOutput) -> None:
        """The waits are those of the choice that starts first, and of the first with a token."""
        if output.scheduled and self._queue_s is None:
            self._queue_s = output.scheduled.queue_time_s
        if not self._num_first_tokens:
            self._encoder_s = output.encoder_wait_s

    def record_tokens(self, num_tokens_so_far: int) -> None:
        self._num_tokens, self._last_at = num_tokens_so_far, time.monotonic()
        if not self._num_first_tokens:
            self._num_first_tokens, self._first_at = self._num_tokens, self._last_at

    def counts(self) -> dict[str, int]:
        """The counts for its first prompt, and the completion tokens of all its choices."""
        if not self._choices:
            return {}
        first = self._choices[0]
        num_scaled = sum(image.is_scaled_down for image in first.images)
        return {
            "images": len(first.images),
            **({"images_scaled_down": num_scaled} if num_scaled else {}),
            "prompt_tokens": len(first.token_ids),
            "cached_tokens": self.scheduled.num_cached_tokens if self.scheduled else 0,
            "completion_tokens": self._num_tokens,
        }

    def seconds(self) -> dict[str, float]:
        """The stages that the request has reached. Those before `first_token` add up to it."""
        now, seconds = time.monotonic(), {}
        if self._choices:
            seconds["admission"] = self._admitted_at - self._arrived_at
            seconds["queue"] = now - self._admitted_at if self._queue_s is None else self._queue_s
        if self._num_first_tokens:
            first_token_s = self._first_at - self._arrived_at
            seconds["encoder"] = self._encoder_s
            seconds["prefill"] = first_token_s - sum(seconds.values())
            seconds["first_token"] = first_token_s
        if num_later := (self._num_tokens - self._num_first_tokens) / (len(self._choices) or 1):
            seconds["each_token"] = (self._last_at - self._first_at) / num_later
        return seconds | {"total": now - self._arrived_at}
