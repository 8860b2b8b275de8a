"""Adapters of real SmolVLM through `eyrie serve`, against peft."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from eyrie.cluster.settings import DEFAULT_MODEL, ONE_TILE
from tests.kit.adapters import Adapted
from tests.kit.oracle import NEAR_TIE
from tests.kit.real import CAT, PROMPTS, real_oracle
from tests.kit.server import KEY, PHOTOS, Server

pytestmark = [pytest.mark.real, pytest.mark.ray, pytest.mark.slow]
EXAMPLE = Path(__file__).parents[2] / "examples" / "openai_adapters.py"
PARTS = PROMPTS[1]
# As in SmolVLM's own recipe for fine-tuning, where they match parts of the tower too.
MODULES = [f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")]


def test_an_adapter_as_the_model_with_another_beside_it(tmp_path):
    options = {"std": 0.03, "image_settings": ONE_TILE, "r": 16, "lora_alpha": 32}
    oracles = {
        "lora": Adapted(DEFAULT_MODEL, tmp_path / "lora", **options),
        "dora": Adapted(
            DEFAULT_MODEL,
            tmp_path / "dora",
            seed=1,
            use_dora=True,
            target_modules=MODULES,
            **options,
        ),
    }
    flags = "--enable-lora", "--lora-modules", "dora=dora", "-pp", "2"
    with Server(tmp_path, "lora", *flags, "--mm-processor-kwargs", json.dumps(ONE_TILE)) as server:
        server.wait_until_ready()
        assert "Adapter 'dora': DoRA on 246 modules" in server.log
        texts = {}
        with server.client() as client:
            for name, oracle in oracles.items():
                reply = client.chat(
                    PARTS[1], images=[CAT], model=name, temperature=0, max_tokens=32
                )
                logits = oracle.forward(PARTS, reply.token_ids[:-1])[0][-len(reply.token_ids) :]
                chosen = logits[range(len(logits)), reply.token_ids]
                assert (logits.amax(1) - chosen).max() < NEAR_TIE
                assert reply.token_ids != real_oracle().greedy(PARTS, 32)[0]
                texts[name] = reply.text.strip()
        assert server.metrics()["spec_decode_num_accepted_tokens_total"] > 0
        environment = os.environ | {"OPENAI_BASE_URL": f"{server.url}/v1", "EYRIE_API_KEY": KEY}
        command = [sys.executable, EXAMPLE, PHOTOS / "cat.jpg", PARTS[1]]
        printed = subprocess.check_output(command, env=environment, text=True)
        assert printed == "".join(f"{name}: {text}\n" for name, text in texts.items())
