"""Holds a served answer's text and logprobs to those of transformers."""

import torch

from tests.kit.oracle import assert_same


def assert_top_logprobs(tokens, logits):
    logprobs = torch.tensor([[top.logprob for top in each.top_logprobs] for each in tokens])
    assert_same(logprobs, logits.log_softmax(-1).topk(20).values[: len(tokens)])


def assert_streamed(oracle, parts, answer, choices):
    text = "".join(choice.delta.content or "" for choice in choices)
    assert text == oracle.processor.decode(answer, skip_special_tokens=True)
    tokens = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]
    assert_top_logprobs(tokens, oracle.forward(parts, answer[:-1])[0][-len(answer) :])
