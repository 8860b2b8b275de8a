"""Changes to a batch's logits before sampling, and logprobs after it.

Each change is made in place, without waiting for the GPU. `flat_indices` index the flattened
logits.
"""

import torch
from torch import Tensor

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def add_bias(logits: Tensor, flat_indices: Tensor, amounts: Tensor) -> None:
    logits.view(-1).index_add_(0, flat_indices, amounts)


def apply_penalties(
    logits: Tensor, flat_indices: Tensor, factors: Tensor, deductions: Tensor
) -> None:
    """Lower each logit by its factor (the repetition penalty), and then by its deduction."""
    flat = logits.view(-1)
    own = flat[flat_indices]
    flat.index_copy_(
        0, flat_indices, torch.where(own < 0, own * factors, own / factors) - deductions
    )


def apply_token_masks(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """`masks` is [rows, bytes]: a bit for each token, lowest first, set where it is allowed."""
    bits = masks[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=masks.device) & 1
    is_masked = bits.flatten(1)[:, : logits.shape[1]] == 0
    logits.index_copy_(0, rows, logits[rows].masked_fill_(is_masked, -torch.inf))


def top_logprobs(logits: Tensor, chosen: Tensor, count: int) -> list[list[tuple[int, float]]]:
    """For each row, the ids and logprobs of its sampled token and then its `count` likeliest."""
    logprobs = logits.float().log_softmax(-1)
    token_ids = torch.cat([chosen[:, None], logprobs.topk(min(count, logits.shape[1])).indices], 1)
    values = logprobs.gather(1, token_ids).nan_to_num(_MIN_LOGPROB).clamp(min=_MIN_LOGPROB)
    rows = zip(token_ids.tolist(), values.tolist(), strict=True)
    return [list(zip(*row, strict=True)) for row in rows]


def ranks(logits: Tensor, chosen: Tensor) -> list[int]:
    """For each row, how many tokens are at least as likely as the chosen one."""
    return (logits >= logits.gather(1, chosen[:, None])).sum(1).tolist()
