"""Decides what every worker does next. It is a synchronous state machine: `schedule`, then `apply`.

There is one kind of step. It closes the gap between a request's known and computed tokens, as far
as the token budget allows. Prefill chunks, plain decoding and verification are all such steps.
"""

import time
from bisect import insort, insort_left
from collections import deque
from itertools import count, takewhile
from operator import attrgetter

from eyrie.cluster.engine_messages import Failure, RequestOutput, Scheduled
from eyrie.cluster.errors import EyrieError
from eyrie.cluster.messages import (
    Command,
    DraftOutput,
    ImageEncoded,
    Result,
    SamplerOutput,
    ScheduledSeq,
)
from eyrie.cluster.scheduler.batch import InFlightBatch
from eyrie.cluster.scheduler.config import SchedulerConfig
from eyrie.cluster.scheduler.copy_length import CopyLengthController
from eyrie.cluster.scheduler.draft_length import DraftLengthController
from eyrie.cluster.scheduler.encoder_cache import EncoderCacheManager
from eyrie.cluster.scheduler.hybrid_cache import HybridCacheManager
from eyrie.cluster.scheduler.kv_cache import KVCacheManager
from eyrie.cluster.scheduler.request import Request
from eyrie.cluster.scheduler.stats import SchedulerStats

_FULL_BATCH = 16  # requests; with fewer, a step is bound by reading the weights
_QUEUE_ORDER = attrgetter("queue_order")


