"""Eight streams on four rank-16 adapters, against eight on the base model. Run nothing else.

    python benchmarks/lora.py

The adapters are random, in float32 as PEFT saves them, and on all seven matrices of every decoder
layer. One server takes the two kinds of round in turn, and each figure is a median over the rounds.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from client import Reply, Server
from prompts import MODEL, PHOTOS, QUESTIONS
from safetensors.torch import save_file
from servers import PLAIN, run_eyrie
from workloads import square

from eyrie.models.loading.checkpoint import Checkpoint

ADAPTERS, RANK = ["a", "b", "c", "d"], 16
NUM_STREAMS, NUM_TOKENS, NUM_ROUNDS = 8, 64, 5
IMAGES = list(map(square, PHOTOS[3:7]))


def write_adapter(folder: Path) -> None:
    """It changes each weight by a few percent."""
    tensors = {}
    for name, weight in Checkpoint.find(MODEL).tensors().meta_tensors().items():
        if name.startswith("model.text_model.layers.") and weight.ndim == 2:
            module, (out_features, in_features) = name.removesuffix(".weight"), weight.shape
            a = (2 * torch.rand(RANK, in_features) - 1) / in_features**0.5
            tensors[f"base_model.model.{module}.lora_A.weight"] = a
            b = 0.02 * torch.randn(out_features, RANK)
            tensors[f"base_model.model.{module}.lora_B.weight"] = b
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def run_round(
    server: Server, models: list[str], number: int, num_tokens: int = NUM_TOKENS
) -> tuple[float, float]:
    """The tokens per second of all the streams, and the tokens that one gets from a step."""

    def ask(stream: int) -> Reply:
        question = QUESTIONS[(number + stream // len(IMAGES)) % len(QUESTIONS)]
        fields = {"model": models[stream % len(models)], "max_tokens": num_tokens}
        return server.ask(question, IMAGES[stream % len(IMAGES)], ignore_eos=True, **fields)

    steps_before, started = server.metric("decode_steps"), time.perf_counter()
    with ThreadPoolExecutor(NUM_STREAMS) as streams:
        total = sum(reply.num_tokens for reply in streams.map(ask, range(NUM_STREAMS)))
    seconds, num_steps = time.perf_counter() - started, server.metric("decode_steps") - steps_before
    return total / seconds, (total - NUM_STREAMS) / num_steps


def compare(label: str, *flags: str) -> None:
    with run_eyrie(*flags) as server:
        for models in [MODEL], ADAPTERS:  # from now on, every image's prefix is cached
            run_round(server, models, 0, num_tokens=16)
        rounds = [
            (*run_round(server, [MODEL], number), *run_round(server, ADAPTERS, number))
            for number in range(NUM_ROUNDS)
        ]
    base, base_step, adapted, adapted_step = map(median, zip(*rounds, strict=True))
    ratio = median(adapted / base for base, _, adapted, _ in rounds)
    speeds = f"{base:.0f} | {adapted:.0f} | {ratio:.2f}"
    print(f"| {label} | {speeds} | {adapted_step:.2f} against {base_step:.2f} |", flush=True)


def main() -> None:
    torch.manual_seed(0)
    with TemporaryDirectory() as folder:
        for name in ADAPTERS:
            write_adapter(Path(folder, name))
        flags = "--lora-modules", *(f"{name}={Path(folder, name)}" for name in ADAPTERS)
        print("| | Base, tokens per second | Four adapters | Ratio | Tokens per step |")
        print("|---|---|---|---|---|")
        compare("With the drafter", *flags)
        compare("Without speculation", *flags, *PLAIN)


if __name__ == "__main__":
    main()
