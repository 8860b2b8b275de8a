"""A pipeline stage. The first also embeds tokens and images, and the last also samples.

These tensors pass between stages: `hidden`, the `aux_hidden_states` so far, `extra.M` for image
embeddings that are added after a later layer M, the `per_layer_inputs` of the layers still to come,
and `draft_images` for a drafter that takes them.

Under tensor parallelism, a stage is several of these workers. Its leader alone has links and the
embeddings, and passes each batch on to the other shards.
"""

from collections import defaultdict, deque
from itertools import starmap

import torch
from torch import Tensor

from eyrie.actors.draft_feed import DraftFeed
from eyrie.actors.plan import PipelinePlan
from eyrie.actors.sampler import sample_and_verify
from eyrie.actors.transport.packing import TensorSpec
from eyrie.actors.worker import Send, Tensors, place_embeddings, spans_of, state_span_of
from eyrie.cluster.messages import (
    Batch,
    DraftInput,
    FetchEmbeddings,
    Message,
    ScheduledSeq,
    ShardInput,
)
from eyrie.cluster.topology import COORDINATOR, Address
from eyrie.models.backends.interface import Backend
from eyrie.models.decoder import DecoderSlice
from eyrie.models.layers.embedding import Embedding
from eyrie.models.sharding import UNSHARDED, Sharding

_FOR_THE_DRAFTER = "aux_hidden_states", "draft_images"  # the layers do not read these


