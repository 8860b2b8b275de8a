"""The routes over real workers in this process, which a test can kill or stall."""

import asyncio
from contextlib import asynccontextmanager

import httpx2

from eyrie.actors.local import LocalPipeline
from eyrie.cluster.settings import Settings
from eyrie.deploy.api.routes import build_routes
from eyrie.deploy.engine.inputs import InputProcessor
from tests.kit.rig import make_engine, make_plan


class KillablePipeline(LocalPipeline):
    """`fate(order)` may raise, or return True to swallow the order. Recovery loads new workers."""

    def __init__(self, plan):
        super().__init__(plan)
        self._plan, self.fate, self.may_recover = plan, lambda _: False, asyncio.Event()
        self.may_recover.set()

    def run(self, command):
        return [] if self.fate(command) else super().run(command)

    async def recover(self, timeout_s):
        await self.may_recover.wait()
        self.close()
        super().__init__(self._plan)


@asynccontextmanager
async def serving(model, drafter="none", grace=float("inf"), **values):
    plan, _ = make_plan(model, drafter, [3], max_num_batched_tokens=16, max_num_seqs=2)
    settings = Settings(model=str(model), max_num_seqs=2, **values)
    engine = make_engine(InputProcessor(settings, plan), KillablePipeline(plan), plan, grace)
    transport = httpx2.ASGITransport(build_routes(engine, settings, "r1"))
    try:
        async with asyncio.timeout(60), httpx2.AsyncClient(transport=transport) as http:
            http.base_url = "http://test"
            yield engine, http
    finally:
        engine.coordinator.close()


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.001)
