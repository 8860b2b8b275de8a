"""How far each precision moves SmolVLM-256M's predictions from those of its 16-bit weights.

    python benchmarks/quality.py

The 16-bit model describes the twelve photos. Every precision is then fed those same tokens.
Nothing is timed.
"""

import sys
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

from prompts import MAX_TOKENS, MODEL, PHOTOS, QUESTIONS

from eyrie.models.loading.checkpoint import Checkpoint

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.kit.quality import complete, completion_logprobs, divergence
from tests.kit.quantized import formats, write_quantized

# 128, the usual size of a group, does not divide this model's hidden size.
FORMATS = formats(group_size=64, block=(128, 128))
CHECKPOINTS = ["W8A8", "FP8_DYNAMIC", "W4A16_ASYM", "NVFP4"]


def main() -> None:
    prompts = zip((photo.read_bytes() for photo in PHOTOS), cycle(QUESTIONS), strict=False)
    requests = complete(prompts, MAX_TOKENS)
    exact = completion_logprobs(requests)
    print(f"| On {len(exact)} tokens | Mean KL | Same top token |\n|---|---|---|")

    def report(name: str, **settings: str) -> None:
        kl, agreement = divergence(exact, completion_logprobs(requests, **settings))
        print(f"| {name} | {kl:.2g} | {agreement:.1%} |", flush=True)

    for name in "int8", "fp8":
        report(f"--quantization {name}", quantization=name)
    for name in CHECKPOINTS:
        with TemporaryDirectory() as folder:
            model, _ = write_quantized(Checkpoint.find(MODEL).folder, Path(folder), FORMATS[name])
            report(name, model=str(model))


if __name__ == "__main__":
    main()