class StageWorker:
    def __init__(
        self,
        plan: PipelinePlan,
        backend: Backend,
        rank: int,
        send: Send,
        sharding: Sharding = UNSHARDED,
    ) -> None:
        self.layers = plan.stages[rank]
        scheduler_config, spec = plan.scheduler_config, plan.target.spec
        self.decoder = DecoderSlice(
            plan.target.weights(backend, sharding),
            spec,
            self.layers,
            scheduler_config.num_pages,
            scheduler_config.page_size,
            plan.kv_layout,
            scheduler_config.num_states,
            scheduler_config.max_drafts,
        )
        self._vision = plan.vision_model()
        self._drafter = plan.drafter
        self._needs_every_token = plan.drafter is not None and plan.drafter.reads_every_token
        self._backend, self._device_config = backend, backend.device_config
        self._cache_groups = range(len(plan.kv_layout.group_ranges))
        self._has_states = any(spec.caches[layer].state for layer in self.layers)
        self._next_stage = Address("stage", rank + 1)
        self._followers = plan.followers_of(Address("stage", rank, sharding.rank))
        self._send, self._sharding = send, sharding
        self._draft_feed = DraftFeed(plan, send)
        self._batches: deque[Batch] = deque()
        self._fetched: dict[int, dict[int, Tensors]] = defaultdict(dict)  # by batch, encoder

    @torch.inference_mode()
    def handle(self, message: Message, tensors: Tensors) -> None:
        if isinstance(message, ShardInput):
            self._follow(message)
            return
        if self.decoder.embedding is None:
            assert isinstance(message, Batch)
            self._lead(message, dict(tensors))
            return
        # A batch and its image embeddings come from different senders. Batches must keep their
        # order.
        match message:
            case Batch():
                self._batches.append(message)
            case FetchEmbeddings():
                self._fetched[message.batch_id][message.encoder] = tensors
        while self._batches and self._has_its_embeddings(self._batches[0]):
            batch = self._batches.popleft()
            self._lead(batch, self._embed(self.decoder.embedding, batch))

    def forget(self) -> None:
        self._batches.clear()
        self._fetched.clear()
        self._draft_feed.forget()

    def resize_kv(self, num_pages: int, num_states: int = 1) -> None:
        self.decoder.resize_kv(num_pages, num_states)

    def _has_its_embeddings(self, batch: Batch) -> bool:
        return len(self._fetched.get(batch.id, ())) == len(batch.encoders)

    def _take_embeddings(self, batch: Batch) -> dict[str, Tensor]:
        by_encoder, parts = self._fetched.pop(batch.id, {}), defaultdict(list)
        for encoder in batch.encoders:
            for name, embeddings in by_encoder[encoder].items():
                parts[name].append(embeddings)
        return {
            name: torch.cat(embeddings) if embeddings[1:] else embeddings[0]
            for name, embeddings in parts.items()
        }

    def _embed(self, embedding: Embedding, batch: Batch) -> dict[str, Tensor]:
        tensors = self._take_embeddings(batch)
        token_ids = self._device_config.indices([t for seq in batch.seqs for t in seq.token_ids])
        hidden, images = embedding(token_ids), None
        if self._vision and batch.images:
            embeddings, extras = self._vision.after_active_embeddings(tensors.pop("images"))
            images = place_embeddings(embeddings, batch.images, self._device_config)
            hidden = self._vision.fuse_embeddings(hidden, images)
            tensors |= {f"extra.{layer}": extra for layer, extra in extras.items()}
        if self._vision and batch.draft_images:
            embeddings, _ = self._vision.after_active_embeddings(tensors["draft_images"])
            tensors["draft_images"] = embeddings
        if embed := self.decoder.per_layer_embedding:
            self._backend.select_adapters((seq.lora_id, len(seq.token_ids)) for seq in batch.seqs)
            tensors["per_layer_inputs"] = embed(
                token_ids, hidden, images.indices if images else None
            )
        return tensors | {"hidden": hidden}

    def _lead(self, batch: Batch, tensors: dict[str, Tensor]) -> None:
        if self._followers:
            specs = [TensorSpec.of(n, t) for n, t in tensors.items() if n not in _FOR_THE_DRAFTER]
            for follower in self._followers:
                self._send(follower, ShardInput(batch, list(specs)), {})
            for spec in specs:
                self._sharding.broadcast(tensors[spec.name])
        hidden = self._forward(batch, tensors)
        if self.decoder.head is None:
            self._send(self._next_stage, batch, tensors | {"hidden": hidden})
            return
        sampler_output = sample_and_verify(batch, hidden, self.decoder.head, self._backend)
        if self._drafter:
            self._draft_feed.add(DraftInput(batch, sampler_output.token_ids), tensors)
        self._send(COORDINATOR, sampler_output, {})

    def _follow(self, message: ShardInput) -> None:
        """It samples only because the leader needs its part of the head for the same rows."""
        tensors = {}
        for spec in starmap(TensorSpec, message.tensors):
            room = torch.empty(spec.shape, dtype=spec.dtype, device=self._device_config.device)
            tensors[spec.name] = self._sharding.broadcast(room)
        hidden = self._forward(message.batch, tensors)
        if self.decoder.head:
            sample_and_verify(message.batch, hidden, self.decoder.head, self._backend)

    def _forward(self, batch: Batch, tensors: dict[str, Tensor]) -> Tensor:
        """Returns the hidden states, and leaves in `tensors` what later workers need."""
        extras = {
            layer: place_embeddings(
                tensors.pop(f"extra.{layer}"), batch.images, self._device_config
            )
            for layer in self.layers
            if f"extra.{layer}" in tensors
        }
        if (per_layer_inputs := tensors.pop("per_layer_inputs", None)) is not None:
            if self.decoder.head is None:
                tensors["per_layer_inputs"] = per_layer_inputs[:, len(self.layers) :].contiguous()
            per_layer_inputs = per_layer_inputs[:, : len(self.layers)]
        aux_layer_ids = self._drafter.aux_layer_ids if self._drafter else ()
        spans = [spans_of(batch, group) for group in self._cache_groups]
        state_spans = list(map(state_span_of, batch.seqs)) if self._has_states else []
        num_outputs = None if self._needs_every_token else list(map(_count_outputs, batch.seqs))
        hidden, aux_hidden_states = self.decoder.forward(
            tensors.pop("hidden"),
            spans,
            aux_layer_ids,
            extras,
            state_spans,
            per_layer_inputs,
            num_outputs,
        )
        if aux_hidden_states:
            upstream = [tensors["aux_hidden_states"]] if "aux_hidden_states" in tensors else []
            tensors["aux_hidden_states"] = torch.cat(upstream + aux_hidden_states, -1)
        return hidden


def _count_outputs(seq: ScheduledSeq) -> int:
    """The number of the sequence's last tokens whose logits the sampler needs."""
    if seq.num_prompt_logprobs is not None:
        return len(seq.token_ids)
    return seq.num_drafts + 1 if seq.sampling else 0
