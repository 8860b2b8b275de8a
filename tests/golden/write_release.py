"""Has a released Eyrie write each kind of file that users keep, for `tests/test_released_files.py`.

Run it from the root of a checkout of that release, with the folder to write as its argument:

    PYTHONPATH=. python path/to/write_release.py path/to/tests/golden/e7f3fd7

It imports the names that commit e7f3fd7 has.
"""

import json
import os
import shutil
import sys
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import yaml
from eyrie.deploy.training import command

from eyrie.cluster.settings import Settings
from eyrie.deploy.cli import main
from eyrie.models.training.trainer import Trainer
from tests.kit import tiny

LOW = {"type": "image_url", "image_url": {"url": "image.png", "detail": "low"}}
TURNS = [("user", "One"), ("assistant", "Two"), ("user", "Three")]
RECORDS = [
    {"messages": [{"role": "user", "content": 'é😀 "/\\\n\t\x1f\u2028', "name": "Ann"}]},
    {"messages": [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]},
    {"messages": [{"role": role, "content": text} for role, text in TURNS]},
    {"messages": [{"role": "user", "content": [LOW, {"type": "text", "text": "?"}]}]},
]
SETTINGS = {
    "model": "target", "host": "0.0.0.0", "port": 8001, "pipeline-parallel-size": 2,
    "stage_layers": [5, 3], "stage-cores": "0|1", "num_encoders": 2, "num_nodes": 1,
    "autoscaling_config": {"max_replicas": 2}, "worker_resources": {"stage-1": "big"},
    "placement_timeout": 5, "num_gpus": 0, "gpu_memory_utilization": 0.8, "enforce_eager": True,
    "tensor_transport": "socket", "drafter": "drafter", "num_speculative_tokens": 2,
    "speculative_config": {"method": "eagle3"}, "max_model_len": 100, "max_num_seqs": 4,
    "max_waiting_requests": 8, "request_timeout": 9, "stall_timeout": 10, "drain_timeout": 11,
    "max_num_batched_tokens": 32, "mm_processor_kwargs": {"do_image_splitting": False},
    "limit_mm_per_prompt": {"image": 4}, "dtype": "float32", "kv_cache_memory_bytes": 10**6,
    "encoder_cache_memory_bytes": 10**5, "served_model_name": "m", "chat_template": "{{ x }}",
    "override_generation_config": {"temperature": 0.7}, "tool_call_parser": "hermes",
    "reasoning_parser": False, "image_links": "none", "api_key": "not-a-secret",
    "allowed_origins": ["https://app.example"], "ray_address": "auto",
}  # fmt: skip


def train(out, data, *more):
    flags = "--out", out, "--data", data, "--max-tokens", "4", "--epochs", "2", "--questions", "1"
    return main(["train-drafter", "target", *flags, *more])


def interrupted(trainer, deadline, real=Trainer.train):
    yield from islice(real(trainer, deadline), 2)
    raise KeyboardInterrupt


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    os.chdir(folder)
    tiny.write_idefics3(Path("target"))
    Path("image.png").write_bytes(tiny.WIDE)
    Path("data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    Path("images").mkdir()
    for name in "WIDE", "TALL":
        Path(f"images/{name.lower()}.png").write_bytes(getattr(tiny, name))

    # One folder was interrupted. The other is finished, and continued a drafter with other layers.
    with (
        patch.object(Trainer, "train", interrupted),
        patch.object(command, "_SECONDS_BETWEEN_SAVES", 0),
    ):
        assert train("interrupted", "data.jsonl") == 130
    tiny.write_drafter(Path("start"), taps=(0, 3, 8))
    assert train("drafter", "images", "--init-from", "start") == 0
    shutil.rmtree("start")

    Path("settings.yaml").write_text(yaml.safe_dump(SETTINGS, sort_keys=False))
    Path("settings.json").write_text(Settings.parse(SETTINGS).model_dump_json(indent=2) + "\n")
