"""Prompt lookup's copies are longer than a drafter's own drafts, and it must draft on from them."""

import pytest
import torch

from tests.kit.dflash import PlainDFlash
from tests.kit.gemma4 import PlainAssistant, write_assistant
from tests.kit.marks import slow
from tests.kit.mtp import PlainMtpHead
from tests.kit.oracle import assert_same, oracle_for
from tests.kit.rig import Rig, output
from tests.kit.tiny import WIDE

PARTS, LONGEST = (WIDE, "What?"), 16


def mtp_head(model, folder):
    """Each of these gives the drafter's folder, and its draft logits after an answer so far."""
    plain = PlainMtpHead(oracle_for(model))
    return None, lambda answer: plain.draft(PARTS, answer, 3)


def assistant(model, folder):
    plain = PlainAssistant(write_assistant(folder, model), oracle_for(model))
    return folder, lambda answer: plain.draft(PARTS, answer, 4)


def dflash(model, folder):
    plain, oracle = PlainDFlash(), oracle_for(model)
    prompt = oracle.inputs(*PARTS).input_ids[0].tolist()

    def draft(answer):
        return plain.draft(oracle, oracle.forward(PARTS, answer)[1], prompt + answer)

    return plain.write_zlab(folder), draft


@pytest.mark.parametrize(
    ("family", "make_drafter"),
    [
        ("qwen3_5", mtp_head),
        ("gemma4", assistant),
        slow("qwen3_5", dflash),
        slow("gemma4", dflash),
    ],
)
def test_drafts_after_a_long_copy_that_is_accepted_in_whole_in_part_or_not_at_all(
    model_of, tmp_path, family, make_drafter
):
    model = model_of(family)
    (folder, draft), oracle = make_drafter(model, tmp_path), oracle_for(model)
    rig = Rig(model, folder, [2, 5], prompt_lookup=True, max_copy_length=LONGEST)
    answer, request = oracle.greedy(PARTS, 48)[0], rig.add(*PARTS, max_tokens=99)
    while not output(request):
        rig.step()
    for num_right in LONGEST, 11, 0, 9:
        done = len(output(request))
        request.drafts = [t ^ (j >= num_right) for j, t in enumerate(answer[done:][:LONGEST])]
        rig.draft_logits.clear()
        rig.step()
        assert output(request) == answer[: done + num_right + 1]
        logits = oracle.forward(PARTS, output(request)[:-1])[0][-num_right - 1 :]
        assert_same(rig.logits[-1][: num_right + 1], logits)
        assert_same(torch.cat(rig.draft_logits), draft(output(request)))
