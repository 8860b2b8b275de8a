"""The real scheduler and workers in one thread, with probes on what they compute."""

import asyncio
import math
import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass, fields, replace
from functools import cache

import torch

from eyrie.actors.local import LocalPipeline
from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.coordinator import Coordinator
from eyrie.cluster.scheduler.config import SchedulerConfig
from eyrie.cluster.scheduler.request import Request
from eyrie.cluster.scheduler.scheduler import Scheduler
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import DRAFTER, Address
from eyrie.cluster.watchdog import TimeBudget
from eyrie.deploy.api.protocol.bodies import ChatBody
from eyrie.deploy.engine.engine import Engine
from eyrie.deploy.engine.inputs import InputProcessor
from eyrie.deploy.engine.replies import Reply, join
from eyrie.deploy.media.urls import to_data_url
from eyrie.models.drafters.chain import EagleDrafter
from eyrie.models.drafters.dflash import DFlashDrafter
from eyrie.models.drafters.gemma4_assistant import AssistantDrafter
from eyrie.models.drafters.mtp import MtpDrafter
from eyrie.models.kv_cache import AttentionRange
from tests.kit.shards import ThreadedPipeline
from tests.kit.tiny import BOS, VOCAB_SIZE

# So hot that the shared noise often outweighs the logits, and a random drafter is sometimes right.
HOT = {"temperature": 2.0, "logit_bias": {str(n): -100 for n in range(BOS, VOCAB_SIZE)}}


def message(*parts, role="user"):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": to_data_url(part)}}
        for part in parts
    ]
    return {"role": role, "content": content}


def chat(*parts, **options):
    return {"messages": [message(*parts)], "temperature": 0, "max_tokens": 12} | options


def process(input_processor, body):
    return input_processor.process(body.to_request(), uuid.uuid4().hex)


def admit(input_processor, *parts, **options):
    """The request as the scheduler would get it."""
    message, _ = asyncio.run(process(input_processor, ChatBody.parse(chat(*parts, **options))))
    grammar = message.grammar and input_processor.vocabulary.compile(message.grammar)
    return Request.of(message.requests[0], grammar)


@cache
def _prepare(model, drafter, lora_modules=()):
    names = {"model": model and str(model), "drafter": drafter and str(drafter)}
    settings = Settings(**names, lora_modules=list(lora_modules))
    plan = PipelinePlan.build(settings)
    return plan, InputProcessor(settings, plan)


def make_plan(model, drafter="none", cuts=(), lora_modules=(), **changes):
    """`drafter` is a folder or a plan. `changes` are to the plan or its scheduler's config."""
    is_plan = hasattr(drafter, "load")
    plan, input_processor = _prepare(model, "none" if is_plan else drafter, lora_modules)
    drafter = drafter if is_plan else plan.drafter
    scheduler_config = {
        f.name: changes.pop(f.name) for f in fields(SchedulerConfig) if f.name in changes
    }
    # A tiny model's text soon repeats, and copies would then hide the drafter under test.
    small = {"page_size": 4, "num_pages": 256, "prompt_lookup": False} if model else {}
    drafts = {"num_speculative_tokens": drafter.num_speculative_tokens if drafter else 0}
    drafts["adaptive_draft_length"] = False  # it goes by the clock
    drafts["max_copy_length"] = 0
    edges = [0, *cuts, plan.target.spec.num_layers]
    plan = replace(
        plan,
        drafter=drafter,
        stages=tuple(map(range, edges, edges[1:])),
        scheduler_config=replace(plan.scheduler_config, **small | drafts | scheduler_config),
        **changes,
    )
    return plan, input_processor


class Rig:
    def __init__(self, *arguments, num_devices=1, **changes):
        self.plan, self.input_processor = make_plan(*arguments, **changes)
        self.pipeline = (ThreadedPipeline if self.plan.num_shards > 1 else LocalPipeline)(self.plan)
        self.scheduler = Scheduler(
            self.plan.scheduler_config,
            num_devices=num_devices,
            has_drafter=self.plan.drafter is not None,
            drafter_takes_images=any(w.takes_image_embeddings for w in self.pipeline.workers),
        )
        self.stats = self.scheduler.stats
        self.outputs = []
        self.logits, self.blocks, self.draft_logits = [], [], []

        last = self.pipeline.by_address[Address("stage", len(self.plan.stages) - 1)]
        _watch(last.decoder, "head", lambda given, logits: self.logits.append(logits))
        if worker := self.pipeline.by_address.get(DRAFTER):
            _watch(worker.drafter, "propose", lambda block, _: self.blocks.append(block))
            if isinstance(worker.drafter, EagleDrafter):
                _watch(
                    worker.drafter.network,
                    "logits_and_features",
                    lambda _, r: self.draft_logits.append(r[0]),
                )
                compare_fused_drafter(worker.drafter)
            if isinstance(worker.drafter, DFlashDrafter):
                _watch(worker.drafter, "logits", lambda _, r: self.draft_logits.append(r))
            if isinstance(worker.drafter, AssistantDrafter):
                _watch(worker.drafter, "head", lambda _, r: self.draft_logits.append(r))
            if isinstance(worker.drafter, MtpDrafter):
                _watch(worker.drafter.head, "logits", lambda _, r: self.draft_logits.append(r))

    def add(self, *parts, **options):
        request = admit(self.input_processor, *parts, **options)
        self.scheduler.add(request)
        request.rig = self
        return request

    def step(self):
        commands = self.scheduler.schedule()
        for result in [result for command in commands for result in self.pipeline.run(command)]:
            self.outputs += self.scheduler.apply(result)
        return bool(commands)

    def lose_workers(self):
        for worker in self.pipeline.by_address.values():
            worker.forget()
            worker.resize_kv(self.scheduler.config.num_pages, self.scheduler.config.num_states)
        self.outputs += self.scheduler.reset()

    def run(self):
        while self.step():
            pass
        assert_idle(self.scheduler)

    def answer(self, *parts, **options):
        request = self.add(*parts, **options)
        self.run()
        return output(request)

    def valid_aux_hidden_states(self):
        """Those of a lone request's committed tokens, in order."""
        return torch.cat([block.aux_hidden_states[: block.num_valid[0]] for block in self.blocks])