class Scheduler:
    def __init__(
        self,
        config: SchedulerConfig,
        *,
        num_devices: int = 1,
        has_drafter: bool = False,
        drafter_takes_images: bool = False,
    ) -> None:
        self.config, self.num_devices = config, num_devices
        self._has_drafter = has_drafter
        self._image_lookahead = config.lookahead if drafter_takes_images else 0
        self._empty_caches()
        self.stats = SchedulerStats()
        self._last_batch_had_streams = False  # whether any request was decoding then
        self.draft_length_controller = None
        if config.adaptive_draft_length:
            self.draft_length_controller = DraftLengthController(
                config.num_speculative_tokens,
                num_devices,
                drafts_in_blocks=config.min_draft_slots > 0,
            )
        self._copy_length_controller = CopyLengthController(
            config.max_copy_length, config.step_cost_tokens
        )
        self.waiting: deque[Request] = deque()  # these hold no pages and no images
        self.running: list[Request] = []  # by priority, and then oldest first
        self._batches: dict[int, InFlightBatch] = {}  # oldest first
        self._batch_ids = count()
        self._started: list[RequestOutput] = []

    def add(self, request: Request) -> None:
        self.config.check_fits(request.num_prompt_tokens + request.max_tokens, request.images)
        insort(self.waiting, request, key=_QUEUE_ORDER)

    def finish(self, request: Request) -> None:
        """End a request in any state. Its pages are freed once no batch in flight uses them."""
        if request.is_finished:
            return
        request.is_finished = True
        if request not in self.running:
            self.waiting.remove(request)
        elif request.num_in_flight == 0:
            self._release(request)

    def schedule(self) -> list[Command]:
        """All the work that can start now. Call it after any other method."""
        if cleared := self._find_cleared_suspect():
            if cleared.num_in_flight:
                return []
            self._release(cleared)
            insort_left(self.waiting, cleared, key=_QUEUE_ORDER)
        self._admit()
        self._pin_images()
        self._sort_running()
        commands = self.encoder_cache.take_commands()
        while self._has_room_for_batch() and (batch := self._fill_batch()).seqs:
            batch_id = next(self._batch_ids)
            self._batches[batch_id] = batch
            commands += batch.commands(batch_id)
        for request in self.running:
            request.record_encoder_wait(self._awaits_encoder(request))
        return commands

    def take_started(self) -> list[RequestOutput]:
        """An output for each request that has left the queue since the last call."""
        started, self._started = self._started, []
        return started

    def apply(self, result: Result) -> list[RequestOutput]:
        outputs = []
        match result:
            case ImageEncoded():
                outputs = self._finish_encoding(result)
            case SamplerOutput():
                outputs = self._commit(self._batches[result.batch_id], result)
            case DraftOutput():
                self._batches[result.batch_id].proposals = result.token_ids
        for batch_id, batch in list(self._batches.items()):
            if batch.can_resume:
                self._resume(batch)
            awaits_drafter = self._has_drafter and not batch.defers_drafter
            if batch.has_resumed and (batch.proposals is not None or not awaits_drafter):
                self._retire(self._batches.pop(batch_id))
        return outputs

    # Starting work

    def _admit(self) -> None:
        """Start waiting requests in order, each with pages for its whole prompt.

        A request whose prefix another is computing waits for it, and keeps its place in the queue.
        """
        place = 0
        while place < len(self.waiting) and len(self.running) + place < self.config.max_num_seqs:
            if self.running and self.running[0].is_suspect:
                return
            request = self.waiting[place]
            if request.is_suspect and self.encoder_cache.is_busy:  # another's image may be to blame
                return
            if self.kv_cache.is_prefix_coming(request, self.running):
                place += 1
                continue
            num_cached = self.kv_cache.allocate(request, self.running)
            if num_cached is None:
                return
            del self.waiting[place]
            self.running.append(request)
            request.num_scheduled = num_cached
            request.unpinned = deque(i for i in request.images if i.positions[-1] >= num_cached)
            if request.num_output_tokens == 0:
                request.num_cached_tokens = num_cached
                request.started_at = request.started_at or time.monotonic()
                scheduled = Scheduled(request.started_at - request.arrived_at, num_cached)
                self._started.append(RequestOutput(request.id, scheduled=scheduled))
                self.stats.prefix_cache_queries += request.num_prompt_tokens
                self.stats.prefix_cache_hits += num_cached
                self.stats.encoder_cache_hits += len(request.images) - len(request.unpinned)

    def _pin_images(self) -> None:
        """Pin strictly in order, so that the oldest request never waits for a younger one's pin."""
        for request in self.running:
            while request.unpinned and not request.is_finished:
                is_hit = request.unpinned[0] in self.encoder_cache
                if not self.encoder_cache.pin(request.unpinned[0]):
                    return
                request.pinned.append(request.unpinned.popleft())
                self.stats.encoder_cache_hits += is_hit
                self.stats.encoder_cache_misses += not is_hit

    def _sort_running(self) -> None:
        """A request that awaits a pin overtakes nobody, lest it stall the one who holds the pin."""
        settled = takewhile(lambda request: not request.unpinned, self.running)
        by_priority = sorted(settled, key=attrgetter("priority"))
        self.running[: len(by_priority)] = by_priority

    @property
    def _max_batches(self) -> int:
        """One for each device. Under load there is one more, since batches take unequal times."""
        has_extra = self.num_devices > 1 and len(self.running) // _FULL_BATCH > self.num_devices
        return self.num_devices + has_extra

    def _has_room_for_batch(self) -> bool:
        """The drafter may trail the stages by one round of batches."""
        num_awaited = sum(not batch.has_resumed for batch in self._batches.values())
        return num_awaited < self._max_batches and len(self._batches) < 2 * self._max_batches

    def _fill_batch(self) -> InFlightBatch:
        """Decoding requests go first, shared evenly among the batches. Prefill gets the rest."""
        decoding = [request for request in self.running if request.is_decoding]
        prefilling = [request for request in self.running if not request.is_decoding]
        share = -(-len(decoding) // self._max_batches)
        budget = self.config.max_num_batched_tokens
        can_prefill = any(r.can_step and r.num_scheduled < self._ready_end(r) for r in prefilling)
        for_prefill = (budget + 2) // 4 if can_prefill else 0  # a quarter, but never all of it
        chosen = [r for r in decoding if r.can_step][: min(share, budget - for_prefill)]
        batch = self._new_batch(len(chosen), can_prefill)
        reserved = for_prefill + len(chosen)  # drafts get only what is left after these
        for request in chosen:
            reserved -= 1
            self._add_to(batch, request, budget - reserved - batch.num_tokens)
        for request in prefilling:  # a prompt with at most a page left goes before longer ones
            num_left = len(request.token_ids) - request.num_scheduled
            if num_left <= min(self.config.page_size, budget - for_prefill - batch.num_tokens):
                self._add_to(batch, request, num_left)
        # Whoever awaits a token pauses for as long as this batch takes, so keep it short. So does
        # the client whose stream has just ended, if it asks again.
        if decoding or batch.seqs or self._last_batch_had_streams:
            budget = min(budget, batch.num_tokens + max(1, budget // 8, 2 * batch.num_tokens))
        for request in prefilling:
            self._add_to(batch, request, budget - batch.num_tokens)
        if batch.seqs:
            self._last_batch_had_streams = bool(decoding)
        return batch

    def _new_batch(self, num_decoding: int, can_prefill: bool) -> InFlightBatch:
        """A step with prefill is compute-bound, so drafts then get an eighth of the budget."""
        draft_length, may_defer = self.config.num_speculative_tokens, False
        if controller := self.draft_length_controller:
            budget, count = self.config.max_num_batched_tokens, max(num_decoding, 1)
            room = budget // 8 if can_prefill else budget - count
            draft_length = controller.choose(count, max_length=room // count)
            may_defer = self.config.may_defer_drafter and controller.is_between_trials
        return InFlightBatch(self.encoder_cache, self._image_lookahead, draft_length, may_defer)

    def _add_to(self, batch: InFlightBatch, request: Request, budget: int) -> None:
        # A request without page tables has just been preempted by an older one.
        is_ready = request.can_step and request.page_tables
        if is_ready and (seq := self._next_seq(request, budget, batch.draft_length)):
            batch.add(request, seq)
            request.num_in_flight += 1
            request.num_scheduled = seq.end - seq.num_drafts
            request.is_sampling = seq.sampling is not None

    def _next_seq(self, request: Request, budget: int, draft_length: int) -> ScheduledSeq | None:
        start, known = request.num_scheduled, request.token_ids
        end = self._chunk_end(request, budget)
        drafts, num_proposals = [], 0
        if end == len(known):
            # A step yields one token more than its drafts. The proposals are for the step after.
            room = max(0, budget - (end - start))
            drafts = request.drafts[: min(room, request.num_tokens_left - 1)]
            num_proposals = max(0, min(draft_length, request.num_tokens_left - 2))
        num_draft_slots = num_proposals and max(num_proposals, self.config.min_draft_slots)
        if end <= start or not self._grow(request, end + len(drafts) + num_draft_slots):
            return None
        lookahead, is_sampled, logits_params = self.config.lookahead, end == len(known), None
        if is_sampled and request.logits_state:
            drafts, logits_params = request.logits_state.prepare_step(drafts)
        return ScheduledSeq(
            request.id,
            known[start:end] + drafts,
            start,
            [table.tobytes() for table in request.page_tables],
            next_token_ids=known[end : end + lookahead],
            sampling=request.sampling if is_sampled else None,
            num_drafts=len(drafts),
            num_proposals=num_proposals,
            grids=request.grids,
            logits_params=logits_params,
            redone_token_ids=known[max(0, len(known) - lookahead) : start],
            num_prompt_logprobs=None if request.num_output_tokens else request.num_prompt_logprobs,
            state=self.kv_cache.step_state(request, start, end),
            image_ranges=[(i.start, i.stop) for i in self._whole_images(request, start, end)],
            is_private=bool(request.cache_salt),
            lora_id=request.lora.id if request.lora else 0,
        )

    def _chunk_end(self, request: Request, budget: int) -> int:
        start, ready_end = request.num_scheduled, self._ready_end(request)
        end = min(start + budget, ready_end)
        for image in self._whole_images(request, start, end):
            if start < end < image.stop:
                return image.stop if image.stop <= ready_end else image.start
        return end

    def _whole_images(self, request: Request, start: int, end: int) -> list[range]:
        """The images at these positions, if an image must be computed in one step."""
        if not self.config.whole_image_tokens:
            return []
        return [image.extent for image in request.pinned if image.overlaps(start, end)]

    def _ready_end(self, request: Request) -> int:
        """How far the request can be computed before it meets an image that is not yet encoded."""
        missing = next((i for i in request.pinned if not self.encoder_cache.is_ready(i)), None)
        missing = missing or next(iter(request.unpinned), None)
        if missing is None:
            return len(request.token_ids)
        return missing.positions[0] - self._image_lookahead

    def _awaits_encoder(self, request: Request) -> bool:
        return not request.num_in_flight and request.num_scheduled >= self._ready_end(request)

    def _grow(self, request: Request, num_slots: int) -> bool:
        """Find pages for the request, preempting the last running requests if need be."""
        while not self.kv_cache.grow(request, num_slots):
            victim = self.running[-1]
            if victim is request or victim.num_in_flight > 0:
                return False
            self._release(victim)
            insort_left(self.waiting, victim, key=_QUEUE_ORDER)
            self.stats.preemptions += 1
        return True

    # Applying results

    def _finish_encoding(self, result: ImageEncoded) -> list[RequestOutput]:
        self.encoder_cache.finish_encoding(result)
        if result.error is None:
            return []
        failure = Failure(f"an image could not be encoded: {result.error}")
        failed = [r for r in self.running if any(i.digest == result.digest for i in r.pinned)]
        failed += [r for r in self.waiting if any(i.digest == result.digest for i in r.images)]
        for request in failed:
            request.pinned = deque(i for i in request.pinned if i.digest != result.digest)
            self.finish(request)
        return [RequestOutput(request.id, failure=failure) for request in failed]

    def _commit(self, batch: InFlightBatch, result: SamplerOutput) -> list[RequestOutput]:
        batch.is_sampled = True
        if self.draft_length_controller:
            self.draft_length_controller.observe(batch, result.token_ids)
        outputs = []
        for index, (request, seq) in enumerate(zip(batch.requests, batch.seqs, strict=True)):
            if index in result.prompt_logprobs:  # a preempted request begins again
                request.prompt_logprobs[seq.start :] = result.prompt_logprobs[index]
            if request.is_finished or not (sampled := result.token_ids[index]):
                continue
            try:
                output = request.commit(sampled, seq.num_drafts, result.logprobs.get(index, ()))
                self.stats.count_step(request, seq.num_drafts, len(output.token_ids))
            except EyrieError as error:
                output = RequestOutput(request.id, failure=Failure.of(error))
            outputs.append(output)
            if output.is_last:
                self.finish(request)
        return outputs

    def _resume(self, batch: InFlightBatch) -> None:
        batch.has_resumed = True
        for index, (request, seq) in enumerate(zip(batch.requests, batch.seqs, strict=True)):
            num_known = seq.end + len(seq.next_token_ids)
            if seq.sampling is not None:
                # Rejected drafts need no undoing: their KV is written again, and no state has them.
                num_known = len(request.token_ids)
                request.num_scheduled = num_known - 1
                request.is_sampling = False
                request.drafts = batch.proposals[index] if batch.proposals else []
                request.num_proposals = seq.num_proposals
                if self.config.prompt_lookup and not request.is_finished:
                    request.drafts = self._ngram_drafts(request, len(batch.seqs)) or request.drafts
            batch.num_computed.append(num_known - self.config.lookahead)

    def _ngram_drafts(self, request: Request, num_requests: int) -> list[int]:
        """Prompt lookup's drafts. They are at least as many as the drafter's that they replace."""
        proposer, controller = request.ngram_proposer, self._copy_length_controller
        if proposer.match:
            controller.observe(proposer.match, request.token_ids, proposer.num_seen)
        if (match := proposer.update(request.token_ids)) is None:
            return []
        length = max(request.num_proposals, controller.choose(match, num_requests))
        return match.copy(request.token_ids, length)

    def _retire(self, batch: InFlightBatch) -> None:
        """Every worker is done with the batch, so what it wrote can be shared or freed."""
        for request, num_computed in zip(batch.requests, batch.num_computed, strict=True):
            request.num_in_flight -= 1
            self.kv_cache.publish(request, num_computed)
            while request.pinned and request.pinned[0].positions[-1] < num_computed:
                self.encoder_cache.unpin(request.pinned.popleft())
            if request.is_finished and request.num_in_flight == 0:
                self._release(request)

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        request.record_encoder_wait(False)
        self.kv_cache.release(request)
        while request.pinned:
            self.encoder_cache.unpin(request.pinned.popleft())

    # Recovering from a lost worker

    def reset(self) -> list[RequestOutput]:
        """The workers have lost their state, so every request waits again with the tokens it has.

        A request that the workers were busy with at two losses is a suspect, and runs alone. At a
        third loss it fails.
        """
        outputs = []
        for request in self.running:
            if request.num_in_flight or any(map(self.encoder_cache.is_encoding, request.pinned)):
                if request.is_suspect and not request.is_finished:
                    request.is_finished = True
                    failure = Failure("a worker was lost each time that this request ran")
                    outputs.append(RequestOutput(request.id, failure=failure))
                request.record_worker_loss()
            request.reset()
        unfinished = [r for r in (*self.running, *self.waiting) if not r.is_finished]
        self.waiting = deque(sorted(unfinished, key=_QUEUE_ORDER))
        self.running, self._batches = [], {}
        self._empty_caches()
        return outputs

    def _find_cleared_suspect(self) -> Request | None:
        """The running request, if it is no longer a suspect and must make way for waiting ones."""
        if not (self.running and self.waiting and self.waiting[0].is_suspect):
            return None
        (request,) = self.running
        return None if request.is_suspect else request

    def _empty_caches(self) -> None:
        manager = HybridCacheManager if self.config.num_states else KVCacheManager
        self.kv_cache = manager(self.config)
        self.encoder_cache = EncoderCacheManager(
            self.config.encoder_cache_bytes, self.config.num_encoders
        )
