"""Pydantic AI, with the model class that it picks for `openai:`, and its default output mode."""

import asyncio

from pydantic_ai import Agent, BinaryContent

from tests.e2e.clients.programs import errands

MODEL = f"openai:{errands.MODEL}"
PHOTO = BinaryContent(errands.PHOTO, media_type="image/jpeg")


def force_a_first_call(context):
    choice = ["get_weather"] if context.run_step == 1 else "auto"
    return errands.GREEDY | {"tool_choice": choice, "parallel_tool_calls": False}


async def stream(agent, prompt):
    async with agent.run_stream(prompt) as result:
        return [piece async for piece in result.stream_text(delta=True, debounce_by=None)]


async def main():
    agent = Agent(MODEL, model_settings=errands.GREEDY)
    forecaster = Agent(MODEL, tools=[errands.get_weather], model_settings=force_a_first_call)
    errands.report(
        description=(await agent.run([PHOTO, errands.DESCRIBE])).output,
        streamed=await stream(agent, [PHOTO, errands.DESCRIBE]),
        label=(await agent.run([PHOTO, errands.LABEL], output_type=errands.Label)).output,
        forecasts=[
            (await forecaster.run(errands.WEATHER)).output,
            "".join(await stream(forecaster, errands.WEATHER)),
        ],
    )


asyncio.run(main())
