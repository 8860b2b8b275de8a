"""The routes of Anthropic's Messages API."""

from fastapi import APIRouter, Request, Response

from eyrie.deploy.api.anthropic.bodies import CountTokensBody, MessagesBody
from eyrie.deploy.api.anthropic.responses import MessageFormatter
from eyrie.deploy.api.http import BodyReader, EventStream, JsonReply
from eyrie.deploy.engine.engine import Engine
from eyrie.deploy.engine.memory_budget import Reservation
from eyrie.deploy.engine.request import GenerateRequest, TokenizeRequest


def add_messages(router: APIRouter, engine: Engine, reader: BodyReader) -> None:
    @router.post("/v1/messages", responses={200: {"content": {"text/event-stream": {}}}})
    async def messages(request: Request) -> Response:
        is_streamed = False

        async def read(reservation: Reservation) -> GenerateRequest:
            nonlocal is_streamed
            body = MessagesBody.parse(await reader.read(request, reservation))
            is_streamed = body.stream
            return body.to_request()

        processor = await engine.admit(read)
        formatter = MessageFormatter(processor.stats.id, processor.model_name, processor.params)
        outputs = engine.stream(processor)
        if is_streamed:
            return EventStream(formatter.events(outputs))
        return Response(await formatter.complete_body(outputs), media_type="application/json")

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        async def read(reservation: Reservation) -> TokenizeRequest:
            body = CountTokensBody.parse(await reader.read(request, reservation))
            return body.to_tokenize_request()

        async with engine.receiving(read) as (prompt, reservation):
            tokens = await engine.input_processor.tokenize(prompt, reservation.grow)
        return JsonReply({"input_tokens": len(tokens)})
