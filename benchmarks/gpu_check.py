"""Checks and times the GPU path on random weights at Qwen3-8B's size, without Ray or a network.

    python benchmarks/gpu_check.py [--device cpu]

It needs a GPU with 48 GB. With `--device cpu` it makes the same checks at toy size, in Triton's
interpreter, and times nothing. It exits with an error if a check fails.
"""

import argparse
import gc
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from gpu_handover import check_hand_over
from torch import Tensor

from eyrie.actors.plan import PAGE_SIZE, PipelinePlan
from eyrie.actors.stage import StageWorker
from eyrie.cluster.messages import Batch, SamplingParams, ScheduledSeq, pack_pages
from eyrie.cluster.settings import Settings
from eyrie.models import sampling
from eyrie.models.attention import Span
from eyrie.models.backends.interface import Backend
from eyrie.models.backends.select import select_backend
from eyrie.models.device import DeviceConfig
from eyrie.models.loading.weights import Weights
from eyrie.models.target import Target

QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
TOY = dict(zip(QWEN3_8B, (300, 32, 48, 2, 4, 2, 16), strict=True))
CONTEXT, LONG_CONTEXT, PROMPT, NUM_STREAMS = 512, 8192, 2048, 64


@dataclass(frozen=True, kw_only=True)
class InMemory(Target):
    state: Mapping[str, Tensor]

    def weights(self, backend: Backend) -> Weights:
        return Weights(self.state, backend)


