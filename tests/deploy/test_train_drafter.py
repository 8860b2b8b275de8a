"""`eyrie train-drafter` on the tiny model, in seconds."""

import re
import shutil

import pytest
import torch

from eyrie.cluster.settings import Settings
from eyrie.deploy.cli import main
from eyrie.deploy.training.answers import plan_questions
from eyrie.models.layers import Embedding
from eyrie.models.rotary import Rotary
from eyrie.models.training.features import Example
from eyrie.models.training.unroll import Sequences, unroll
from tests.kit import tiny
from tests.kit.oracle import assert_same
from tests.kit.rig import Rig

PICTURES = [tiny.picture(seed) for seed in range(12)]


def train(model, folder, epochs):
    arguments = [model, "--data", folder / "pictures", "--out", folder / "out", "--epochs", epochs]
    return main(["train-drafter", *map(str, arguments), "--questions", "8", "--max-tokens", "40"])


@pytest.fixture(scope="module")
def folder(vision_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    (folder / "pictures").mkdir()
    for number, picture in enumerate(PICTURES):
        (folder / "pictures" / f"{number:02}.png").write_bytes(picture)
    (folder / "pictures" / "00-broken.png").write_text("not a picture")
    assert train(vision_model, folder, epochs=20) == 0
    return folder


def questions(model, folder):
    pictures = sorted((folder / "pictures").iterdir())
    return plan_questions(Settings(model=str(model)), pictures, 8, 40, folder / "out" / "features")


def test_the_recorded_states_are_transformers(vision_model, oracle, folder):
    question = questions(vision_model, folder)[-1]
    example = Example.load(question.path)
    _, boundaries = oracle.forward((PICTURES[-1], question.text), example.answer_ids[:-1].tolist())
    expected = torch.cat([boundaries[at] for at in (2, 4, 5, 8)], -1)
    torch.testing.assert_close(example.states.float(), expected, atol=1e-4, rtol=2**-8)


def test_the_drafter_learns_and_serving_gains_what_its_card_says(vision_model, folder, drafter):
    """The card's figure is a replay by the training code, which attends in its own way."""
    card = (folder / "out" / "README.md").read_text()
    promised = float(re.search(r"held-out answers .*`([\d.]+)`", card)[1])

    def served(drafter):
        rig = Rig(vision_model, drafter)
        for question in questions(vision_model, folder):
            if question.is_held_out:
                rig.add(question.picture.read_bytes(), question.text, max_tokens=40)
        rig.run()
        return (rig.counters.generation_tokens - 8) / rig.counters.decode_steps

    assert served(folder / "out") == pytest.approx(promised, abs=0.015)
    assert served(drafter) < 1.05 < promised  # the tiny target's text is close to noise


def test_unrolled_steps_give_the_draft_logits_of_serving(vision_model, oracle, tmp_path):
    window = {"layer_types": ["sliding_attention"], "sliding_window": 6}
    drafter = tiny.write_drafter(tmp_path, layer=window, norm_output=True)
    rig = Rig(vision_model, drafter)
    request = rig.add("Hello there")
    rig.step()
    token_ids = request.token_ids + request.drafts  # as if the target had agreed with them
    _, boundaries = oracle.forward(("Hello there",), token_ids[request.num_prompt_tokens : -1])
    taps = torch.cat([boundaries[at] for at in (2, 4, 5)], -1)
    batch = Sequences([len(taps)], [request.num_prompt_tokens], taps, torch.tensor(token_ids[1:]))

    plan = rig.blueprint.drafter
    spec, weights = plan.reading.spec, plan.weights(rig.blueprint.placement)
    embedding = Embedding(weights, "embed_tokens", spec.decoder)
    rotary = Rotary(spec.decoder, range(1), weights.placement)
    steps = unroll(spec.network(weights), embedding, rotary, batch, window=6, num_steps=3)
    assert_same(torch.stack([step.logits[0] for step in steps]), torch.cat(rig.draft_logits))


def test_a_rerun_keeps_the_answers_and_names_a_bad_picture(vision_model, folder, tmp_path, capsys):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "out" / "features").iterdir()}
    assert train(vision_model, tmp_path, epochs=1) == 0
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert len(written) == 8 * len(PICTURES)
    assert "00-broken.png': image 1 cannot be used" in capsys.readouterr().out


def test_a_copy_of_a_picture_counts_once(vision_model, folder, tmp_path):
    shutil.copytree(folder / "pictures", tmp_path / "pictures")
    (tmp_path / "pictures" / "copy.png").write_bytes(PICTURES[0])
    assert len(questions(vision_model, tmp_path)) == len(questions(vision_model, folder))


def test_other_peoples_files_are_not_overwritten(vision_model, folder, tmp_path, capsys):
    shutil.copytree(folder / "pictures", tmp_path / "pictures")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "README.md").write_text("mine")
    assert train(vision_model, tmp_path, epochs=1) == 1
    assert "holds other files" in capsys.readouterr().err
    assert (tmp_path / "out" / "README.md").read_text() == "mine"
