"""Sampling defaults: the request's, then the server's, then the checkpoint's."""

import json
import shutil

import pytest

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.settings import Settings
from eyrie.deploy.engine.inputs import InputProcessor
from tests.kit.rig import admit

QWENS = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}


@pytest.fixture
def ask(text_model, tmp_path):
    def ask(config, override=None, **fields):
        shutil.copytree(text_model, tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        settings = Settings(model=str(tmp_path), override_generation_config=override or {})
        input_processor = InputProcessor(settings, PipelinePlan.build(settings))
        request = admit(input_processor, "Hi", **{"temperature": None, "max_tokens": None} | fields)
        penalty = (
            request.logits_state.prepare_step([])[1].repetition_penalty
            if request.logits_state
            else 1
        )
        how = request.sampling
        return how.temperature, how.top_p, how.top_k, how.min_p, penalty, request.max_tokens

    return ask


def test_without_a_word_from_anyone_the_defaults_are_openais(ask):
    assert ask({}) == (1, 1, 0, 0, 1, 504)


def test_the_checkpoint_fills_in_what_a_request_leaves_out(ask):
    config = QWENS | {"min_p": 0.1, "max_new_tokens": 40}
    assert ask(config) == (0.7, 0.8, 20, 0.1, 1.05, 40)
    neutral = {"temperature": 0, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert ask(config, **neutral, max_tokens=99) == (0, 1, 0, 0, 1, 99)
    assert ask(config, min_tokens=50)[-1] == 50
    assert ask({"max_new_tokens": 2048})[-1] == 504


def test_the_servers_override_comes_between_them(ask):
    assert ask(QWENS, {"temperature": 1, "top_k": 5}, top_k=7) == (1, 0.8, 7, 0, 1.05, 504)


def test_a_checkpoint_that_turns_sampling_off_is_greedy(ask):
    assert ask(QWENS | {"do_sample": False})[0] == 0


def test_a_senseless_default_is_left_out_with_a_warning(ask, caplog):
    assert ask({"top_p": 0, "top_k": None, "temperature": 0.5})[:3] == (0.5, 1, 0)
    assert "generation_config.json's top_p" in caplog.text
