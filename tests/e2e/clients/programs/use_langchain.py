"""LangChain's `ChatOpenAI`. The argument is `chat` or `responses`."""

import operator
import sys
from functools import reduce

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from tests.e2e.clients.programs import errands

model = ChatOpenAI(
    model=errands.MODEL, use_responses_api=sys.argv[1] == "responses", **errands.GREEDY
)
weather = tool(errands.get_weather)


def about_photo(question):
    image = {"type": "image", "url": errands.PHOTO_URL}
    return [HumanMessage(content_blocks=[image, {"type": "text", "text": question}])]


def whole(runnable, messages):
    return runnable.invoke(messages)


def joined(runnable, messages):
    return reduce(operator.add, runnable.stream(messages))


def forecast(ask):
    question = HumanMessage(errands.WEATHER)
    reply = ask(model.bind_tools([weather], tool_choice="get_weather"), [question])
    results = [weather.invoke(call) for call in reply.tool_calls]
    return ask(model.bind_tools([weather]), [question, reply, *results]).text


errands.report(
    description=model.invoke(about_photo(errands.DESCRIBE)).text,
    streamed=[chunk.text for chunk in model.stream(about_photo(errands.DESCRIBE))],
    label=model.with_structured_output(errands.Label).invoke(about_photo(errands.LABEL)),
    forecasts=[forecast(whole), forecast(joined)],
)
