"""Runs a one-layer Eagle-3 network several draft steps ahead, from every completion token at once.

Row i at step t is what serving computes for draft t after token i+1. It is fed its own previous
state and the true token i+1+t. It attends to the first step's keys up to i, and to its own keys
since. It should predict the target's token at i+1+t.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor

from eyrie.models.backends.reference.rope import apply_rope
from eyrie.models.device import DeviceConfig
from eyrie.models.drafters.eagle3 import Eagle3Network
from eyrie.models.layers.attention import Attention
from eyrie.models.layers.embedding import Embedding
from eyrie.models.training.attention import UnrolledAttention
from eyrie.models.training.features import Example


class TrainingBatch(NamedTuple):
    """Examples packed end to end, with one row for each position.

    The drafting rows are those that serving would draft from: the prompt's last, and all later
    ones.
    """

    attention: UnrolledAttention
    aux_hidden_states: Tensor  # [rows, auxiliary layers * hidden size]
    next_token_ids: Tensor  # [rows]
    positions: Tensor  # [rows]
    drafting: Tensor  # [drafting rows], indices of rows
    num_later: Tensor  # [drafting rows], the rows after each in its example
    final_states: Tensor  # [drafting rows, hidden size], after the target's last layer

    @classmethod
    def pack(
        cls,
        examples: Sequence[Example],
        hidden_size: int,
        window: int | None,
        device_config: DeviceConfig,
    ) -> Self:
        examples = [example.within(window) for example in examples]
        lengths = [len(example.states) for example in examples]
        counts = [len(example.completion_ids) for example in examples]
        num_later = torch.cat([torch.arange(count).flip(0) for count in counts])
        last_rows = torch.tensor(lengths).cumsum(0).repeat_interleave(torch.tensor(counts)) - 1
        drafting = device_config.indices(last_rows - num_later)
        states = device_config.send(torch.cat([example.states for example in examples]))
        return cls(
            UnrolledAttention(lengths, counts, window, device_config),
            device_config.put(states[:, :-hidden_size]),
            device_config.indices(torch.cat([e.token_ids[-len(e.states) :] for e in examples])),
            # Rotary embeddings see only distances, so each example may count from its first row.
            device_config.indices(torch.cat([torch.arange(length) for length in lengths])),
            drafting,
            device_config.indices(num_later),
            device_config.put(states[drafting, -hidden_size:]),
        )


class UnrolledStep(NamedTuple):
    """One draft step from each drafting row."""

    logits: Tensor  # [drafting rows, draft vocabulary]
    ahead: Tensor  # [drafting rows], the drafting row whose next token it predicts
    is_valid: Tensor  # [drafting rows], false where that row is past the example's end


def unroll(
    network: Eagle3Network, embedding: Embedding, batch: TrainingBatch, num_steps: int
) -> Iterator[UnrolledStep]:
    (layer,), drafting = network.layers, batch.drafting
    attention, own = (
        cast(Attention, layer.mixer),
        torch.arange(len(drafting), device=drafting.device),
    )

    def project(hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return apply_rope(attention.project(hidden, attention.rope(positions[:, None])))

    # Prompt rows are needed for their keys only.
    joined, residual = network.first_layer_inputs(
        network.features(batch.aux_hidden_states), embedding(batch.next_token_ids)
    )
    queries, first_keys = project(joined, batch.positions)
    queries, residual = queries.index_select(0, drafting), residual.index_select(0, drafting)
    later_keys: list[Tensor] = []

    for depth in range(1, num_steps + 1):
        attended = batch.attention.attend(queries, first_keys, later_keys)
        logits, features = network.logits_and_features(layer.finish(attended, residual))
        is_valid = batch.num_later >= depth
        ahead = own + depth * is_valid
        yield UnrolledStep(logits, ahead, is_valid)
        if depth < num_steps:
            token_ids = batch.next_token_ids[drafting[ahead]]
            joined, residual = network.first_layer_inputs(features, embedding(token_ids))
            queries, new_keys = project(joined, batch.positions[drafting] + depth)
            later_keys.append(new_keys)
