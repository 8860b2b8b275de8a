"""Fake workers for the real scheduler. They check every slot and image row that they read.

A slot holds a hash of everything that the real KV there would depend on, and the next token is a
function of that hash, so a wrong page or a wrong image changes the text or trips an assertion.
Each link keeps its order, but the links are served in any order.
"""

from collections import defaultdict, deque
from itertools import accumulate, count

from eyrie.cluster.messages import Batch, Encode, Encoded, Evict, Fetch, Proposal, Verdict
from eyrie.cluster.scheduler.request import PromptImage, Request
from eyrie.cluster.scheduler.scheduler import Limits, Scheduler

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


def _of(link, order):
    return f"{link} {order.encoder}" if order.encoder else link


def _chain(state, item):
    return hash((state, item))


def _image_row(digest, row):
    return hash((int.from_bytes(digest), -2 - row))


def _next_token(state):
    return (state >> 8) % VOCAB_SIZE


def _inputs(request, length):
    inputs = request.token_ids[:length]
    for image in request.images:
        for row, position in enumerate(image.positions):
            inputs[position] = _image_row(image.digest, row)
    return inputs


def expected_output(request):
    *_, state = accumulate(_inputs(request, request.num_prompt_tokens), _chain, initial=0)
    tokens = []
    while len(tokens) < request.max_tokens and not request.stop_token_ids & set(tokens):
        tokens.append(_next_token(state))
        state = _chain(state, tokens[-1])
    return tokens


class Simulation:
    def __init__(self, chance, *, num_devices=1, drafter=None, **limits):
        """`drafter` is None, "text" or "images"."""
        defaults = {
            "num_pages": 64,
            "page_size": 2,
            "image_cache_bytes": IMAGE_BYTES * 3 // 2,
            "max_num_seqs": 8,
            "max_num_batched_tokens": 16,
            "num_speculative_tokens": 3 if drafter else 0,
        }
        self.limits, self.chance, self.drafter = Limits(**defaults | limits), chance, drafter
        self.scheduler = Scheduler(
            self.limits,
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
        self.links = defaultdict(deque)
        self._caches, self._fetched = defaultdict(set), defaultdict(dict)
        self._target_kv, self._drafter_kv = {}, {}

    def add(self, request):
        self.scheduler.add(request)
        self.requests[request.id] = request
        return request

    def step(self, stalled=()):
        """Schedule, then deliver one message. False if there is none to deliver."""
        for order in self.scheduler.schedule():
            link = "stage" if isinstance(order, Batch) else _of("encoder", order)
            self.links[link].append(order)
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

    def _on_encoder(self, order):
        match order:
            case Encode():
                self.encodings.append(order.digest)
                self.links[_of("encoding", order)].append(order)
            case Evict():
                self._caches[order.encoder].remove(order.digest)
            case Fetch():
                slices = order.images + order.draft_images
                assert {cut.digest for cut in slices} <= self._caches[order.encoder]
                self._fetched[order.batch_id][order.encoder] = order

    def _on_encoding(self, order):
        if order.digest != BROKEN:
            assert order.digest not in self._caches[order.encoder]
            self._caches[order.encoder].add(order.digest)
            assert len(self._caches[order.encoder]) * IMAGE_BYTES <= self.limits.image_cache_bytes
        error = "broken" if order.digest == BROKEN else None
        self.links[_of("coordinator from encoder", order)].append(Encoded(order.digest, error))

    def _image_rows(self, slices):
        return {
            index: _image_row(cut.digest, row)
            for cut in slices
            for row, index in enumerate(cut.indices, cut.first_row)
        }

    def _on_stage(self, batch):
        self.batches.append(batch)
        assert sum(len(row.token_ids) for row in batch.rows) <= self.limits.max_num_batched_tokens
        fetches = [fetch for _, fetch in sorted(self._fetched.pop(batch.id).items())]
        assert [cut for fetch in fetches for cut in fetch.images] == batch.images
        assert [cut for fetch in fetches for cut in fetch.draft_images] == batch.draft_images
        images, draft_images = self._image_rows(batch.images), self._image_rows(batch.draft_images)
        runs, taps, offset = [], [], 0
        for row in batch.rows:
            known = [self._target_kv[self._slot(row, at)] for at in range(row.start)]
            assert known == self._true_states(row)[: row.start]
            inputs = [images.get(at, token) for at, token in enumerate(row.token_ids, offset)]
            states = list(accumulate(inputs, _chain, initial=known[-1] if known else 0))[1:]
            self._target_kv |= {self._slot(row, at): s for at, s in enumerate(states, row.start)}
            run = [_next_token(s) for s in states[-row.num_drafts - 1 :]] if row.sampling else []
            agreed = [draft == token for draft, token in zip(row.drafts, run, strict=False)]
            runs.append(run[: [*agreed, False].index(False) + 1])
            taps.append((offset, states))
            offset += len(inputs)
        self.links["coordinator from stage"].append(Verdict(batch.id, runs))
        if self.drafter:
            self.links["drafter"].append((batch, runs, taps, draft_images))

    def _on_drafter(self, verified):
        batch, runs, taps, images = verified
        proposals = []
        for row, run, (offset, states) in zip(batch.rows, runs, taps, strict=True):
            request = self.requests[row.request_id]
            seen = request.token_ids
            if self.drafter == "images":
                seen = _inputs(request, len(seen))
            true = list(zip(self._true_states(row)[: row.start], seen[1:], strict=False))
            assert [self._drafter_kv[self._slot(row, at)] for at in range(row.start)] == true

            known = row.token_ids[1 : len(row.token_ids) - row.num_drafts]
            tokens = known + (run or [row.next_token_id])
            following = [images.get(at, token) for at, token in enumerate(tokens, offset)]
            written = list(zip(states, following, strict=False))
            last = max(row.end, row.start + len(written) + row.num_proposals - 1)
            for at in range(row.start, last):
                self._drafter_kv[self._slot(row, at)] = (written[at - row.start :] or ["guess"])[0]

            drafts, state = [], _chain(*written[-1])
            for _ in range(row.num_proposals):
                drafts.append((_next_token(state) + (self.chance.random() < 0.3)) % VOCAB_SIZE)
                state = _chain(state, drafts[-1])
            proposals.append(drafts)
        self.links["coordinator from drafter"].append(Proposal(batch.id, proposals))

    def _on_coordinator(self, report):
        self._take(self.scheduler.apply(report))

    def _take(self, updates):
        for update in updates:
            self.outputs[update.request_id] += update.token_ids
            if update.error:
                self.errors[update.request_id] = update.error

    def _true_states(self, row):
        request = self.requests[row.request_id]
        return list(accumulate(_inputs(request, len(request.token_ids)), _chain, initial=0))[1:]

    def _slot(self, row, position):
        return row.pages[position // self.limits.page_size], position % self.limits.page_size
