"""The routes over real workers in this process, which a test can kill or stall."""

import asyncio
from contextlib import asynccontextmanager

import httpx2

from eyrie.actors.local import LocalPipeline
from eyrie.cluster.coordinator import Coordinator
from eyrie.cluster.settings import Settings
from eyrie.cluster.watchdog import Pace
from eyrie.deploy.api.routes import build_routes
from eyrie.deploy.engine.engine import Engine
from eyrie.deploy.engine.inputs import Admission
from tests.kit.rig import plan


class Mortal(LocalPipeline):
    """`fate(order)` may raise, or return True to swallow the order. Recovery loads new workers."""

    def __init__(self, blueprint):
        super().__init__(blueprint)
        self._blueprint, self.fate, self.may_recover = blueprint, lambda _: False, asyncio.Event()
        self.may_recover.set()

    def run(self, order):
        return [] if self.fate(order) else super().run(order)

    async def recover(self, patience_s):
        await self.may_recover.wait()
        self.close()
        super().__init__(self._blueprint)


@asynccontextmanager
async def serving(model, drafter="none", grace=float("inf"), **values):
    blueprint, _ = plan(model, drafter, [3], max_num_batched_tokens=16, max_num_seqs=2)
    settings = Settings(model=str(model), max_num_seqs=2, **values)
    coordinator = Coordinator(Mortal(blueprint), blueprint.limits, Pace(grace))
    engine = Engine(Admission(settings, blueprint), coordinator)
    transport = httpx2.ASGITransport(build_routes(engine, settings, "r1"))
    try:
        async with asyncio.timeout(60), httpx2.AsyncClient(transport=transport) as http:
            http.base_url = "http://test"
            yield engine, http
    finally:
        coordinator.close()


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.001)