def random_model(sizes: dict[str, int], device_config: DeviceConfig) -> torch.nn.Module:
    import transformers  # only now, as it may import Triton, which reads TRITON_INTERPRET once

    torch.manual_seed(0)
    config = transformers.Qwen3Config(**sizes, architectures=["Qwen3ForCausalLM"])
    if device_config.is_cuda:  # at the usual scale, 36 random layers magnify rounding to a tenth
        config.initializer_range = 0.005
    with device_config.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=device_config.dtype)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # fresh norms are ones, which would hide one that is misplaced
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def load_stage(model: torch.nn.Module, device_config: DeviceConfig) -> StageWorker:
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        plan = PipelinePlan.validate(Settings(model=folder, pipeline_parallel_size=1))
    scheduler_config = replace(
        plan.scheduler_config, num_pages=NUM_STREAMS * (CONTEXT // PAGE_SIZE + 1)
    )
    target = InMemory(**vars(plan.target), state=model.state_dict())
    plan = replace(
        plan, target=target, device_config=device_config, scheduler_config=scheduler_config
    )
    return StageWorker(plan, select_backend(device_config), 0, lambda *message: None)


def error_in_logits(stage: StageWorker, token_ids: Tensor, expected: Tensor) -> float:
    """The worst row's, over a prefill, two verifications and two decoding steps."""
    decoder, start, logits = stage.decoder, 0, []
    pages = range(len(token_ids) // PAGE_SIZE, -1, -1)
    for chunk in token_ids.split([len(token_ids) - 9, 4, 3, 1, 1]):
        hidden, _ = decoder.forward(
            decoder.embedding(chunk), [[Span(start, len(chunk), pages)]], (), {}
        )
        logits.append(decoder.head(hidden).float())
        start += len(chunk)
    return float(((torch.cat(logits) - expected).norm(dim=1) / expected.norm(dim=1)).max())


def draws_agree(logits: Tensor, device_config: DeviceConfig) -> bool:
    settings = [(0, 1, 0), (1, 1, 0), (0.7, 0.9, 0), (0.7, 1, 40)]
    draws = [
        sampling.SamplingMetadata(range(5, 9), *how, seed) for seed, how in enumerate(settings)
    ]
    return select_backend(device_config).sample(logits, draws) == sampling.sample(
        logits.cpu(), draws
    )


def milliseconds(work: Callable[[], object], repeats: int = 20) -> float:
    """The median by the host's clock, after two runs to warm up."""
    times = []
    for _ in range(2 + repeats):
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return round(1000 * statistics.median(times[2:]), 2)


WORKLOADS = {  # streams, context, new tokens
    "prefill": (1, 0, PROMPT),
    "decode": (1, CONTEXT, 1),
    "verify": (1, CONTEXT, 4),
    "decode_long": (1, LONG_CONTEXT, 1),
    "decode_many": (NUM_STREAMS, CONTEXT, 1),
}


def time_stage(stage: StageWorker, streams: int, context: int, length: int) -> float:
    """A whole step, from the coordinator's message to the tokens on the host."""
    num_pages, seqs = -(-(context + length) // PAGE_SIZE), []
    for stream in range(streams):
        pages = pack_pages(range(stream * num_pages, (stream + 1) * num_pages))
        token_ids = torch.randint(QWEN3_8B["vocab_size"], (context + length,)).tolist()
        for start in range(0, context, PROMPT):
            chunk = token_ids[start : min(start + PROMPT, context)]
            stage.handle(Batch(0, [ScheduledSeq("", chunk, start, [pages], 0)], [], []), {})
        drafts = length - 1 if context else 0
        seqs.append(
            ScheduledSeq("", token_ids[context:], context, [pages], None, SamplingParams(), drafts)
        )
    return milliseconds(lambda: stage.handle(Batch(0, seqs, [], []), {}))


def time_transformers(model: torch.nn.Module, streams: int, context: int, length: int) -> float:
    token_ids = torch.randint(model.config.vocab_size, (streams, context + length)).to(model.device)
    cache = model(token_ids[:, :context], logits_to_keep=1).past_key_values if context else None

    def step() -> None:
        wanted = length if context else 1
        output = model(token_ids[:, context:], past_key_values=cache, logits_to_keep=wanted)
        output.logits.argmax(-1).tolist()
        if context:
            cache.crop(-length)

    return milliseconds(step, repeats=8)


def share_of_bandwidth(model: torch.nn.Module, decode_ms: float) -> dict[str, float]:
    """A decoding step must read every weight but the embeddings. The limit is a large copy's."""
    weights = sum(p.nbytes for p in model.parameters()) - model.model.embed_tokens.weight.nbytes
    source, copy = torch.randn(2, 2**29, device=model.device)
    limit = 2 * source.nbytes / milliseconds(lambda: copy.copy_(source))
    share = weights / decode_ms / limit
    return {"copy_gb_per_second": round(limit / 1e6), "share_when_decoding": round(share, 3)}


@torch.inference_mode()
def check(device: torch.device) -> tuple[dict[str, object], list[str]]:
    """The figures, and the checks that failed."""
    is_real = device.type == "cuda"
    plain = DeviceConfig(device, torch.bfloat16 if is_real else torch.float32)
    ways = {"plain": plain, "kernels": replace(plain, backend="triton")}
    ways["graphs"] = replace(ways["kernels"], cuda_graphs=True)
    model = random_model(QWEN3_8B if is_real else TOY, plain)
    token_ids = torch.randint(model.config.vocab_size, (300 if is_real else 20,), device=device)
    expected = model(token_ids[None]).logits[0].float()

    errors, times = {}, {}
    for way, device_config in ways.items():
        stage = load_stage(model, device_config)
        errors[way] = error_in_logits(stage, token_ids, expected)
        if is_real:
            times[way] = {name: time_stage(stage, *sizes) for name, sizes in WORKLOADS.items()}
        del stage
        gc.collect()
    # In bfloat16, two right answers differ by rounding. Plain torch shows how much that is.
    allowed = min(0.1, max(1e-5, 1.5 * errors["plain"]))
    failed = [f"logits ({way})" for way, error in errors.items() if not error <= allowed]
    if not draws_agree(expected[:16], ways["kernels"]):
        failed.append("sampling")

    figures: dict[str, object] = {"error_in_logits": errors}
    if is_real:
        times["transformers"] = {n: time_transformers(model, *s) for n, s in WORKLOADS.items()}
        figures |= {"gpu": torch.cuda.get_device_name(), "milliseconds_a_step": times}
        figures |= share_of_bandwidth(model, times["graphs"]["decode"])
    return figures, failed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = torch.device(parser.parse_args().device)
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        sys.exit("torch finds no CUDA GPU; --device cpu checks what can be checked without one")
    figures, failed = check(device)
    print(json.dumps(figures, indent=2), flush=True)
    DeviceConfig.for_serving(device).release_cached_memory()
    print(json.dumps(check_hand_over(device), indent=2))
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
