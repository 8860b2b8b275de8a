"""Where one stream's step goes, beside the time that reading its weights takes. Run nothing else.

    python benchmarks/step.py

The workers are timed in this process, at five tiles and 3 drafts. Then the same answers come from
`eyrie serve`, and what a step takes beyond the workers is put down to links and Serve.
"""

import asyncio
import time
from collections import defaultdict
from statistics import mean

import torch
from prompts import MAX_TOKENS, MODEL, PHOTOS, QUESTIONS
from servers import run_eyrie
from workloads import square

from eyrie.actors.local import LocalPipeline
from eyrie.actors.plan import PipelinePlan
from eyrie.actors.worker import Tensors, Worker
from eyrie.cluster.messages import Batch, DraftInput, Message
from eyrie.cluster.scheduler.scheduler import Scheduler
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import DRAFTER, Address
from eyrie.deploy.api.protocol.bodies import ChatBody
from eyrie.deploy.engine.inputs import InputProcessor
from eyrie.models.backends.cpu.memory import allocate

NUM_DRAFTS = 3
FLAGS = {
    "pipeline-parallel-size": "2",
    "num-speculative-tokens": str(NUM_DRAFTS),
    "mm-processor-kwargs": '{"size": {"longest_edge": 1024}}',
}
PROMPTS = list(zip(QUESTIONS, map(square, PHOTOS), strict=False))


class Timed:
    def __init__(self, worker: Worker, seconds: list[float]) -> None:
        self._worker, self._seconds = worker, seconds

    def handle(self, message: Message, tensors: Tensors) -> None:
        started = time.perf_counter()
        self._worker.handle(message, tensors)
        batch = message.batch if isinstance(message, DraftInput) else message
        if isinstance(batch, Batch) and batch.seqs[0].num_drafts:
            self._seconds.append(time.perf_counter() - started)


def time_workers(settings: Settings, plan: PipelinePlan) -> tuple[dict[Address, float], float]:
    """Each one's mean step of verification, and the mean length of the context."""
    pipeline, input_processor = LocalPipeline(plan), InputProcessor(settings, plan)
    seconds, lengths = defaultdict[Address, list[float]](list), []
    pipeline.by_address = {a: Timed(w, seconds[a]) for a, w in pipeline.by_address.items()}
    scheduler = Scheduler(plan.scheduler_config, has_drafter=True)
    for question, photo in PROMPTS:
        parts = [
            {"type": "image_url", "image_url": {"url": photo}},
            {"type": "text", "text": question},
        ]
        body = {"messages": [{"role": "user", "content": parts}], "temperature": 0}
        limited = ChatBody.parse(body | {"max_tokens": MAX_TOKENS})
        (request,), _ = asyncio.run(input_processor.admit(limited))
        scheduler.add(request)
        while orders := scheduler.schedule():
            for report in [report for order in orders for report in pipeline.run(order)]:
                scheduler.apply(report)
            lengths.append(len(request.token_ids))
    return {a: mean(each) for a, each in seconds.items() if each}, mean(lengths)


def time_served_step() -> float:
    with run_eyrie(MODEL, *(f"--{name}={value}" for name, value in FLAGS.items())) as server:
        server.ask(QUESTIONS[0])  # to warm up
        before = server.metric("decode_steps")
        arrivals = [server.ask(*prompt).arrivals for prompt in PROMPTS]
        num_steps = server.metric("decode_steps") - before
    return sum(each[-1] - each[0] for each in arrivals) / num_steps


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


def bytes_a_second() -> float:
    """The best of several plain sums over a gigabyte, on every core."""
    numbers, best = allocate(torch.Size([250_000_000]), torch.float32).fill_(1), float("inf")
    for _ in range(20):
        started = time.perf_counter()
        numbers.sum()
        best = min(best, time.perf_counter() - started)
    return numbers.nbytes / best


def main() -> None:
    served, bandwidth = time_served_step(), bytes_a_second()
    settings = Settings.parse({"model": MODEL, **FLAGS})
    plan = PipelinePlan.build(settings)
    workers, context = time_workers(settings, plan)
    print(f"| | Takes, ms | Reads, MB | At {bandwidth / 1e9:.0f} GB/s, ms |\n|---|---|---|---|")
    sizes = {address: bytes_read(plan, address, context) for address in workers}
    rows = [(str(address), workers[address], sizes[address]) for address in workers]
    rows.append(("links, coordinator and Serve", served - sum(workers.values()), 0))
    for name, seconds, size in [*rows, ("a step over HTTP", served, sum(sizes.values()))]:
        print(f"| {name} | {1e3 * seconds:.1f} | {size / 1e6:.0f} | {1e3 * size / bandwidth:.1f} |")


if __name__ == "__main__":
    main()
