"""OpenAI's Agents SDK, which speaks the Responses API by default."""

import asyncio

from agents import Agent, ModelSettings, OpenAIProvider, RunConfig, Runner, function_tool

from tests.e2e.clients.programs import errands

# The default provider would take the part of a hub name before its slash for a provider's name.
CONFIG = RunConfig(model_provider=OpenAIProvider(), model_settings=ModelSettings(**errands.GREEDY))


def about_photo(question):
    image = {"type": "input_image", "image_url": errands.PHOTO_URL, "detail": "auto"}
    return [{"role": "user", "content": [image, {"type": "input_text", "text": question}]}]


async def run(agent, prompt):
    return (await Runner.run(agent, prompt, run_config=CONFIG)).final_output


async def stream(agent, prompt):
    return [
        event.data.delta
        async for event in Runner.run_streamed(agent, prompt, run_config=CONFIG).stream_events()
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta"
    ]


async def main():
    agent = Agent(name="Eyrie", model=errands.MODEL)
    forecaster = agent.clone(
        tools=[function_tool(errands.get_weather)],
        model_settings=ModelSettings(tool_choice="get_weather"),
    )
    errands.report(
        description=await run(agent, about_photo(errands.DESCRIBE)),
        streamed=await stream(agent, about_photo(errands.DESCRIBE)),
        label=await run(agent.clone(output_type=errands.Label), about_photo(errands.LABEL)),
        forecasts=[
            await run(forecaster, errands.WEATHER),
            "".join(await stream(forecaster, errands.WEATHER)),
        ],
    )


asyncio.run(main())
