"""Draft logits against those of `speculators` and `dflash`, on checkpoints that they wrote."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from eyrie.cluster.scheduler.request import Request
from tests.kit import tiny
from tests.kit.oracle import assert_same
from tests.kit.rig import Rig

FOLDER = Path(__file__).parents[2] / "golden"
GOLDEN = {
    f"{kind}/{name}": tensor
    for kind in ("speculators", "dflash")
    for name, tensor in load_file(FOLDER / kind / "drafts.safetensors").items()
}
CASES = sorted(name.removesuffix(".logits") for name in GOLDEN if name.endswith(".logits"))


@pytest.fixture(scope="module")
def verifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden") / "verifier"
    shutil.copytree(FOLDER / "speculators" / "verifier", folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_draft_logits_equal_the_packages(verifier, case, caplog):
    rig = Rig(verifier, FOLDER / case, [2, 5], max_num_batched_tokens=5)
    request = Request("golden", GOLDEN["speculators/prompt"].tolist(), max_tokens=20)
    rig.scheduler.add(request)
    for logits, drafts in zip(GOLDEN[f"{case}.logits"], GOLDEN[f"{case}.drafts"], strict=True):
        while not request.drafts:
            rig.step()
        assert_same(torch.cat(rig.draft_logits)[-len(logits) :], logits)
        assert request.drafts == drafts.tolist()
        request.drafts = []  # so that the next step adds one token, as the recording does
    assert "no use for" not in caplog.text
