"""One stream's decoding on random weights of Qwen3.5-0.8B's shape: Eyrie, llama.cpp, transformers.

    python benchmarks/qwen3_5.py PATH/TO/llama-server

Nothing drafts, since a random head is never right. transformers gets the dtype that is fastest on
this CPU. The contestants take turns. It needs 4 GB of temporary files and 12 GB of memory.
"""

import argparse
import random
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from client import Server
from large_model import INT8, find_tokenizer, make_weights, save_checkpoint
from servers import run_eyrie, run_llama_cpp, take_turns
from to_gguf import write_text
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "vocab_size": 248320,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
NO_DRAFTS = "--drafter", "none", "--no-prompt-lookup"
EYRIE_FLAGS = {"F16": ("16 bits", ()), "Q8_0": ("int8", INT8)}  # by llama.cpp's type


def write_model(folder: Path, kinds: list[str], num_layers: int) -> None:
    config = Qwen3_5TextConfig(**SHAPE | {"num_hidden_layers": num_layers})
    weights = make_weights(config)
    save_checkpoint(
        folder, {name: each.clone() for name, each in weights.items()}, config.to_dict()
    )
    for kind in kinds:
        write_text(config, find_tokenizer(), weights, folder / f"{kind}.gguf", kind)


class Transformers:
    """As much of a `Server` as a race needs."""

    def __init__(self, folder: Path, dtype: str) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    def time_completion(self, prompt: list[int], max_tokens: int) -> float:
        started = time.perf_counter()
        with torch.inference_mode():
            token_ids = self._model.generate(
                torch.tensor([prompt]), max_new_tokens=max_tokens, do_sample=False
            )
        assert token_ids.shape[1] == len(prompt) + max_tokens
        return time.perf_counter() - started

    def suspend(self) -> None:
        """It does nothing between its turns."""

    resume = suspend


def time_decoding(contestant: Server | Transformers, prompt: list[int], num_tokens: int) -> float:
    """Tokens per second. The first call warms up, and leaves the other two the same to prefill."""
    _, one_s, all_s = (contestant.time_completion(prompt, n) for n in (2, 1, 1 + num_tokens))
    return num_tokens / (all_s - one_s)


def find_fastest_dtype(folder: Path) -> str:
    speeds = {
        dtype: time_decoding(Transformers(folder, dtype), [1000], 8)
        for dtype in ("bfloat16", "float16", "float32")
    }
    print("transformers in a short trial:", ", ".join(f"{d} {s:.3g}" for d, s in speeds.items()))
    return max(speeds, key=speeds.__getitem__)


def measure(
    contestant: Server | Transformers, options: argparse.Namespace, speeds: list[float]
) -> Iterator[None]:
    for seed in range(options.runs):
        prompt = random.Random(seed).choices(range(1000, 40000), k=options.prompt_tokens)
        speeds.append(time_decoding(contestant, prompt, options.new_tokens))
        yield


def race(folder: Path, kind: str, dtype: str, options: argparse.Namespace) -> None:
    name, flags = EYRIE_FLAGS[kind]
    with ExitStack() as running:
        contestants = (
            running.enter_context(run_eyrie(str(folder), *NO_DRAFTS, *flags)),
            running.enter_context(run_llama_cpp(options.llama_server, folder / f"{kind}.gguf")),
            Transformers(folder, dtype),
        )
        speeds = {contestant: [] for contestant in contestants}
        take_turns({each: measure(each, options, own) for each, own in speeds.items()})
    ours, *others = speeds.values()
    cells = [f"{name}: {median(ours):.3g}"]
    for label, theirs in zip((kind, dtype), others, strict=True):
        lead = median(a / b for a, b in zip(ours, theirs, strict=True))
        cells += f"{label}: {median(theirs):.3g}", f"{lead:.2f}x"
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("llama_server", type=lambda path: Path(path).resolve())
    parser.add_argument("--kinds", nargs="+", choices=EYRIE_FLAGS, default=list(EYRIE_FLAGS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument(
        "--layers", type=int, default=SHAPE["num_hidden_layers"], help="4 is a quick check"
    )
    options = parser.parse_args()
    with TemporaryDirectory() as name:
        with ProcessPoolExecutor(1) as apart:  # so that its memory is given back
            apart.submit(write_model, Path(name), options.kinds, options.layers).result()
        dtype = find_fastest_dtype(Path(name))
        print("| Eyrie, tokens per second | llama.cpp | Lead | transformers | Lead |")
        print("|---|---|---|---|---|")
        for kind in options.kinds:
            race(Path(name), kind, dtype, options)


if __name__ == "__main__":
    main()
