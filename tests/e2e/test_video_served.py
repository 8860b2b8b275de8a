"""`eyrie serve` with a real video model."""

import openai
import pytest

from tests.kit.real import slideshow
from tests.kit.server import KEY, Server
from tests.kit.video_oracle import Video, VideoOracle
from tests.kit.videos import video_part

pytestmark = [pytest.mark.ray, pytest.mark.real, pytest.mark.slow]
MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def test_smolvlm2_answers_as_in_transformers(tmp_path):
    clip = Video(slideshow("cat", "rocket", seconds=2))
    questions = "Describe it.", "What is last?"
    with Server(tmp_path, MODEL) as server:
        server.wait_until_ready()
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY)

        def ask(data, question):
            content = [video_part(data), {"type": "text", "text": question}]
            return client.chat.completions.create(
                model=MODEL,
                messages=[{"role": "user", "content": content}],
                temperature=0,
                max_tokens=32,
                extra_body={"return_tokens": True},
            )

        with pytest.raises(openai.BadRequestError, match="video 1 cannot be used"):
            ask(clip[: len(clip) // 2], questions[0])
        first, second = (ask(clip, question) for question in questions)
        assert server.metrics()["encoder_cache_misses_total"] == 4
    assert second.usage.prompt_tokens_details.cached_tokens > 4 * 64
    oracle = VideoOracle(MODEL)
    for question, reply in zip(questions, (first, second), strict=True):
        assert reply.usage.prompt_tokens == oracle.inputs(clip, question).input_ids.shape[1]
        oracle.assert_greedy((clip, question), 32, [t["id"] for t in reply.choices[0].tokens])
