"""How far each --kv-cache-dtype moves a model's predictions from those with a float32 cache.

    python benchmarks/kv_quality.py

SmolVLM-256M describes the twelve photos, and SmolLM2-135M reads 4,096 tokens of Python's
language reference. Every type is fed the same tokens. FP8 runs in plain torch, with scales of 1.
Nothing is timed.
"""

import sys
from itertools import cycle
from pathlib import Path
from pydoc_data.topics import topics

import torch
from prompts import MAX_TOKENS, PHOTOS, QUESTIONS, TEXT_MODEL
from tokenizers import Tokenizer

from eyrie.actors.plan import PAGE_SIZE, PipelinePlan
from eyrie.cluster.settings import Settings
from eyrie.models.attention import Span
from eyrie.models.backends.select import select_backend
from eyrie.models.decoder import DecoderSlice

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.kit.quality import complete, completion_logprobs, divergence

SETTINGS = [
    {"kv_cache_dtype": "float16"},
    {"kv_cache_dtype": "bfloat16"},
    {"kv_cache_dtype": "fp8_e4m3", "dtype": "float32"},
    {"kv_cache_dtype": "fp8_e5m2", "dtype": "float32"},
]
CONTEXT, CHUNK = 4096, 1024  # only the last chunk's predictions are compared


@torch.inference_mode()
def text_logprobs(**settings: str) -> torch.Tensor:
    plan = PipelinePlan.build(Settings(model=TEXT_MODEL, drafter="none", **settings))
    target, pages = plan.target, range(CONTEXT // PAGE_SIZE)
    tokenizer = Tokenizer.from_file(str(target.checkpoint.folder / "tokenizer.json"))
    token_ids = torch.tensor(tokenizer.encode(" ".join(topics["specialnames"].split())).ids)
    weights = target.weights(select_backend(plan.device_config))
    decoder = DecoderSlice(weights, target.spec, plan.stages[0], len(pages), PAGE_SIZE)
    for start in range(0, CONTEXT, CHUNK):
        hidden = decoder.embedding(token_ids[start : start + CHUNK])
        hidden, _ = decoder.forward(hidden, [[Span(start, CHUNK, pages)]], (), {})
    return decoder.head(hidden).log_softmax(-1)


def main() -> None:
    prompts = zip((photo.read_bytes() for photo in PHOTOS), cycle(QUESTIONS), strict=False)
    requests = complete(prompts, MAX_TOKENS)
    photos, text = completion_logprobs(requests), text_logprobs()
    print(f"| | KL, on {len(photos)} tokens | Same top token | KL, on the text | Same top token |")
    print("|---|---|---|---|---|")
    for settings in SETTINGS:
        results = (
            divergence(photos, completion_logprobs(requests, **settings)),
            divergence(text, text_logprobs(**settings)),
        )
        figures = " | ".join(f"{kl:.2g} | {agreement:.1%}" for kl, agreement in results)
        print(f"| `{settings['kv_cache_dtype']}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
