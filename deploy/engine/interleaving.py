"""Reads several asynchronous generators at once."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TypeVar

Item = TypeVar("Item")


def interleave(sources: Sequence[AsyncGenerator[Item, None]]) -> AsyncGenerator[Item, None]:
    """Their items as they come. Closing it, or an error in one of them, closes them all."""
    return sources[0] if len(sources) == 1 else _interleave(sources)


async def _interleave(sources: Sequence[AsyncGenerator[Item, None]]) -> AsyncGenerator[Item, None]:
    arrivals: asyncio.Queue[tuple[Item] | Exception | None] = asyncio.Queue(1)  # None: one ended

    async def pump(source: AsyncGenerator[Item, None]) -> None:
        try:
            async with aclosing(source):
                async for item in source:
                    await arrivals.put((item,))
        except Exception as error:
            await arrivals.put(error)
        else:
            await arrivals.put(None)

    pumps = [asyncio.create_task(pump(source)) for source in sources]
    try:
        for _ in pumps:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival[0]
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)
