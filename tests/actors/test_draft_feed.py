"""Steps that defer the drafter reach it together, and leave it the KV that it would have had."""

from types import SimpleNamespace

import pytest
import torch

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.settings import Settings
from tests.kit import tiny
from tests.kit.oracle import assert_same
from tests.kit.rig import Rig


def pause_drafting(model, drafter, defers, **changes):
    """Three requests, of which one ends and one begins while no drafts are wanted."""
    rig, length = Rig(model, drafter, **changes), 0
    rig.scheduler.draft_length_controller = SimpleNamespace(
        choose=lambda _, max_length: length, observe=lambda *_: None, is_between_trials=defers
    )
    options = {"max_tokens": 40, "ignore_eos": True}
    requests = [rig.add("Hi", **options), rig.add("Short", max_tokens=9, ignore_eos=True)]
    for step in range(24):
        if step == 12:
            requests.append(rig.add("Later", **options))
        for number, request in enumerate(requests):  # as if by prompt lookup
            if request.is_decoding and (step + number) % 3 == 0:
                request.drafts = [request.token_ids[-1]] * 2
        rig.step()
    length = 3
    rig.step()
    return rig, [request.token_ids for request in requests]


@pytest.mark.parametrize(
    ("layer", "changes"),
    [
        ({}, {}),
        ({"num_hidden_layers": 2}, {"max_num_batched_tokens": 20}),
        ({"num_hidden_layers": 2, "layer_types": ["sliding_attention"] * 2}, {"page_size": 2}),
    ],
    ids=str,
)
def test_the_next_drafts_are_as_if_the_drafter_had_run_at_every_step(tmp_path, layer, changes):
    # The target soon repeats one token, so some copies are accepted and some are not.
    model = tiny.write_llama(tmp_path / "target", tie_word_embeddings=True)
    drafter = tiny.write_drafter(tmp_path / "drafter", layer=layer | {"sliding_window": 5})
    usual, expected = pause_drafting(model, drafter, False, **changes)
    deferring, actual = pause_drafting(model, drafter, True, **changes)
    assert actual == expected
    assert 0 < deferring.stats.accepted_tokens < deferring.stats.draft_tokens
    assert_same(torch.cat(deferring.draft_logits), torch.cat(usual.draft_logits))
    assert len(deferring.blocks) < len(usual.blocks) / 2
    largest = max(len(block.aux_hidden_states) for block in deferring.blocks)
    assert largest <= deferring.plan.scheduler_config.max_num_batched_tokens


def test_a_drafter_that_looks_ahead_computes_the_positions_before_the_steps_again(model_of):
    usual, deferring = (
        pause_drafting(model_of("inkling_mm_model"), None, defers)[0] for defers in (False, True)
    )
    assert usual.plan.drafter.lookahead > 1 and len(deferring.blocks) < len(usual.blocks) / 2
    assert_same(torch.cat(deferring.draft_logits), torch.cat(usual.draft_logits))


def test_a_drafter_that_learns_is_never_deferred(text_model, tmp_path):
    plan = PipelinePlan.build(Settings(model=str(text_model), learn_drafter=str(tmp_path)))
    assert plan.scheduler_config.adaptive_draft_length
    assert not plan.scheduler_config.may_defer_drafter
