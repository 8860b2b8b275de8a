"""`eyrie train-drafter` on tiny models, in seconds."""

import json
import re

from safetensors.torch import load_file, save_file

from eyrie.deploy.cli.main import main
from eyrie.models.training.features import Example
from tests.kit import tiny

CALLING_TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}</tool_call>{% endfor %}{% endfor %}a:'
)


def write_learnable_model(folder):
    """It uses few tokens, each mostly decided by the last, so it can be learnt in seconds."""
    tiny.write_llama(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"] *= 2
    tensors["lm_head.weight"][:12] *= 4
    tensors["lm_head.weight"][12:] = 0
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def arguments(model, out, data, *more):
    return ["train-drafter", *map(str, [model, "--out", out, "--data", data, *more])]


def train(*given):
    return main(arguments(*given))


def write_lines(path, *conversations):
    """Each is a list of messages, or a user's one question."""
    lists = ([{"role": "user", "content": c}] if isinstance(c, str) else c for c in conversations)
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in lists))
    return path


def examples(out):
    return [Example.load(path) for path in sorted((out / "features").iterdir())]


def fact(out, name):
    return re.search(f"- {name}: `(.*)`", (out / "README.md").read_text())[1]


def promised(out):
    """The model card's acceptance length, and each draft's acceptance rate."""
    gain, *shares = re.findall(r"[\d.]+", (out / "README.md").read_text().splitlines()[-1])
    return float(gain), [float(share) / 100 for share in shares]
