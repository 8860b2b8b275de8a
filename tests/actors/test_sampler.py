"""The last stage's sampling of a whole batch."""

import torch

from eyrie.actors import sampler
from tests.kit.oracle import assert_same
from tests.kit.rig import HOT, Rig, logprobs_of, output


def test_the_logits_of_a_full_batch_are_held_a_few_rows_at_a_time(text_model, drafter, monkeypatch):
    """64 requests with 16 drafts each would have over 1 GB of float32 logits with Gemma 4."""

    def run():
        rig = Rig(text_model, drafter, max_num_batched_tokens=30)
        options = [{}, HOT | {"logprobs": True}, {"logprobs": True}, HOT, {"frequency_penalty": 1}]
        requests = [rig.add("Hi" * n, seed=n, **own) for n, own in enumerate(options, 1)]
        rig.run()
        logprobs = torch.cat([logprobs_of(request) for request in requests[1:3]])
        return max(map(len, rig.logits)), list(map(output, requests)), logprobs

    num_rows, answers, logprobs = run()
    monkeypatch.setattr(sampler, "_MAX_SAMPLED_ROWS", 9)
    fewer_rows, same_answers, same_logprobs = run()
    assert fewer_rows <= 9 < num_rows and same_answers == answers
    assert_same(same_logprobs, logprobs)
