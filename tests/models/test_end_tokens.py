"""The tokens that end a reply."""

import json
import shutil

import pytest

from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.target import Target
from tests.kit.edits import edit_json
from tests.kit.tiny import EOS


@pytest.mark.parametrize(
    ("family", "token"),
    [("qwen3_5", "<|im_end|>"), ("gemma4", "<turn|>"), ("gemma4_text", "<turn|>")],
)
def test_a_turn_ends_although_the_config_names_only_the_end_of_a_document(
    model_of, tmp_path, family, token
):
    copy = shutil.copytree(model_of(family), tmp_path / "copy")
    tokenizer = json.loads((copy / "tokenizer.json").read_text())
    added = [*tokenizer["added_tokens"], {"id": 300, "content": token}]
    edit_json(copy / "tokenizer.json", added_tokens=added)
    assert Target.read(Checkpoint.find(str(copy))).eos_token_ids == {EOS, 300}
