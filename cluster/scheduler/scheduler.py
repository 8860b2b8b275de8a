"""Decides what every worker does next. A synchronous state machine: `schedule`, then `apply`.

There is one kind of step. It closes the gap between a request's known and computed tokens, as far
as the token budget allows; prefill chunks, plain decoding and verification are all such rows.
"""

import time
from collections import deque
from dataclasses import dataclass
from itertools import count

from eyrie.cluster.errors import EyrieError, RequestError
from eyrie.cluster.messages import (
    Command,
    DraftOutput,
    ImageEncoded,
    Result,
    SamplerOutput,
    ScheduledSeq,
)
from eyrie.cluster.scheduler.batch import InFlightBatch
from eyrie.cluster.scheduler.draft_length import DraftLengthController
from eyrie.cluster.scheduler.encoder_cache import EncoderCacheManager
from eyrie.cluster.scheduler.kv_cache import KVCacheManager
from eyrie.cluster.scheduler.request import FinishReason, Request
from eyrie.cluster.scheduler.stats import SchedulerStats

_FULL_FLIGHT = 16  # requests; with fewer, a step is bound by reading the weights


@dataclass(frozen=True)
class SchedulerConfig:
    num_pages: int
    page_size: int
    encoder_cache_bytes: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_speculative_tokens: int = 0
    adaptive_draft_length: bool = False  # then `num_speculative_tokens` is only the most
    enable_prefix_caching: bool = True
    num_encoders: int = 1
    prompt_lookup: bool = True  # where text repeats itself, a copy replaces the drafter's proposal

    @property
    def max_request_tokens(self) -> int:
        """The longest request that the pool holds, with room for the drafter to run ahead."""
        return self.num_pages * self.page_size - self.num_speculative_tokens


@dataclass(frozen=True)
class Update:
    """News for whoever waits on a request."""

    request_id: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    error: EyrieError | None = None

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.error)


