"""Where one stream's step goes, beside the time that reading its weights takes. Run nothing else.

    python benchmarks/step.py

`eyrie serve` decodes at five tiles and 3 drafts. Each worker times its own work, and the client
times the same steps. The difference is spent between the workers: in the links, the coordinator
and Serve.
"""

import time
from collections import Counter
from statistics import mean

import torch
from client import Reply, Server
from prompts import MAX_TOKENS, MODEL, PHOTOS, QUESTIONS
from servers import run_eyrie
from workloads import square

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import DRAFTER, Address
from eyrie.models.backends.cpu.memory import allocate

NUM_DRAFTS, NUM_ROUNDS = 3, 4
FLAGS = {
    "pipeline-parallel-size": "2",
    "num-speculative-tokens": str(NUM_DRAFTS),
    "mm-processor-kwargs": '{"size": {"longest_edge": 1024}}',
}
PROMPTS = list(zip(QUESTIONS, map(square, PHOTOS), strict=False))


def time_replies(server: Server, max_tokens: int) -> tuple[Counter[str], list[Reply]]:
    """The seconds that each worker was busy for all the prompts, and their replies."""
    before = server.busy_seconds()
    replies = [server.ask(*prompt, max_tokens=max_tokens) for prompt in PROMPTS * NUM_ROUNDS]
    return server.busy_seconds() - before, replies


def time_step() -> tuple[dict[str, float], float, float]:
    """Each worker's seconds in a decoding step, the whole step's, and the mean context."""
    with run_eyrie(MODEL, *(f"--{name}={value}" for name, value in FLAGS.items())) as server:
        for prompt in PROMPTS:  # from now on, every prefix is cached
            server.ask(*prompt)
        for_first_tokens, _ = time_replies(server, max_tokens=1)
        steps_before = server.metric("decode_steps")
        for_all_tokens, replies = time_replies(server, MAX_TOKENS)
        num_steps = server.metric("decode_steps") - steps_before
    busy = {name: s / num_steps for name, s in (for_all_tokens - for_first_tokens).items()}
    step = sum(reply.arrivals[-1] - reply.arrivals[0] for reply in replies) / num_steps
    return busy, step, mean(reply.num_prompt_tokens + reply.num_tokens / 2 for reply in replies)


def bytes_read(plan: PipelinePlan, address: Address, context: float) -> float:
    """A step's 16-bit weights and float32 KV. The drafter reads its layer once for each draft."""
    spec = plan.target.spec
    if address == DRAFTER:
        tensors = plan.drafter.weights(plan.device_config).tensors
        readings = {"fc": 1, "layers": NUM_DRAFTS, "lm_head": NUM_DRAFTS}
        return 2 * sum(readings.get(n.split(".")[0], 0) * t.numel() for n, t in tensors.items())
    layers = plan.stages[address.rank]
    weights = sum(spec.layer_costs[layer] for layer in layers)
    return 2 * weights + 4 * context * spec.kv_size_per_token * len(layers) / spec.num_layers


def measure_bandwidth() -> float:
    """Bytes per second, from the fastest of several sums over a gigabyte on every core."""
    numbers, best = allocate(torch.Size([250_000_000]), torch.float32).fill_(1), float("inf")
    for _ in range(20):
        started = time.perf_counter()
        numbers.sum()
        best = min(best, time.perf_counter() - started)
    return numbers.nbytes / best


def main() -> None:
    (busy, step, context), bandwidth = time_step(), measure_bandwidth()
    plan = PipelinePlan.build(Settings.parse({"model": MODEL, **FLAGS}))
    workers = [*(Address("stage", rank) for rank in range(len(plan.stages))), DRAFTER]
    rows = [(str(a), busy[str(a)], bytes_read(plan, a, context)) for a in workers]
    _, seconds, sizes = zip(*rows, strict=True)
    rows += [("between the workers", step - sum(seconds), 0), ("whole step", step, sum(sizes))]
    print(f"| | Takes, ms | Reads, MB | At {bandwidth / 1e9:.0f} GB/s, ms |\n|---|---|---|---|")
    for name, taken, size in rows:
        print(f"| {name} | {1e3 * taken:.1f} | {size / 1e6:.0f} | {1e3 * size / bandwidth:.1f} |")


if __name__ == "__main__":
    main()
