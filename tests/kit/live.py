"""The real routes and workers behind uvicorn on loopback, without Ray."""

import socket
from contextlib import contextmanager

import uvicorn
from anyio.from_thread import start_blocking_portal

from eyrie.cluster.settings import Settings
from eyrie.deploy.api.routes import build_routes
from eyrie.deploy.engine.inputs import InputProcessor
from tests.kit.rig import make_plan, running_engine
from tests.kit.server import wait_until

MODEL = "tiny"


@contextmanager
def live_server(*arguments, num_pages=256, **settings):
    """Yields its URL and its engine. `arguments` are those of `make_plan`. It fetches no links."""
    settings = Settings(served_model_name=MODEL, image_links="off", **settings)
    input_processor = InputProcessor(settings, make_plan(*arguments)[0])
    running = running_engine(*arguments, input_processor=input_processor, num_pages=num_pages)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(running) as engine,
    ):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app = build_routes(engine, settings, "r1")
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
        serving = portal.start_task_soon(server.serve, [listener])
        try:
            wait_until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", engine
        finally:
            server.should_exit = True
            serving.result()
