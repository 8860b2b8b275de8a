"""From the command to a drafter that serves."""

import shutil
import subprocess
import time
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from eyrie.deploy.cli.train import command
from eyrie.deploy.cli.train.conversations import find_conversations
from eyrie.models.drafters.chain import EagleDrafter
from eyrie.models.training.optimizer import DraftOptimizer
from eyrie.models.training.trainer import Trainer
from tests.kit import tiny
from tests.kit.eagle import PlainEagle
from tests.kit.edits import edit_json
from tests.kit.families import VISION, WRITERS
from tests.kit.rig import Rig, message
from tests.kit.server import EYRIE, wait_until
from tests.kit.training import (
    arguments,
    examples,
    fact,
    promised,
    train,
    write_learnable_model,
    write_lines,
)

PROMPTS = [f"Question {number}" for number in range(150)]
QUICK = ["--max-tokens", 8, "--epochs", 1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_learnable_model(tmp_path_factory.mktemp("regular"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("data") / "prompts.jsonl", *PROMPTS)


@pytest.fixture(scope="module")
def trained(model, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    assert train(model, out, data, "--max-tokens", 40, "--epochs", 12) == 0
    return out


def serve_held_out(data, model, drafter, **limits):
    rig = Rig(model, drafter, **limits)
    held_out = [c for c in find_conversations(data, 1, skip=None) if c.is_held_out]
    for conversation in held_out:
        rig.add(messages=conversation.read(), max_tokens=40)
    rig.run()
    stats = rig.stats
    return (stats.generation_tokens - len(held_out)) / stats.decode_steps, stats


@pytest.fixture
def serve(data):
    return partial(serve_held_out, data)


def test_it_clears_a_floor_that_shuffled_weights_fail(model, serve, trained, tmp_path):
    tiny.shuffle_drafter(trained, tmp_path)
    assert serve(model, tmp_path)[0] < 1.3 < serve(model, trained)[0]


def test_serving_gains_what_the_card_says(model, serve, trained):
    """The model card's figures come from the training code, which has its own attention."""
    gain, stats = serve(model, trained, prompt_lookup=True)
    stated, shares = promised(trained)
    assert gain == pytest.approx(stated, rel=0.02)
    assert stats.accepted_tokens / stats.decode_steps == pytest.approx(sum(shares), rel=0.03)
    assert shares == sorted(shares, reverse=True)


@pytest.mark.slow
def test_a_killed_run_resumes(model, data, trained, tmp_path, monkeypatch):
    """It is killed while answering, and again while training."""
    given = arguments(model, tmp_path, data, "--max-tokens", 40, "--epochs", 12)
    for sign in "features/*.safetensors", "training-state.pt":
        with subprocess.Popen([EYRIE, *given], stderr=subprocess.DEVNULL) as process:
            try:
                wait_until(lambda sign=sign: any(tmp_path.glob(sign)))
            finally:
                process.kill()
        assert not (tmp_path / "model.safetensors").exists()
    answers = {path: path.stat().st_mtime_ns for path in tmp_path.glob("features/*.safetensors")}
    starts, real = [], Trainer.train
    monkeypatch.setattr(
        Trainer, "train", lambda t, end: starts.append(t.progress.num_updates) or real(t, end)
    )
    assert train(model, tmp_path, data, "--max-tokens", 40, "--epochs", 12) == 0
    assert starts[0] > 0
    assert len(answers) == len(PROMPTS)
    assert answers == {path: path.stat().st_mtime_ns for path in answers}
    assert not (tmp_path / "training-state.pt").exists()
    assert promised(tmp_path)[0] == pytest.approx(promised(trained)[0], rel=0.15)


def test_an_interrupted_training_ends_exactly_as_an_undisturbed_one(
    model, data, trained, tmp_path, monkeypatch
):
    def interrupted(trainer, deadline, real=Trainer.train):
        for _, loss in zip(range(30), real(trainer, deadline), strict=False):
            yield loss
        raise KeyboardInterrupt

    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train", interrupted)
        patch.setattr(command, "_SECONDS_BETWEEN_SAVES", 0)
        assert train(model, tmp_path, data, "--max-tokens", 40, "--epochs", 12) == 130
    assert train(model, tmp_path, data, "--max-tokens", 40, "--epochs", 12) == 0
    weights = [(out / "model.safetensors").read_bytes() for out in (tmp_path, trained)]
    assert weights[0] == weights[1]


def test_a_kill_while_judging_costs_neither_drafter(model, data, trained, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def weights(folder):
        return (folder / "model.safetensors").read_bytes()

    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    given = model, tmp_path, data, "--max-tokens", 40, "--epochs", 1, "--init-from", tmp_path
    with monkeypatch.context() as patch:
        patch.setattr(command, "_evaluate", interrupt)
        assert train(*given) == 130
    continued = weights(tmp_path)
    assert train(*given) == 0
    assert weights(tmp_path) == continued != weights(trained) == weights(tmp_path / "previous")


def test_a_stored_answer_that_is_not_finite_spoils_no_drafter(
    model, data, trained, tmp_path, capsys
):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    for path, example in zip(sorted(tmp_path.glob("features/*")), examples(tmp_path), strict=True):
        replace(example, states=example.states / 0).save(path)
    assert train(model, tmp_path, data, "--max-tokens", 40) == 1
    assert "not finite" in capsys.readouterr().err
    weights = [(out / "model.safetensors").read_bytes() for out in (tmp_path, trained)]
    assert weights[0] == weights[1]


def test_a_time_budget_cuts_both_phases_short(model, data, tmp_path, monkeypatch):
    """The clock advances only with the work that is done."""
    now = [time.monotonic()]

    def taking(seconds, work):
        def timed(*given):
            now[0] += seconds
            return work(*given)

        return timed

    started = now[0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(command.Recorder, "propose", taking(1, command.Recorder.propose))
    monkeypatch.setattr(DraftOptimizer, "update", taking(1, DraftOptimizer.update))
    monkeypatch.setattr(command.DraftModel, "draft", taking(1, command.DraftModel.draft))
    assert train(model, tmp_path, data, "--time-budget", "1m40s", "--max-tokens", 40) == 0
    assert 95 <= now[0] - started <= 100
    assert 64 < int(fact(tmp_path, "Completions trained on")) < 140
    assert 1 < float(fact(tmp_path, "Passes over them")) < 4

    assert any(tmp_path.glob("features/*.cut.*"))
    hasty = (tmp_path / "model.safetensors").read_bytes()
    assert train(model, tmp_path, data, "--max-tokens", 40, "--epochs", 1) == 0
    assert not any(tmp_path.glob("features/*.cut.*"))
    assert len(examples(tmp_path)) == len(PROMPTS)
    assert (tmp_path / "previous" / "model.safetensors").read_bytes() == hasty


@pytest.mark.parametrize("form", ["own", "flat"])
def test_it_continues_from_an_existing_drafter(model, serve, trained, tmp_path, form):
    start = trained
    if form == "flat":
        start = tiny.flatten_drafter(trained, tmp_path / "flat", fc_norm=True, norm_output=True)
    few = write_lines(tmp_path / "few.jsonl", *PROMPTS[:3])
    assert train(model, tmp_path / "new", few, *QUICK) == 0
    assert train(model, tmp_path / "more", few, *QUICK, "--init-from", start) == 0
    assert serve(model, tmp_path / "new")[0] + 0.3 < serve(model, tmp_path / "more")[0]
    before, after = (load_file(out / "model.safetensors") for out in (trained, tmp_path / "more"))
    assert not torch.equal(before["fc.weight"], after["fc.weight"])


def test_a_continued_drafter_keeps_its_aux_hidden_states_embeddings_and_own_head(model, tmp_path):
    start = tiny.write_drafter(tmp_path / "start", aux_layer_ids=(0, 3, 8), norm_before_fc=True)
    data = write_lines(tmp_path / "few.jsonl", *PROMPTS[:3])
    assert train(model, tmp_path / "out", data, *QUICK, "--init-from", start) == 0
    assert Rig(model, tmp_path / "out").plan.drafter.aux_layer_ids == (0, 3, 8)
    before, after = (load_file(out / "model.safetensors") for out in (start, tmp_path / "out"))
    for name in "d2t", "embed_tokens.weight", "lm_head.weight":
        assert torch.equal(before[name].to(after[name].dtype), after[name])


def test_a_drafter_with_the_targets_head_takes_in_the_tokens_that_it_lacked(model, tmp_path):
    start = tiny.write_drafter(tmp_path / "start")
    tensors, head = (
        load_file(start / "model.safetensors"),
        load_file(model / "model.safetensors")["lm_head.weight"],
    )
    size = len(tensors["d2t"])
    known = torch.arange(12, 12 + size)  # none of which the target says
    tensors |= {"d2t": known - torch.arange(size), "lm_head.weight": head[known]}
    save_file(tensors, start / "model.safetensors")
    data = write_lines(tmp_path / "few.jsonl", *PROMPTS[:3])
    assert train(model, tmp_path / "out", data, *QUICK, "--init-from", start) == 0
    after = load_file(tmp_path / "out" / "model.safetensors")
    drafted = after["d2t"] + torch.arange(size)
    said = {token for e in examples(tmp_path / "out") for token in e.completion_ids.tolist()}
    assert set() < set(drafted.tolist()) - set(known.tolist()) <= said
    assert torch.equal(after["lm_head.weight"], head[drafted].bfloat16())


@pytest.mark.parametrize("family", WRITERS)
def test_every_family_gets_a_drafter_that_serves(model_of, tmp_path, monkeypatch, family):
    """The model card's replay uses bfloat16 features. So few steps cannot allow a near tie."""
    propose = EagleDrafter.propose

    def propose_from_stored_taps(self, block):
        return propose(
            self, replace(block, aux_hidden_states=block.aux_hidden_states.bfloat16().float())
        )

    monkeypatch.setattr(EagleDrafter, "propose", propose_from_stored_taps)
    images = [[tiny.image(seed)] if family in VISION else [] for seed in range(3)]
    chats = [[message(*image, f"Question {n}")] for n, image in enumerate(images)]
    model, data = model_of(family), write_lines(tmp_path / "lines", *chats)
    assert train(model, tmp_path / "out", data, "--max-tokens", 40, "--epochs", 1) == 0
    gain, _ = serve_held_out(data, model, tmp_path / "out", prompt_lookup=True)
    assert gain == pytest.approx(promised(tmp_path / "out")[0], abs=0.01)


def test_what_cannot_work_is_refused_in_a_line(model, data, trained, tmp_path, capsys):
    def refusal(*given):
        assert train(*given) == 1
        return capsys.readouterr().err.splitlines()[-1]

    (tmp_path / "README.md").write_text("mine")
    assert "holds other files" in refusal(model, tmp_path, data)
    assert (tmp_path / "README.md").read_text() == "mine"
    out, eagle = tmp_path / "out", PlainEagle("llama").write(tmp_path / "eagle")
    assert "neither a folder nor a file" in refusal(model, out, tmp_path / "absent")
    assert "only a one-layer Eagle-3" in refusal(model, out, data, "--init-from", eagle)
    assert "width 576, the target's are 32" in refusal(model, out, data, "--init-from", "bundled")
    assert "within --time-budget" in refusal(model, out, data, "--time-budget", "0.001s")
    for seed in range(2):
        (tmp_path / f"{seed}.png").write_bytes(tiny.image(seed))
    assert "takes no images" in refusal(model, out, tmp_path)


def test_features_from_a_folders_earlier_weights_are_not_trusted(tmp_path, capsys):
    data = write_lines(tmp_path / "few.jsonl", *PROMPTS[:3])
    assert train(tiny.write_llama(tmp_path / "tuned"), tmp_path / "out", data, *QUICK) == 0
    retuned = tiny.write_llama(tmp_path / "tuned", dtype=torch.bfloat16)
    assert train(retuned, tmp_path / "out", data, *QUICK) == 1
    assert "features from other weights" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "out" / "features")
    assert train(retuned, tmp_path / "out", data, *QUICK) == 0


@pytest.mark.parametrize(
    "name", ["tokenizer_config.json", "generation_config.json", "additional_chat_templates/a.jinja"]
)
def test_features_from_before_an_edit_of_the_models_files_are_not_trusted(
    model, tmp_path, capsys, name
):
    model, out = shutil.copytree(model, tmp_path / "model"), tmp_path / "out"
    template = (model / "chat_template.jinja").read_text()
    (model / "chat_template.jinja").unlink()
    edit_json(model / "tokenizer_config.json", chat_template=template)
    data = write_lines(tmp_path / "few.jsonl", *PROMPTS[:2])
    assert train(model, out, data, *QUICK) == 0
    if name.endswith(".json"):
        edit = {"chat_template": f"!{template}"} if "tokenizer" in name else {"eos_token_id": 3}
        edit_json(model / name, **edit)
    else:
        (model / name).parent.mkdir()
        (model / name).write_text(template)
    assert train(model, out, data, *QUICK) == 1
    assert f"holds features from another {name.split('/')[0]}" in capsys.readouterr().err


def test_no_run_deletes_a_drafter(model, tmp_path):
    def files(folder):
        return [
            (folder / n).read_bytes() for n in ("config.json", "model.safetensors", "README.md")
        ]

    out, written = tmp_path / "out", []
    for count in 2, 3, 4:
        assert train(model, out, write_lines(tmp_path / "few", *PROMPTS[:count]), *QUICK) == 0
        written.append(files(out))
    assert [files(out / name) for name in ("previous", "previous-2", ".")] == written
    assert len({weights for _, weights, _ in written}) == 3


def test_another_job_in_the_folder_spares_an_unfinished_training(
    model, tmp_path, monkeypatch, capsys
):
    out = tmp_path / "out"
    first, second = (write_lines(tmp_path / str(count), *PROMPTS[:count]) for count in (2, 3))
    with monkeypatch.context() as patch:
        patch.setattr(command, "_evaluate", Mock(side_effect=KeyboardInterrupt))
        assert train(model, out, first, *QUICK) == 130
    assert train(model, out, second, *QUICK, "--max-tokens", 4) == 0
    assert "Resuming" not in capsys.readouterr().out
    assert train(model, out, first, *QUICK) == 0
    assert "Resuming" in capsys.readouterr().out
    assert not any(out.glob("training-state*"))


@pytest.mark.parametrize("text", ["20", "m", "0s", "1d", "1.2.3m"])
def test_a_time_budget_needs_a_number_and_a_unit(model, data, tmp_path, capsys, text):
    with pytest.raises(SystemExit):
        train(model, tmp_path, data, "--time-budget", text)
    assert f"'{text}'" in capsys.readouterr().err
