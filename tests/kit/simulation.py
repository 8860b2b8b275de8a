"""Fake workers for the real scheduler. They check every slot and image embedding that they read.

A slot holds a hash of everything that the real KV there would depend on, and the next token is a
function of that hash, so a wrong page or a wrong image changes the text or trips an assertion.
Each link keeps its order, but the links are served in any order.
"""

from collections import defaultdict, deque
from itertools import accumulate, count, product

from eyrie.cluster.engine_messages import PromptImage
from eyrie.cluster.messages import (
    Batch,
    DraftOutput,
    EncodeImage,
    EvictImage,
    FetchEmbeddings,
    ImageEncoded,
    SamplerOutput,
)
from eyrie.cluster.scheduler.config import SchedulerConfig
from eyrie.cluster.scheduler.request import Request
from eyrie.cluster.scheduler.scheduler import Scheduler

PLACEHOLDER, WRAPPER, VOCAB_SIZE = 7, 8, 3
IMAGE_ROWS, IMAGE_BYTES = 4, 100
BROKEN = b"cannot be encoded"
_ids = count()


def make_request(*parts, max_tokens=4, stop=(), image_bytes=IMAGE_BYTES):
    """Each part is a token id, or an image's digest."""
    token_ids, images = [], []
    for part in parts:
        if isinstance(part, bytes):
            positions = range(len(token_ids), len(token_ids) + IMAGE_ROWS)
            images.append(PromptImage(part, part, positions, image_bytes))
            token_ids += [PLACEHOLDER] * IMAGE_ROWS + [WRAPPER]
        else:
            token_ids.append(part)
    return Request(str(next(_ids)), token_ids, max_tokens, stop_token_ids=set(stop), images=images)


def _of(link, command):
    return f"{link} {command.encoder}" if command.encoder else link


def _chain(state, item):
    return hash((state, item))


def _image_embedding(digest, number):
    return hash((int.from_bytes(digest), -2 - number))


def _next_token(state):
    return (state >> 8) % VOCAB_SIZE


def _inputs(request, length):
    inputs = request.token_ids[:length]
    for image in request.images:
        for number, position in enumerate(image.positions):
            inputs[position] = _image_embedding(image.digest, number)
    return inputs


def expected_output(request):
    *_, state = accumulate(_inputs(request, request.num_prompt_tokens), _chain, initial=0)
    tokens = []
    while len(tokens) < request.max_tokens and not request.stop_token_ids & set(tokens):
        tokens.append(_next_token(state))
        state = _chain(state, tokens[-1])
    return tokens


