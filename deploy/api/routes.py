"""The HTTP routes.

Serve cancels a route when its client disconnects, which aborts the request. Middleware that runs
the route in a task of its own, as Starlette's `BaseHTTPMiddleware` does, would hide that.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from importlib import metadata

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from eyrie.cluster.errors import WorkerLostError
from eyrie.cluster.settings import Settings
from eyrie.deploy.api import openapi
from eyrie.deploy.api.access_log import AccessLog
from eyrie.deploy.api.anthropic.routes import add_messages
from eyrie.deploy.api.browser_guard import BrowserGuard
from eyrie.deploy.api.http import BodyReader, EventStream, JsonReply, check_key, report_errors
from eyrie.deploy.api.paths import BODY_OF_PATH
from eyrie.deploy.api.playground.routes import router as playground
from eyrie.deploy.api.protocol.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from eyrie.deploy.api.protocol.parsing import BodyT
from eyrie.deploy.api.protocol.responses import ChatFormatter, Formatter, TextFormatter
from eyrie.deploy.api.responses.routes import add_responses
from eyrie.deploy.engine.engine import Engine, Read
from eyrie.deploy.engine.memory_budget import Reservation
from eyrie.deploy.engine.metrics import expose
from eyrie.deploy.engine.request import GenerateRequest
from eyrie.deploy.engine.status import ReplicaStatus
from eyrie.deploy.json_values import JsonObject


async def _no_peers() -> list[ReplicaStatus]:
    return []


def build_routes(
    engine: Engine,
    settings: Settings,
    replica: str,
    ask_peers: Callable[[], Awaitable[list[ReplicaStatus]]] = _no_peers,
) -> FastAPI:
    async def all_statuses() -> list[ReplicaStatus]:
        statuses = [*await ask_peers(), ReplicaStatus.of(engine, replica)]
        return sorted(statuses, key=lambda status: status.replica)

    async def require_key(request: Request) -> None:
        check_key(request, settings.api_key)

    # FastAPI's own documentation pages would load scripts from outside.
    app = FastAPI(title="Eyrie", version=metadata.version("eyrie-serve"), openapi_url=None)
    guarded = APIRouter(dependencies=[Depends(require_key)])
    reader = BodyReader()
    _add_generation(guarded, engine, reader)
    add_messages(guarded, engine, reader)
    _add_model(guarded, engine, reader)
    add_responses(guarded, engine, reader)

    @guarded.get("/version")
    async def version() -> JsonObject:
        return {"version": app.version}

    @guarded.get("/openapi.json", include_in_schema=False)
    async def document() -> JsonObject:
        return await asyncio.to_thread(openapi.describe, app, BODY_OF_PATH, bool(settings.api_key))

    @guarded.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        statuses = await all_statuses()
        text = expose(({"model_name": s.model, "replica": s.replica}, s.metrics) for s in statuses)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @guarded.get("/cluster")
    async def cluster() -> JsonObject:
        return {"replicas": [status.describe() for status in await all_statuses()]}

    @app.get("/health", response_class=Response)
    async def health() -> Response:
        if engine.coordinator.unready_reason and all(
            status.coordinator.unready_reason for status in await all_statuses()
        ):
            # The reason is not shown, since this route needs no key.
            raise WorkerLostError("no replica is ready")
        return Response()

    app.include_router(guarded)
    app.include_router(playground)
    report_errors(app)
    app.add_middleware(
        CORSMiddleware, settings.allowed_origins, ["GET", "POST"], allow_headers=["*"]
    )
    if not settings.api_key:
        app.add_middleware(BrowserGuard, settings)
    app.add_middleware(AccessLog, engine.request_logger)
    return app


def _body_of(request: Request, kind: type[BodyT], reader: BodyReader) -> Read[BodyT]:
    async def read(reservation: Reservation) -> BodyT:
        return kind.parse(await reader.read(request, reservation))

    return read


def _add_generation(router: APIRouter, engine: Engine, reader: BodyReader) -> None:
    async def respond(
        request: Request, kind: type[ChatBody | CompletionBody], formatter_kind: type[Formatter]
    ) -> Response:
        stream_options = None

        async def read(reservation: Reservation) -> GenerateRequest:
            nonlocal stream_options
            body = kind.parse(await reader.read(request, reservation))
            stream_options = body.stream_options if body.stream else None
            return body.to_request()

        processor = await engine.admit(read)
        formatter = formatter_kind(processor.response_id, processor.model_name, processor.params)
        outputs = engine.stream(processor)
        if stream_options:
            return EventStream(formatter.events(outputs, stream_options))
        return Response(await formatter.complete_body(outputs), media_type="application/json")

    may_stream: dict[int | str, JsonObject] = {200: {"content": {"text/event-stream": {}}}}

    @router.post("/v1/chat/completions", responses=may_stream)
    async def chat_completions(request: Request) -> Response:
        return await respond(request, ChatBody, ChatFormatter)

    @router.post("/v1/completions", responses=may_stream)
    async def completions(request: Request) -> Response:
        return await respond(request, CompletionBody, TextFormatter)


def _add_model(router: APIRouter, engine: Engine, reader: BodyReader) -> None:
    input_processor = engine.input_processor
    context = {"max_model_len": input_processor.max_model_len}
    facts = {"object": "model", "created": int(time.time()), "owned_by": "eyrie"} | context
    models = input_processor.models

    def describe(name: str) -> JsonObject:
        is_added = models.find(name) != models.default and not models.default.lora
        return {"id": name} | facts | ({"parent": models.default.name} if is_added else {})

    @router.get("/v1/models")
    async def list_models() -> JsonObject:
        return {"object": "list", "data": list(map(describe, models.names))}

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> JsonObject:
        return describe(name)

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        async with engine.receiving(_body_of(request, TokenizeBody, reader)) as (body, reservation):
            tokens = await input_processor.tokenize(body.to_request(), reservation.grow)
        id_to_token = input_processor.prompts.tokenizer.id_to_token
        strings = list(map(id_to_token, tokens)) if body.return_token_strs else None
        return JsonReply({"count": len(tokens), "tokens": tokens, "token_strs": strings} | context)

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> JsonObject:
        return input_processor.prompts.tokenizer_info

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        async with engine.receiving(_body_of(request, DetokenizeBody, reader)) as (body, _):
            return JsonReply({"prompt": await input_processor.detokenize(body.tokens, body.model)})
