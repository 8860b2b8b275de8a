"""Whole steps of Qwen3-8B, beside transformers' and beside the GPU's memory bandwidth."""

from typing import Any

import torch

from eyrie.cluster.messages import SamplingParams
from gpu_checks.bench import Bench
from gpu_checks.random_models import load_in_transformers, make_plan, qwen3_8b, with_device
from gpu_checks.workloads import Stepper, Workload, long_workloads, short_workloads

_FILTERS = {
    "top_k 20 and top_p 0.95": SamplingParams(0.7, 0.95, 20),
    "top_p 0.9": SamplingParams(0.7, top_p=0.9),
}


def run(bench: Bench) -> None:
    config, sizes = qwen3_8b(bench), bench.sizes
    plan, short = make_plan(bench, config), short_workloads(sizes)
    sampled = {
        f"{name} with {filters}": short[name]._replace(sampling=sampling)
        for name in ("decode", f"decode {sizes.num_streams} streams")
        for filters, sampling in _FILTERS.items()
    }
    times = Stepper(bench, plan).time(short | sampled | long_workloads(sizes))
    bench.free_memory()
    eager = with_device(plan, cuda_graphs=False)
    Stepper(bench, eager).time({"decode": short["decode"]}, "without graphs, ")
    bench.free_memory()
    model = load_in_transformers(plan, config, bench.dtype)
    if decode_ms := times.get("decode"):
        _note_share_of_bandwidth(bench, model, decode_ms)
    for name, workload in short.items():
        _time_transformers(bench, model, name, workload)


def _note_share_of_bandwidth(bench: Bench, model: Any, decode_ms: float) -> None:
    """A decoding step must read every weight but the embeddings. The limit is a large copy's."""
    num_bytes = sum(p.nbytes for p in model.parameters()) - model.model.embed_tokens.weight.nbytes
    source, copy = torch.randn(2, 2**29, device=bench.device)
    limit = 2 * source.nbytes / bench.time("a copy of 2 GiB", lambda: copy.copy_(source))
    share = num_bytes / decode_ms / limit
    bench.note("decoding reads weights at", f"{share:.0%} of that copy's {limit / 1e6:.0f} GB/s")


def _time_transformers(bench: Bench, model: Any, name: str, workload: Workload) -> None:
    _, start, length = workload.seqs[0]
    shape = len(workload.seqs), start + length
    token_ids = torch.randint(model.config.vocab_size, shape, device=bench.device)
    past = model(token_ids[:, :start], logits_to_keep=1).past_key_values if start else None

    def step() -> None:
        wanted = 1 if workload.is_prefill else length
        output = model(token_ids[:, start:], past_key_values=past, logits_to_keep=wanted)
        output.logits.argmax(-1).tolist()
        if start:
            past.crop(-length)

    bench.time(f"transformers, {name}", step)


PROCESSES = [run]