class Scheduler:
    def __init__(
        self,
        scheduler_config: SchedulerConfig,
        *,
        num_devices: int = 1,
        has_drafter: bool = False,
        drafter_takes_images: bool = False,
    ) -> None:
        self.scheduler_config = scheduler_config
        self.kv_cache, self.encoder_cache = _open_ledgers(scheduler_config)
        self.stats = SchedulerStats()
        self.draft_length_controller = (
            DraftLengthController(scheduler_config.num_speculative_tokens, num_devices)
            if scheduler_config.adaptive_draft_length
            else None
        )
        self.waiting: deque[Request] = deque()  # these hold nothing
        self.running: list[Request] = []  # oldest first
        self._flights: dict[int, InFlightBatch] = {}  # oldest first
        self._batch_ids = count()
        self.num_devices = num_devices
        self._has_drafter = has_drafter
        self._drafter_takes_images = drafter_takes_images

    def check(self, request: Request) -> None:
        """Refuse a request that could not run even alone, as it would block the queue for ever."""
        length = request.num_prompt_tokens + request.max_tokens
        if length > self.scheduler_config.max_request_tokens:
            raise RequestError(
                f"the request needs {length} tokens of KV cache, which holds "
                f"{self.scheduler_config.max_request_tokens}; shorten it or raise --kv-cache-memory-bytes"
            )
        for image in request.images:
            if image.num_bytes > self.encoder_cache.capacity_bytes:
                raise RequestError(
                    f"an image needs {image.num_bytes} bytes of encoder cache, which holds "
                    f"{self.encoder_cache.capacity_bytes}; raise --encoder-cache-memory-bytes"
                )

    def add(self, request: Request) -> None:
        self.check(request)
        self.waiting.append(request)

    def finish(self, request: Request) -> None:
        """End a request, whatever its state. What it holds is freed once no batch names it."""
        if request.is_finished:
            return
        request.is_finished = True
        if request not in self.running:
            self.waiting.remove(request)
        elif request.num_flights == 0:
            self._release(request)

    def schedule(self) -> list[Command]:
        """Everything that can be started now. Call it after any other method."""
        if cleared := self._find_cleared_suspect():
            if cleared.num_flights:
                return []
            self._release(cleared)
            self.waiting.insert(sum(other.is_suspect for other in self.waiting), cleared)
        self._admit()
        self._pin_images()
        commands = self.encoder_cache.take_commands()
        while self._has_room_for_flight() and (flight := self._fill_flight()).seqs:
            batch_id = next(self._batch_ids)
            self._flights[batch_id] = flight
            commands += flight.commands(batch_id)
        return commands

    def apply(self, result: Result) -> list[Update]:
        updates = []
        match result:
            case ImageEncoded():
                updates = self._settle_image(result)
            case SamplerOutput():
                updates = self._commit(self._flights[result.batch_id], result)
            case DraftOutput():
                self._flights[result.batch_id].proposals = result.token_ids
        for batch_id, flight in list(self._flights.items()):
            if flight.can_return:
                self._take_back(flight)
            if flight.has_returned and (flight.proposals is not None or not self._has_drafter):
                self._land(self._flights.pop(batch_id))
        return updates

    # Losing workers

    def reset(self) -> list[Update]:
        """The workers have lost everything. Each request waits again, with the tokens it has.

        One that is in hand at two losses is a suspect, and runs alone. At a third, it fails.
        """
        updates = []
        for request in self.running:
            if request.num_flights or any(map(self.encoder_cache.is_encoding, request.pinned)):
                if request.is_suspect and not request.is_finished:
                    request.is_finished = True
                    error = EyrieError("a worker was lost each time that this request ran")
                    updates.append(Update(request.id, [], error=error))
                request.note_loss()
            request.start_over()
        unfinished = [r for r in (*self.running, *self.waiting) if not r.is_finished]
        self.waiting = deque(sorted(unfinished, key=lambda request: not request.is_suspect))
        self.running, self._flights = [], {}
        self.kv_cache, self.encoder_cache = _open_ledgers(self.scheduler_config)
        return updates

    def _find_cleared_suspect(self) -> Request | None:
        """While suspects wait, only one request runs. Once cleared, it must make way for them."""
        if not (self.running and self.waiting and self.waiting[0].is_suspect):
            return None
        (request,) = self.running
        return None if request.is_suspect else request

    # Starting work

    def _admit(self) -> None:
        """Start waiting requests in order, each with pages for all of its known tokens.

        Prefill then never waits for a page while it holds an image, so the two ledgers cannot
        deadlock. A spare page for each running request keeps newcomers from being preempted at
        once. One whose prefix is being computed for another waits for that, and keeps its place.
        """
        place = 0
        while (
            place < len(self.waiting)
            and len(self.running) + place < self.scheduler_config.max_num_seqs
        ):
            if self.running and self.running[0].is_suspect:
                return
            request = self.waiting[place]
            if (
                request.is_suspect and self.encoder_cache.is_busy
            ):  # with another's, which may be to blame
                return
            if self.kv_cache.is_about_to_gain(request, self.running):
                place += 1
                continue
            num_slots = len(request.token_ids) + self.scheduler_config.num_speculative_tokens
            num_cached = self.kv_cache.admit(request, num_slots, spare_pages=len(self.running))
            if num_cached is None:
                return
            del self.waiting[place]
            self.running.append(request)
            request.num_scheduled = num_cached
            request.unpinned = deque(i for i in request.images if i.positions[-1] >= num_cached)
            request.started_at = request.started_at or time.monotonic()
            if request.num_output_tokens == 0:
                request.num_cached_tokens = num_cached
                self.stats.prefix_cache_queries += request.num_prompt_tokens
                self.stats.prefix_cache_hits += num_cached
                self.stats.encoder_cache_hits += len(request.images) - len(request.unpinned)

    def _pin_images(self) -> None:
        """Pin strictly in order: whoever holds a pin can then use it, and nobody is starved."""
        for request in self.running:
            while request.unpinned and not request.is_finished:
                is_hit = request.unpinned[0] in self.encoder_cache
                if not self.encoder_cache.pin(request.unpinned[0]):
                    return
                request.pinned.append(request.unpinned.popleft())
                self.stats.encoder_cache_hits += is_hit
                self.stats.encoder_cache_misses += not is_hit

    @property
    def _max_flights(self) -> int:
        """Batches differ in length, so a device would often wait if none were queued for it."""
        has_spare = self.num_devices > 1 and len(self.running) // _FULL_FLIGHT > self.num_devices
        return self.num_devices + has_spare

    def _has_room_for_flight(self) -> bool:
        """The drafter may trail the stages by one round of batches."""
        num_out = sum(not flight.has_returned for flight in self._flights.values())
        return num_out < self._max_flights and len(self._flights) < 2 * self._max_flights

    def _fill_flight(self) -> InFlightBatch:
        """Decoding requests first, shared evenly among the flights; then prefill."""
        decoding = [request for request in self.running if request.is_decoding]
        prefilling = [request for request in self.running if not request.is_decoding]
        share = -(-len(decoding) // self._max_flights)
        budget = self.scheduler_config.max_num_batched_tokens
        can_prefill = any(r.can_step and r.num_scheduled < self._horizon(r) for r in prefilling)
        for_prefill = (budget + 2) // 4 if can_prefill else 0  # a quarter, but never all of it
        turn = [r for r in decoding if r.can_step][: min(share, budget - for_prefill)]
        draft_length = self._draft_length(len(turn), can_prefill)
        flight = InFlightBatch(self.encoder_cache, self._drafter_takes_images, draft_length)
        reserved = for_prefill + len(turn)  # drafts are only guesses: they get what is left
        for request in turn:
            reserved -= 1
            self._board(flight, request, budget - reserved - flight.num_tokens)
        if decoding:  # in this flight or behind it, they pause for as long as it takes
            budget = min(budget, flight.num_tokens + max(1, for_prefill, 2 * flight.num_tokens))
        for request in prefilling:
            self._board(flight, request, budget - flight.num_tokens)
        return flight

    def _draft_length(self, num_decoding: int, can_prefill: bool) -> int:
        """Beside prefill, steps are bound by arithmetic, and drafts get only an eighth of it."""
        if self.draft_length_controller is None:
            return self.scheduler_config.num_speculative_tokens
        budget, count = self.scheduler_config.max_num_batched_tokens, max(num_decoding, 1)
        room = budget // 8 if can_prefill else budget - count
        return self.draft_length_controller.choose(count, most=room // count)

    def _board(self, flight: InFlightBatch, request: Request, budget: int) -> None:
        # A request without pages has just been preempted by an older one.
        is_ready = request.can_step and request.pages
        if is_ready and (seq := self._next_seq(request, budget, flight.draft_length)):
            flight.add(request, seq)
            request.num_flights += 1
            request.num_scheduled = seq.end - seq.num_drafts
            request.is_sampling = seq.sampling is not None

    def _next_seq(self, request: Request, budget: int, draft_length: int) -> ScheduledSeq | None:
        start, known = request.num_scheduled, request.token_ids
        end = min(start + budget, self._horizon(request))
        if end <= start:
            return None
        if end < len(known):
            chunk, pages = known[start:end], request.pages[:]
            return ScheduledSeq(request.id, chunk, start, pages, known[end], grids=request.grids)

        # A step yields one token more than its drafts, and this step precedes the proposals'.
        drafts = request.drafts[: min(budget - (end - start), request.num_tokens_left - 1)]
        num_proposals = max(0, min(draft_length, request.num_tokens_left - 2))
        if not self._grow(request, end + len(drafts) + num_proposals):
            return None
        drafts, logits_params = (
            request.logits_state.steer(drafts) if request.logits_state else (drafts, None)
        )
        return ScheduledSeq(
            request.id,
            known[start:] + drafts,
            start,
            request.pages[:],
            sampling=request.sampling,
            num_drafts=len(drafts),
            num_proposals=num_proposals,
            grids=request.grids,
            logits_params=logits_params,
        )

    def _horizon(self, request: Request) -> int:
        """How far the request can be computed before it meets an image that is not ready."""
        missing = next((i for i in request.pinned if not self.encoder_cache.is_ready(i)), None)
        missing = missing or next(iter(request.unpinned), None)
        if missing is None:
            return len(request.token_ids)
        return missing.positions[0] - self._drafter_takes_images  # it reads one row ahead

    def _grow(self, request: Request, num_slots: int) -> bool:
        """Find pages, if need be by sending the youngest requests back to the queue."""
        while not self.kv_cache.grow(request, num_slots):
            youngest = self.running[-1]
            if youngest is request or youngest.num_flights > 0:
                return False
            self._release(youngest)
            self.waiting.appendleft(youngest)
            self.stats.preemptions += 1
        return True

    # Taking in results

    def _settle_image(self, result: ImageEncoded) -> list[Update]:
        self.encoder_cache.settle(result)
        if result.error is None:
            return []
        error = EyrieError(f"an image could not be encoded: {result.error}")
        failed = [r for r in self.running if any(i.digest == result.digest for i in r.pinned)]
        failed += [r for r in self.waiting if any(i.digest == result.digest for i in r.images)]
        for request in failed:
            request.pinned = deque(i for i in request.pinned if i.digest != result.digest)
            self.finish(request)
        return [Update(request.id, [], error=error) for request in failed]

    def _commit(self, flight: InFlightBatch, sampler_output: SamplerOutput) -> list[Update]:
        flight.has_verdict = True
        if self.draft_length_controller:
            self.draft_length_controller.observe(flight, sampler_output.token_ids)
        updates = []
        for index, (request, seq) in enumerate(zip(flight.requests, flight.seqs, strict=True)):
            if request.is_finished or not (run := sampler_output.token_ids[index]):
                continue
            try:
                kept, reason = request.commit(
                    run, seq.num_drafts, sampler_output.logprobs.get(index, ())
                )
            except EyrieError as error:
                updates.append(Update(request.id, [], error=error))
            else:
                self.stats.count_step(request, seq.num_drafts, len(kept))
                updates.append(Update(request.id, kept, reason))
            if updates[-1].is_last:
                self.finish(request)
        return updates

    def _take_back(self, flight: InFlightBatch) -> None:
        flight.has_returned = True
        for index, (request, seq) in enumerate(zip(flight.requests, flight.seqs, strict=True)):
            num_computed = seq.end
            if seq.sampling is not None:
                # Rejected drafts need no undoing: their slots are written again.
                num_computed = request.num_scheduled = len(request.token_ids) - 1
                request.is_sampling = False
                request.drafts = flight.proposals[index] if flight.proposals else []
                if request.drafts and self.scheduler_config.prompt_lookup:
                    copied = request.echo.drafts(request.token_ids, seq.num_proposals)
                    request.drafts = copied or request.drafts
            flight.num_computed.append(num_computed)

    def _land(self, flight: InFlightBatch) -> None:
        """Every worker is done with the batch, so what it wrote can be shared or freed."""
        for request, num_computed in zip(flight.requests, flight.num_computed, strict=True):
            request.num_flights -= 1
            self.kv_cache.publish(request, num_computed)
            while request.pinned and request.pinned[0].positions[-1] < num_computed:
                self.encoder_cache.unpin(request.pinned.popleft())
            if request.is_finished and request.num_flights == 0:
                self._release(request)

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        self.kv_cache.release(request)
        while request.pinned:
            self.encoder_cache.unpin(request.pinned.popleft())


def _open_ledgers(scheduler_config: SchedulerConfig) -> tuple[KVCacheManager, EncoderCacheManager]:
    pages = KVCacheManager(
        scheduler_config.num_pages,
        scheduler_config.page_size,
        enable_prefix_caching=scheduler_config.enable_prefix_caching,
    )
    return pages, EncoderCacheManager(
        scheduler_config.encoder_cache_bytes, scheduler_config.num_encoders
    )
