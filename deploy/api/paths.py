"""The paths that take a body, for the proxy and the OpenAPI document."""

from eyrie.deploy.api.anthropic.bodies import CountTokensBody, MessagesBody
from eyrie.deploy.api.protocol.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from eyrie.deploy.api.protocol.parsing import Body
from eyrie.deploy.api.responses.body import ResponsesBody

BODY_OF_PATH: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountTokensBody,
    "/v1/responses": ResponsesBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}