def _watch(owner, name, probe):
    """Calls `probe(argument, result)` after each call of the owner's one-argument method."""
    method = getattr(type(owner), name).__get__(owner) if hasattr(type(owner), name) else None
    method = method or getattr(owner, name)

    def watched(argument):
        result = method(argument)
        probe(argument, result)
        return result

    setattr(owner, name, watched)


def compare_fused_drafter(drafter):
    """A fused chain shows no logits. So the unfused one runs too, and must give the same bits."""
    fused, unfused = drafter.draft_chain, drafter._draft_one_by_one
    if fused == unfused:
        return

    def written(spans):
        pages = [page for span in spans for page in span.pages]
        pools = (pool.view(drafter._kv.num_pages, -1) for pool in drafter._kv.pools.values())
        return torch.cat([pool[pages].view(torch.int32) for pool in pools])

    def both(spans, *arguments):
        expected, expected_kv = unfused(spans, *arguments), written(spans)
        drafts = fused(spans, *arguments)
        assert torch.equal(drafts, expected) and torch.equal(written(spans), expected_kv)
        return drafts

    def extend_both(spans, features, token_ids):
        metadata = drafter._backend.attention_metadata(drafter._kv, spans)
        expected = (
            *drafter._attend(metadata, features, drafter._embedding(token_ids)),
            written(spans),
        )
        results = fused_extend(spans, features, token_ids)
        assert all(map(torch.equal, (*results, written(spans)), expected))
        return results

    fused_extend = drafter._fused.extend
    drafter.draft_chain, drafter._fused.extend = both, extend_both


def output(request):
    return request.token_ids[request.num_prompt_tokens :]


def logprobs_of(request):
    own = (each for each in request.rig.outputs if each.request_id == request.id)
    return torch.tensor([info.logprobs for each in own for info in each.token_info])


def assert_idle(scheduler):
    assert (scheduler.running, list(scheduler.waiting)) == ([], [])
    assert (scheduler.kv_cache.num_held, scheduler.encoder_cache.num_pins) == (0, 0)
    assert not scheduler.config.num_states or scheduler.kv_cache.states.num_held == 0


@dataclass
class Scripted:
    """A drafter, and its own plan, that knows the whole text and errs at draft `wrong_at`."""

    script: list[int]
    wrong_at: int | None = None
    num_speculative_tokens: int = 3
    name = "scripted"
    aux_layer_ids = (2, 4, 5)
    kv_size_per_token, activation_size_per_token, lookahead, min_draft_slots = 0, 0, 1, 0
    reads_every_token = True
    attention_range = AttentionRange(window=1)

    def load(self, backend, num_pages, page_size):
        return self

    def resize_kv(self, num_pages):
        pass

    def propose(self, block):
        proposals = []
        for span, valid, count in zip(
            block.spans, block.num_valid, block.num_proposals, strict=True
        ):
            drafts = self.script[span.start + valid + 1 :][:count]
            proposals.append(
                [(t + (j == self.wrong_at)) % VOCAB_SIZE for j, t in enumerate(drafts)]
            )
        return proposals


def make_engine(input_processor, pipeline, plan, grace=math.inf):
    compile_grammar = input_processor.vocabulary.compile
    coordinator = Coordinator(pipeline, plan.scheduler_config, TimeBudget(grace), compile_grammar)
    return Engine(input_processor, coordinator)


@asynccontextmanager
async def running_engine(*arguments, input_processor=None, runner=LocalPipeline, **changes):
    plan, usual = make_plan(*arguments, **changes)
    engine = make_engine(input_processor or usual, runner(plan), plan)
    try:
        yield engine
    finally:
        engine.coordinator.close()


def reading(body):
    return lambda _: asyncio.sleep(0, ChatBody.parse(body).to_request())


async def reply_to(engine, body):
    processor = await engine.admit(reading(body))
    return join([Reply.of(output) async for output in engine.stream(processor)])


def replies(bodies, *arguments, **changes):
    """The engine's replies to the bodies, asked one after the other."""

    async def ask():
        async with running_engine(*arguments, **changes) as engine:
            return [await reply_to(engine, body) for body in bodies]

    return asyncio.run(ask())
