"""The drafter's worker: pairs each verified batch's taps with the tokens that followed them."""

import torch

from eyrie.actors.plan import Blueprint
from eyrie.actors.worker import Send, Tensors, place_rows, spans_of
from eyrie.cluster.messages import Message, Proposal, Verified
from eyrie.cluster.topology import COORDINATOR
from eyrie.models.drafters.interface import DraftBlock
from eyrie.models.multimodal import accepts_image_rows


class DrafterWorker:
    def __init__(self, blueprint: Blueprint, send: Send) -> None:
        assert blueprint.drafter is not None
        self._placement, self._send = blueprint.placement, send
        limits = blueprint.limits
        self.drafter = blueprint.drafter.load(self._placement, limits.num_pages, limits.page_size)
        self.takes_image_rows = accepts_image_rows(
            self.drafter, target_takes_images=blueprint.target.vision is not None
        )

    @torch.inference_mode()
    def handle(self, message: Message, tensors: Tensors) -> None:
        assert isinstance(message, Verified)
        batch = message.batch
        next_token_ids, num_valid = [], []
        for row, run in zip(batch.rows, message.token_ids, strict=True):
            known = row.token_ids[1 : len(row.token_ids) - row.num_drafts]
            following = known + (run if row.next_token_id is None else [row.next_token_id])
            num_valid.append(len(following))
            next_token_ids += following + [0] * (len(row.token_ids) - len(following))
        images = None
        if batch.draft_images:
            images = place_rows(tensors["draft_images"], batch.draft_images, self._placement)
        block = DraftBlock(
            request_ids=[row.request_id for row in batch.rows],
            spans=spans_of(batch),
            num_valid=num_valid,
            num_proposals=[row.num_proposals for row in batch.rows],
            taps=tensors["taps"],
            next_token_ids=self._placement.indices(next_token_ids),
            images=images,
        )
        self._send(COORDINATOR, Proposal(batch.id, self.drafter.propose(block)), {})

    def forget(self) -> None:
        """No KV slot counts before it is written again."""

    def resize_kv(self, num_pages: int) -> None:
        self.drafter.resize_kv(num_pages)
