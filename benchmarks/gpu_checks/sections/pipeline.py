"""Two stages and an Eagle-3 drafter, each in its own process, against one stage in one process.

The scheduler drives the one stage. The same batches then cross the processes by CUDA IPC. The
arithmetic is the same, so every token and every draft must be too.
"""

import json
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from eyrie.actors.factory import load_worker
from eyrie.actors.local import LocalPipeline
from eyrie.actors.plan import PipelinePlan
from eyrie.actors.transport.links import Links
from eyrie.actors.warmup import make_warmup_batches
from eyrie.cluster.messages import Batch, DraftOutput, Halt, Result, SamplerOutput, SamplingParams
from eyrie.cluster.scheduler.request import Request
from eyrie.cluster.scheduler.scheduler import Scheduler
from eyrie.cluster.topology import COORDINATOR, DRAFTER, FIRST_STAGE, Address, Link
from eyrie.models.device import PADDED_SIZES
from gpu_checks.bench import Bench
from gpu_checks.linking import open_links, until_halted
from gpu_checks.random_models import RandomTensors, make_plan, qwen3_8b
from gpu_checks.workloads import text_of

_LAST_STAGE = Address("stage", 1)
_WORKERS = FIRST_STAGE, _LAST_STAGE, DRAFTER
_LINKS = Link(FIRST_STAGE, _LAST_STAGE, "cuda-ipc"), Link(_LAST_STAGE, DRAFTER, "cuda-ipc")
# When it is hot, the shared noise outweighs the logits, and a random drafter is sometimes right.
_SAMPLINGS = SamplingParams(), SamplingParams(5.0), SamplingParams(0.7, 0.9, 20)


def coordinate(bench: Bench) -> None:
    _write_drafter(bench, bench.folder / "drafter")
    with open_links(bench, COORDINATOR, _LINKS) as links:
        plan = _plan(bench, num_stages=1)
        local = LocalPipeline(plan)
        steps = _generate(bench, plan, local)
        verification = steps[1][0]
        name = f"verify and draft for {len(verification.seqs)} streams"
        bench.gather()  # the workers have loaded, and leave the GPU alone
        bench.time(f"{name} in one process", partial(local.run, verification))

        warm_ups = make_warmup_batches(plan.scheduler_config, PADDED_SIZES)
        seconds = bench.seconds(lambda: [_run(links, batch) for batch in warm_ups])
        bench.note_time("the warm-up, which captures every graph", 1000 * seconds)
        pairs = [(_run(links, batch), _by_type(results)) for batch, results in steps]
        for kind, what in (SamplerOutput, "tokens"), (DraftOutput, "drafts"):
            count = sum(actual[kind] == expected[kind] for actual, expected in pairs)
            detail = f"in {count} of {len(steps)} steps"
            bench.require(f"three processes give the same {what}", count == len(steps), detail)
        bench.time(f"{name} in three processes", partial(_run, links, verification))
        halves = [replace(verification, seqs=verification.seqs[first::2]) for first in (0, 1)]
        bench.time("the same as two batches in flight", partial(_run, links, *halves))
        for address in _WORKERS:
            links.send(address, Halt(), {})


def serve(address: Address, bench: Bench) -> None:
    with open_links(bench, address, _LINKS) as links:
        plan = _plan(bench, num_stages=2)
        worker, _ = load_worker(plan, address, "here", links.send, defer=lambda job: job())
        bench.synchronize()
        bench.gather()
        for received in until_halted(links):
            worker.handle(*received)


def _plan(bench: Bench, num_stages: int) -> PipelinePlan:
    flags = {"drafter": str(bench.folder / "drafter"), "num_speculative_tokens": 3}
    config = qwen3_8b(bench, toy_layers=2)
    plan = make_plan(bench, config, pipeline_parallel_size=num_stages, prompt_lookup=False, **flags)
    return plan.with_cache(bench.pick(512, 16), 0)


def _generate(
    bench: Bench, plan: PipelinePlan, pipeline: LocalPipeline
) -> list[tuple[Batch, list[Result]]]:
    """Each batch and its results, for requests whose prompts together fill the first batch."""
    scheduler, count = Scheduler(plan.scheduler_config, has_drafter=True), bench.pick(8, 2)
    for n in range(count):
        prompt = text_of(n, bench.sizes, plan.target.spec.vocab_size)[: bench.sizes.chunk // count]
        scheduler.add(Request(str(n), prompt, bench.pick(32, 3), _SAMPLINGS[n % len(_SAMPLINGS)]))
    steps = []
    while batches := scheduler.schedule():
        for batch in batches:
            steps.append((batch, pipeline.run(batch)))
            for result in steps[-1][1]:
                scheduler.apply(result)
    stats = scheduler.stats
    bench.note("drafts accepted", f"{stats.accepted_tokens} of {stats.draft_tokens}")
    return steps


def _run(links: Links, *batches: Batch) -> dict[type, Result]:
    """The last batch's results."""
    for batch in batches:
        links.send(FIRST_STAGE, batch, {})
    return _by_type([links.receive()[0] for _ in batches for _ in (_LAST_STAGE, DRAFTER)])


def _by_type(results: list[Result]) -> dict[type, Result]:
    return {type(result): result for result in results}


def _write_drafter(bench: Bench, folder: Path) -> None:
    """A layer of the target's shape, which reads from both stages and borrows the LM head."""
    target = qwen3_8b(bench, toy_layers=2)
    width, inner, depth = target.hidden_size, target.intermediate_size, target.num_hidden_layers
    queries = target.num_attention_heads * target.head_dim
    keys = target.num_key_value_heads * target.head_dim
    shapes = {
        "fc": (width, 3 * width),
        "layers.0.hidden_norm": (width,),
        "layers.0.input_layernorm": (width,),
        "layers.0.self_attn.q_proj": (queries, 2 * width),
        "layers.0.self_attn.k_proj": (keys, 2 * width),
        "layers.0.self_attn.v_proj": (keys, 2 * width),
        "layers.0.self_attn.o_proj": (width, queries),
        "layers.0.post_attention_layernorm": (width,),
        "layers.0.mlp.gate_proj": (inner, width),
        "layers.0.mlp.up_proj": (inner, width),
        "layers.0.mlp.down_proj": (width, inner),
        "norm": (width,),
    }
    random_tensors = RandomTensors(bench, {f"{name}.weight": s for name, s in shapes.items()})
    draft_vocab_size = bench.pick(32000, 100)
    config = {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": qwen3_8b(bench, 1).to_dict() | {"model_type": "llama"},
        "draft_vocab_size": draft_vocab_size,
        "eagle_aux_hidden_state_layer_ids": [bench.pick(2, 0), depth // 2, bench.pick(33, 2)],
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.cpu() for name, tensor in random_tensors.items()}
    save_file(tensors | {"d2t": torch.arange(draft_vocab_size)}, folder / "model.safetensors")


PROCESSES = [coordinate, *(partial(serve, address) for address in _WORKERS)]
