"""Eyrie against llama.cpp on random weights of Qwen3-1.7B's shape, without a drafter.

    python benchmarks/large_model.py PATH/TO/llama-server

race.py runs it too. It needs 8 GB of temporary files. At each precision the servers take turns.
"""

import json
import random
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from client import Server
from prompts import MODEL
from servers import run_eyrie, run_llama_cpp, take_turns

PROMPT_TOKENS, NEW_TOKENS, GROUP_SIZE = 512, 32, 128
SHAPE = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
INT8 = "--quantization", "int8"
# For each of llama.cpp's types, the ways to run Eyrie on weights of that width.
CONTESTANTS = {
    "F16": {"16 bits": ()},
    "Q8_0": {"int8": INT8},
    "Q4_0": {"W4A16 with int8": INT8, "W4A16": ()},
}


def find_tokenizer() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns="*.json"))


def make_weights(config: Any) -> dict[str, Any]:
    """Random tensors in bfloat16. Those that have one shape are one object."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        shapes = {
            n: p.shape for n, p in AutoModelForCausalLM.from_config(config).named_parameters()
        }
    torch.manual_seed(0)
    numbers = {
        s: (0.02 * torch.randn(s) + (len(s) == 1)).bfloat16()
        for s in dict.fromkeys(shapes.values())
    }
    return {name: numbers[shape] for name, shape in shapes.items()}


def save_checkpoint(folder: Path, tensors: dict[str, Any], config: dict[str, Any]) -> None:
    from safetensors.torch import save_file

    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(find_tokenizer() / name, folder)


def write_model(folder: Path, kind: str) -> None:
    """Eyrie's checkpoint, and model.gguf beside it."""
    import torch
    from to_gguf import write_text
    from transformers import Qwen3Config

    config = Qwen3Config(**SHAPE)
    weights = make_weights(config)
    write_text(config, find_tokenizer(), weights, folder / "model.gguf", kind)

    stored, raw = {}, config.to_dict()
    for name, weight in weights.items():
        if kind == "Q4_0" and name.endswith("_proj.weight"):
            rows, columns = weight.shape
            codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
            stored[f"{name}_packed"] = codes.view(torch.int32)
            stored[f"{name}_scale"] = weight.new_full((rows, columns // GROUP_SIZE), 0.004)
        else:
            stored[name] = weight.clone()
    if kind == "Q4_0":
        groups = {"0": {"weights": {"num_bits": 4, "type": "int", "group_size": GROUP_SIZE}}}
        scheme = {"format": "pack-quantized", "config_groups": groups}
        raw["quantization_config"] = {"quant_method": "compressed-tensors", **scheme}
    save_checkpoint(folder, stored, raw)


def measure(server: Server, num_runs: int, results: list[tuple[float, float]]) -> Iterator[None]:
    """For each run, adds the tokens per second in prefill, and in decoding after that prompt."""
    server.time_completion(list(range(100, 132)), 4)  # to warm up
    for seed in range(num_runs):
        yield
        prompt = random.Random(seed).choices(range(1000, 40000), k=PROMPT_TOKENS)
        prefill_s = server.time_completion(prompt, 1)
        yield
        cached_s, decode_s = (server.time_completion(prompt, n) for n in (1, 1 + NEW_TOKENS))
        results.append((PROMPT_TOKENS / prefill_s, NEW_TOKENS / (decode_s - cached_s)))


def race_large_model(llama_server: Path, num_runs: int = 3) -> None:
    print("| Eyrie | llama.cpp | Prefill, tokens per second | Lead | Decoding | Lead |")
    print("|---|---|---|---|---|---|")
    for kind, contestants in CONTESTANTS.items():
        with TemporaryDirectory() as folder, ExitStack() as running:
            with ProcessPoolExecutor(1) as apart:  # so that its memory is given back
                apart.submit(write_model, Path(folder), kind).result()
            starts = [run_eyrie(folder, *flags) for flags in contestants.values()]
            starts.append(run_llama_cpp(llama_server, Path(folder, "model.gguf")))
            results = {running.enter_context(start): [] for start in starts}
            take_turns({server: measure(server, num_runs, own) for server, own in results.items()})
        runs = list(zip(*results.values(), strict=True))
        for number, name in enumerate(contestants):
            cells = [name, kind]
            for figure in 0, 1:
                pairs = [(run[number][figure], run[-1][figure]) for run in runs]
                ours, theirs = map(median, zip(*pairs, strict=True))
                cells += (
                    f"{ours:.3g} against {theirs:.3g}",
                    f"{median(a / b for a, b in pairs):.2f}x",
                )
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    race_large_model(Path(sys.argv[1]).resolve())
