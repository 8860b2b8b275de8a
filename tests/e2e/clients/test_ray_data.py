"""The Ray Data example, on a private Ray, against a real `eyrie serve`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kit.quiet import watched_environment
from tests.kit.real import real_oracle
from tests.kit.server import KEY, PHOTOS

pytestmark = [pytest.mark.real, pytest.mark.ray, pytest.mark.slow]
EXAMPLE = Path(__file__).parents[3] / "examples" / "ray_data.py"


def caption(photo):
    tokens, _ = real_oracle().greedy((photo.read_bytes(), "What is this?"), 24)
    return real_oracle().processor.decode(tokens, skip_special_tokens=True)


def test_ray_data_gets_transformers_captions_and_notes_a_broken_image(tmp_path, smolvlm):
    names, folder, output = ["cat.jpg", "rocket.jpg"], tmp_path / "in", tmp_path / "out"
    folder.mkdir()
    for name in names:
        shutil.copy(PHOTOS / name, folder)
    (folder / "broken.png").write_bytes(b"?")
    with watched_environment(tmp_path) as quiet:
        command = [sys.executable, EXAMPLE, folder, output, "--base-url", f"{smolvlm.url}/v1"]
        environment = os.environ | quiet | {"EYRIE_API_KEY": KEY}
        subprocess.run(command, env=environment, check=True, timeout=600)
    rows = [
        json.loads(line) for file in output.iterdir() for line in file.read_bytes().splitlines()
    ]
    assert [Path(row["path"]).name for row in rows if row["error"]] == ["broken.png"]
    assert {Path(row["path"]).name: row["caption"] for row in rows if not row["error"]} == {
        name: caption(PHOTOS / name) for name in names
    }
