"""The check that every backend's sampling of drafts must pass."""

import torch

from eyrie.models import sampling
from eyrie.models.sampling import SamplingTensors


def assert_drafts_are_sampled_as_the_target_would(backend, logits, metadata):
    """The target here has the drafter's logits, and rules out every token that it cannot draft."""
    device_config, size = backend.device_config, logits.shape[1]
    vocabulary = 3 * torch.arange(size) + 1
    whole = torch.full((len(logits), 3 * size), -torch.inf).index_copy(
        1, vocabulary, logits.float().cpu()
    )
    later = [
        each._replace(positions=range(each.positions.start + 2, each.positions.stop + 2))
        for each in metadata
    ]
    params = SamplingTensors.of(metadata, device_config)
    drafts = backend.sample_drafts(logits.contiguous(), device_config.send(vocabulary), params, 2)
    assert drafts.tolist() == [token for row in sampling.sample(whole, later) for token in row]
