"""Files that a released Eyrie wrote open whole. `golden/write_release.py` had it write them."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import torch

from eyrie.deploy.cli import serve
from eyrie.deploy.cli.main import main
from eyrie.deploy.cli.train import command
from tests.kit import tiny
from tests.kit.oracle import PlainEagle3, assert_same, oracle_for
from tests.kit.rig import Rig, output
from tests.kit.training import fact, train

QUICK = "--max-tokens", 4, "--epochs", 2, "--questions", 1


@pytest.fixture(autouse=True, params=["e7f3fd7"])
def release(request, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "golden" / request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def features(folder):
    return {path.name: path.read_bytes() for path in Path(folder, "features").iterdir()}


def test_every_setting_has_the_value_that_it_had(monkeypatch):
    monkeypatch.setattr(serve, "run_server", (started := []).append)
    assert main(["serve", "--config", "settings.yaml"]) == 0
    expected, actual = (
        json.loads(Path("settings.json").read_text()),
        started[0].model_dump(mode="json"),
    )
    # The file does not set this, and that release took no video.
    expected["limit_mm_per_prompt"]["video"] = 4
    assert {name: actual[name] for name in expected} == expected


def test_the_drafter_drafts_as_its_weights_say(tmp_path):
    target, drafter, parts = tmp_path / "target", tmp_path / "drafter", (tiny.WIDE, "?")
    rig, oracle = Rig(target, drafter), oracle_for(target)
    request = rig.add(*parts)
    while not rig.draft_logits:
        rig.step()
    assert rig.plan.drafter.aux_layer_ids == (0, 3, 8)
    expected = PlainEagle3(drafter, oracle).draft(oracle.forward(parts)[1], request.token_ids, 3)
    assert_same(torch.cat(rig.draft_logits), expected)
    rig.run()
    oracle.assert_greedy(parts, 12, output(request))


@pytest.mark.parametrize(
    ("out", "data", "more", "num_trained"),
    [("interrupted", "data.jsonl", (), 3), ("drafter", "images", ("--init-from", "drafter"), 1)],
)
def test_stored_features_are_used_and_none_is_recorded_again(out, data, more, num_trained):
    Path("interrupted/training-state.pt").unlink()
    before = features(out)
    assert train("target", out, data, *QUICK, *more) == 0
    assert features(out) == before
    assert int(fact(Path(out), "Completions trained on")) >= num_trained


def test_an_interrupted_training_resumes_with_its_weights_and_its_optimiser(monkeypatch):
    saved, restored = torch.load("interrupted/training-state.pt")["state"]["trainer"], []

    def spy(trainer, *rest, real=command._train):
        restored.append(deepcopy(trainer.state()))
        real(trainer, *rest)

    monkeypatch.setattr(command, "_train", spy)
    assert train("target", "interrupted", "data.jsonl", *QUICK) == 0
    assert restored[0]["progress"] == saved["progress"] and saved["progress"]["num_updates"] > 0
    torch.testing.assert_close(restored[0]["parameters"], saved["parameters"], rtol=0, atol=0)
    for ours, theirs in zip(restored[0]["optimizers"], saved["optimizers"], strict=True):
        torch.testing.assert_close(ours["state"], theirs["state"], rtol=0, atol=0)
