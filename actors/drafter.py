"""The drafter's worker. It pairs each batch's auxiliary hidden states with the next tokens."""

import torch

from eyrie.actors.plan import PipelinePlan
from eyrie.actors.sampler import sampling_metadata
from eyrie.actors.worker import Send, Tensors, place_embeddings, spans_of
from eyrie.cluster.messages import DraftInput, DraftOutput, Message, SamplingParams, ScheduledSeq
from eyrie.cluster.topology import COORDINATOR
from eyrie.models.backends.interface import Backend
from eyrie.models.drafters.interface import DraftBlock
from eyrie.models.multimodal import accepts_image_embeddings
from eyrie.models.sampling import SamplingMetadata


class DrafterWorker:
    def __init__(self, plan: PipelinePlan, backend: Backend, send: Send) -> None:
        assert plan.drafter is not None
        self._device_config, self._send = plan.device_config, send
        self._cache_group, self._lookahead = plan.kv_layout.drafter_group, plan.drafter.lookahead
        scheduler_config = plan.scheduler_config
        self.drafter = plan.drafter.load(
            backend, scheduler_config.num_pages, scheduler_config.page_size
        )
        is_drafting = plan.drafter.num_speculative_tokens > 0  # training's recorder is not
        self.takes_image_embeddings = accepts_image_embeddings(
            self.drafter, target_takes_images=plan.target.vision is not None and is_drafting
        )

    @torch.inference_mode()
    def handle(self, message: Message, tensors: Tensors) -> None:
        assert isinstance(message, DraftInput)
        batch = message.batch
        next_token_ids, num_valid = [], []
        for seq, accepted in zip(batch.seqs, message.token_ids, strict=True):
            known = seq.redone_token_ids + seq.token_ids[: len(seq.token_ids) - seq.num_drafts]
            following = known[1:] + accepted + seq.next_token_ids
            size = len(seq.redone_token_ids) + len(seq.token_ids) + self._lookahead - 1
            next_token_ids += following + [0] * (size - len(following))
            num_valid.append(seq.count_valid(accepted))
        images = None
        if batch.draft_images:
            images = place_embeddings(
                tensors["draft_images"], batch.draft_images, self._device_config
            )
        block = DraftBlock(
            request_ids=[seq.request_id for seq in batch.seqs],
            spans=spans_of(batch, self._cache_group),
            num_redone=[len(seq.redone_token_ids) for seq in batch.seqs],
            num_valid=num_valid,
            num_proposals=[seq.num_proposals for seq in batch.seqs],
            aux_hidden_states=tensors["aux_hidden_states"],
            next_token_ids=self._device_config.indices(next_token_ids),
            sampling=list(map(_first_draft_sampling, batch.seqs, message.token_ids)),
            images=images,
            may_learn=[bool(seq.sampling) and not seq.is_private for seq in batch.seqs],
        )
        proposals = self.drafter.propose(block)
        if not batch.defers_drafter:
            self._send(COORDINATOR, DraftOutput(batch.id, proposals), {})

    def forget(self) -> None:
        """There is nothing to drop: a KV slot is always written again before it is read."""

    def resize_kv(self, num_pages: int, num_states: int = 1) -> None:
        self.drafter.resize_kv(num_pages)


def _first_draft_sampling(seq: ScheduledSeq, accepted: list[int]) -> SamplingMetadata:
    position = seq.sampled_positions.start + len(accepted)
    return sampling_metadata(seq.sampling or SamplingParams(), range(position, position + 1))
