"""The real routes and workers in this process, behind a test client."""

from contextlib import contextmanager

from anyio.from_thread import start_blocking_portal
from fastapi.testclient import TestClient

from eyrie.cluster.settings import Settings
from eyrie.deploy.api.routes import build_routes
from eyrie.deploy.engine.inputs import InputProcessor
from tests.kit.rig import make_plan, running_engine

CHAT = "/v1/chat/completions"


@contextmanager
def routed(model, lora_modules=(), **changes):
    """`changes` are to the settings."""
    settings = Settings(model=str(model), **changes)
    arguments = model, "none", (), lora_modules
    input_processor = InputProcessor(settings, make_plan(*arguments)[0]) if changes else None
    running = running_engine(*arguments, input_processor=input_processor)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(running) as engine:
        client = TestClient(build_routes(engine, settings, "r1"))
        client.portal = portal  # so that every request runs on the coordinator's loop
        yield client