class Simulation:
    def __init__(self, chance, *, num_devices=1, drafter=None, **scheduler_config):
        """`drafter` is None, "text" or "images". It is in the last cache group."""
        defaults = {
            "num_pages": 64,
            "page_size": 2,
            "encoder_cache_bytes": IMAGE_BYTES * 3 // 2,
            "max_num_seqs": 8,
            "max_num_batched_tokens": 16,
            "num_speculative_tokens": 3 if drafter else 0,
        }
        self.scheduler_config, self.chance, self.drafter = (
            SchedulerConfig(**defaults | scheduler_config),
            chance,
            drafter,
        )
        self.scheduler = Scheduler(
            self.scheduler_config,
            num_devices=num_devices,
            has_drafter=drafter is not None,
            drafter_takes_images=drafter == "images",
        )
        self.requests, self.outputs, self.errors = {}, defaultdict(list), {}
        self.encodings, self.batches = [], []
        self._empty_workers()

    def lose_workers(self):
        """With every message that is on its way."""
        self._empty_workers()
        self._take(self.scheduler.reset())

    def _empty_workers(self):
        self.links, self._deferred = defaultdict(deque), []
        self._caches, self._fetched = defaultdict(set), defaultdict(dict)
        self._target_kv, self._drafter_kv, self._states = {}, {}, {}

    def add(self, request):
        self.scheduler.add(request)
        self.requests[request.id] = request
        return request

    def step(self, stalled=()):
        """Schedule, then deliver one message. False if there is none to deliver."""
        for command in self.scheduler.schedule():
            link = "stage" if isinstance(command, Batch) else _of("encoder", command)
            self.links[link].append(command)
        ready = [link for link in self.links if link not in stalled and self._can_deliver(link)]
        if ready:
            link = self.chance.choice(ready)
            getattr(self, f"_on_{link.split()[0]}")(self.links[link].popleft())
        return bool(ready)

    def run(self, max_steps=20_000, stalled=()):
        for _ in range(max_steps):
            if not self.step(stalled):
                return
        raise AssertionError(f"still going after {max_steps} steps")

    def _can_deliver(self, link):
        if not self.links[link]:
            return False
        head = self.links[link][0]
        return link != "stage" or sorted(self._fetched[head.id]) == head.encoders

    def _on_encoder(self, command):
        match command:
            case EncodeImage():
                self.encodings.append(command.digest)
                self.links[_of("encoding", command)].append(command)
            case EvictImage():
                self._caches[command.encoder].remove(command.digest)
            case FetchEmbeddings():
                slices = command.images + command.draft_images
                assert {cut.digest for cut in slices} <= self._caches[command.encoder]
                self._fetched[command.batch_id][command.encoder] = command

    def _on_encoding(self, command):
        if command.digest != BROKEN:
            assert command.digest not in self._caches[command.encoder]
            self._caches[command.encoder].add(command.digest)
            assert (
                len(self._caches[command.encoder]) * IMAGE_BYTES
                <= self.scheduler_config.encoder_cache_bytes
            )
        error = "broken" if command.digest == BROKEN else None
        self.links[_of("coordinator from encoder", command)].append(
            ImageEncoded(command.digest, error)
        )

    def _image_embeddings(self, slices):
        return {
            index: _image_embedding(cut.digest, number)
            for cut in slices
            for number, index in enumerate(cut.indices, cut.first_embedding)
        }

    def _on_stage(self, batch):
        self.batches.append(batch)
        assert sum(len(s.token_ids) for s in batch.seqs) <= self.scheduler_config.max_step_tokens
        self._check_state_slots(batch)
        fetches = [fetch for _, fetch in sorted(self._fetched.pop(batch.id).items())]
        assert [cut for fetch in fetches for cut in fetch.images] == batch.images
        assert [cut for fetch in fetches for cut in fetch.draft_images] == batch.draft_images
        images, draft_images = (
            self._image_embeddings(batch.images),
            self._image_embeddings(batch.draft_images),
        )
        runs, aux_hidden_states, offset = [], [], 0
        for seq in batch.seqs:
            true = self._true_states(seq)[: seq.start]
            for group in range(len(seq.page_tables)):
                for at in self._attended(seq, group):
                    assert self._target_kv[self._slot(seq, at, group)] == (group, true[at])
            inputs = [images.get(at, token) for at, token in enumerate(seq.token_ids, offset)]
            states = list(accumulate(inputs, _chain, initial=true[-1] if true else 0))[1:]
            for group, (at, state) in product(
                range(len(seq.page_tables)), enumerate(states, seq.start)
            ):
                self._target_kv[self._slot(seq, at, group)] = group, state
            if self.scheduler_config.num_states:
                self._advance_state(seq, true, states)
            if self.scheduler_config.whole_image_tokens:
                self._check_whole_images(seq)
            run = [_next_token(s) for s in states[-seq.num_drafts - 1 :]] if seq.sampling else []
            agreed = [draft == token for draft, token in zip(seq.drafts, run, strict=False)]
            runs.append(run[: [*agreed, False].index(False) + 1])
            aux_hidden_states.append(states)
            offset += len(inputs)
        self.links["coordinator from stage"].append(SamplerOutput(batch.id, runs))
        if self.drafter:
            self._deferred.append((batch, runs, aux_hidden_states, draft_images))
            if not batch.defers_drafter:
                self.links["drafter"] += self._deferred
                self._deferred = []

    def _check_state_slots(self, batch):
        """A batch's sequences run at once, so none may write a slot that another one uses."""
        steps = [seq.state for seq in batch.seqs if seq.state]
        written = [slot for step in steps for slot in (step.slot, *step.checkpoints.values())]
        shared = {step.source for step in steps if step.source != step.slot}
        assert len(set(written)) == len(written) and shared.isdisjoint(written)
        assert all(0 <= slot < self.scheduler_config.num_states for slot in written)

    def _advance_state(self, seq, true, states):
        """A slot holds the state after some known tokens, and then that after each draft."""
        step, first = seq.state, seq.start - seq.state.num_replayed
        kept = self._states[step.source][: 1 + step.num_replayed] if seq.start else [0]
        assert kept == [0, *true][first:]
        after = dict(enumerate(kept + states, first))
        for position, slot in step.checkpoints.items():
            assert first < position <= seq.end - seq.num_drafts
            self._states[slot] = [after[position]]
        assert seq.num_drafts <= self.scheduler_config.max_drafts
        self._states[step.slot] = states[-seq.num_drafts - 1 :]

    def _check_whole_images(self, seq):
        images = self.requests[seq.request_id].images
        extents = [image.extent for image in images if image.overlaps(seq.start, seq.end)]
        assert seq.image_ranges == [(extent.start, extent.stop) for extent in extents]
        assert all(extent.stop <= seq.end for extent in extents)

    def _on_drafter(self, verified):
        """A slot holds the target's state there, and the inputs within the lookahead."""
        batch, runs, aux_hidden_states, images = verified
        proposals, lookahead, offset = [], self.scheduler_config.lookahead, 0
        for seq, run, states in zip(batch.seqs, runs, aux_hidden_states, strict=True):
            request, first = self.requests[seq.request_id], seq.start - len(seq.redone_token_ids)
            seen, true = request.token_ids, self._true_states(seq)
            if self.drafter == "images":
                seen = _inputs(request, len(seen))
            for at in range(self.scheduler_config.cache_groups[-1].first_attended(first), first):
                expected = true[at], seen[at + 1 : at + 1 + lookahead]
                assert self._drafter_kv[self._slot(seq, at, -1)] == expected
            redone = [
                self._drafter_kv[self._slot(seq, at, -1)][0] for at in range(first, seq.start)
            ]
            assert redone == true[first : seq.start]
            written_pages = {self._slot(seq, at, -1)[0] for at in range(first, seq.end)}
            if not any(later.defers_drafter for later in self.batches[self.batches.index(batch) :]):
                assert not written_pages & self.scheduler.kv_cache._key_of.keys(), "they are shared"

            known = seq.redone_token_ids + seq.token_ids[: len(seq.token_ids) - seq.num_drafts]
            tokens = known[1:] + run + seq.next_token_ids
            following = [images.get(at, token) for at, token in enumerate(tokens, offset)]
            offset += seq.end - first + lookahead - 1
            written = [
                (state, following[at : at + lookahead])
                for at, state in enumerate((redone + states)[: len(following)])
            ]
            num_slots = max(seq.num_proposals - 1, self.scheduler_config.min_draft_slots)
            stop = first + len(written) + (num_slots if seq.num_proposals else -1)
            for at in range(first, max(seq.end, stop)):
                self._drafter_kv[self._slot(seq, at, -1)] = (written[at - first :] or ["draft"])[0]

            drafts, state = [], _chain(written[-1][0], following[-1])
            for _ in range(seq.num_proposals):
                drafts.append((_next_token(state) + (self.chance.random() < 0.3)) % VOCAB_SIZE)
                state = _chain(state, drafts[-1])
            proposals.append(drafts)
        if not batch.defers_drafter:
            self.links["coordinator from drafter"].append(DraftOutput(batch.id, proposals))

    def _on_coordinator(self, result):
        self._take(self.scheduler.apply(result))

    def _take(self, outputs):
        for output in outputs:
            self.outputs[output.request_id] += output.token_ids
            if output.failure:
                self.errors[output.request_id] = output.failure

    def _true_states(self, seq):
        request = self.requests[seq.request_id]
        return list(accumulate(_inputs(request, len(request.token_ids)), _chain, initial=0))[1:]

    def _attended(self, seq, group):
        """The earlier positions whose KV the step reads."""
        return range(self.scheduler_config.cache_groups[group].first_attended(seq.start), seq.start)

    def _slot(self, seq, position, group):
        page, offset = divmod(position, self.scheduler_config.page_size)
        return seq.pages(group)[page], offset
