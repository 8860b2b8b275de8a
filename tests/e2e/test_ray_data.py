"""The Ray Data example, on a private Ray, against the real routes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.kit.live import MODEL, live_server
from tests.kit.quiet import watched_environment
from tests.kit.rig import chat
from tests.kit.server import KEY
from tests.kit.tiny import TALL, WIDE

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray_data.py"


@pytest.mark.ray
@pytest.mark.slow
def test_ray_data_gets_the_captions_of_single_requests(tmp_path, vision_model):
    pytest.importorskip("pyarrow", reason="the example needs ray[data]")
    images, folder, output = {"wide.png": WIDE, "tall.png": TALL}, tmp_path / "in", tmp_path / "out"
    folder.mkdir()
    for name, content in (images | {"broken.png": b"?"}).items():
        (folder / name).write_bytes(content)
    with live_server(vision_model, api_key=KEY) as (url, _), watched_environment(tmp_path) as quiet:
        quiet["PYTHONPATH"] = os.pathsep.join([quiet["PYTHONPATH"], *filter(None, sys.path)])
        command = [sys.executable, EXAMPLE, folder, output, "--base-url", f"{url}/v1"]
        environment = os.environ | quiet | {"EYRIE_API_KEY": KEY}
        subprocess.run(command, env=environment, check=True, timeout=600)
        api = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY).chat.completions
        replies = {
            name: api.create(model=MODEL, **chat(image, "What is this?", max_tokens=24))
            for name, image in images.items()
        }
    rows = [
        json.loads(line) for file in output.iterdir() for line in file.read_bytes().splitlines()
    ]
    assert [Path(row["path"]).name for row in rows if row["error"]] == ["broken.png"]
    assert {Path(row["path"]).name: row["caption"] for row in rows if not row["error"]} == {
        name: reply.choices[0].message.content for name, reply in replies.items()
    }
