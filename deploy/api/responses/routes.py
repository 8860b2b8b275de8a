"""The route."""

from fastapi import APIRouter, Request, Response

from eyrie.cluster.errors import RequestError
from eyrie.deploy.api.http import BodyReader, EventStream
from eyrie.deploy.api.responses.body import ResponsesBody, rename_fields
from eyrie.deploy.api.responses.formatter import ResponseFormatter
from eyrie.deploy.api.responses.tools import Callee
from eyrie.deploy.engine.engine import Engine
from eyrie.deploy.engine.memory_budget import Reservation
from eyrie.deploy.engine.request import GenerateRequest
from eyrie.deploy.json_values import JsonObject


def add_responses(router: APIRouter, engine: Engine, reader: BodyReader) -> None:
    tokenizer = engine.input_processor.prompts.tokenizer

    @router.post("/v1/responses", responses={200: {"content": {"text/event-stream": {}}}})
    async def responses(request: Request) -> Response:
        # The body itself is not kept, since it may hold large images.
        echo: JsonObject = {}
        callees: dict[str, Callee] = {}
        is_streamed = False

        async def read(reservation: Reservation) -> GenerateRequest:
            nonlocal echo, callees, is_streamed
            body = ResponsesBody.parse(await reader.read(request, reservation))
            echo, callees, is_streamed = body.echo(), body.callees(), body.stream
            return body.to_request()

        try:
            processor = await engine.admit(read)
            formatter = ResponseFormatter(
                processor.stats.id, processor.model_name, echo, callees, tokenizer
            )
            outputs = engine.stream(processor)
            if is_streamed:
                return EventStream(formatter.events(outputs))
            return Response(await formatter.complete_body(outputs), media_type="application/json")
        except RequestError as error:
            # An error in parsing already names the field as it was sent.
            raise rename_fields(error) if echo else error from None
