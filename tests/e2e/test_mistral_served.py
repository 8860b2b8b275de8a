"""A tiny Mistral Large 3 and its drafter, in Mistral's own format, through `eyrie serve`."""

import openai
import pytest

from tests.kit.eagle import PlainEagle
from tests.kit.mistral_models import LATENT, MistralOracle
from tests.kit.rig import message
from tests.kit.server import KEY, Server
from tests.kit.tiny import TALL, WIDE

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_large_3_answers_as_transformers_does_on_three_stages(tmp_path):
    oracle = MistralOracle(tmp_path / "large", "Large 3", quantization="FP8_BLOCK", num_shards=4)
    eagle = PlainEagle("mistral4", **LATENT | {"num_hidden_layers": 1, "first_k_dense_replace": 0})
    drafter = eagle.write_as_mistral_does(tmp_path / "eagle", "fp8 by tensor")
    name, parts = str(oracle.folder), ("A", WIDE, TALL, "?")
    flags = "--drafter", str(drafter), "--stage-layers", "2,3,3", "--max-num-batched-tokens", "9"
    with Server(tmp_path, name, *flags) as server:
        server.wait_until_ready()
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
        for _ in "cold", "cached":
            reply = client.chat.completions.create(
                model=name, messages=[message(*parts)], temperature=0, max_tokens=16
            )
            assert reply.choices[0].message.content == oracle.text(parts, 16)
        metrics = server.metrics()
        assert metrics["prefix_cache_hits_total"] > 0
        assert metrics["spec_decode_num_drafts_total"] > 0
        assert sum(worker["role"] == "stage" for worker in server.workers()) == 3
        assert "takes no image embeddings" not in server.log
