"""Caption images through the Serve handle of a running `eyrie serve`, without HTTP.

python examples/handle.py benchmarks/photos/cat.jpg benchmarks/photos/rocket.jpg
"""

import argparse
import asyncio
from pathlib import Path

import eyrie

parser = argparse.ArgumentParser()
parser.add_argument("images", nargs="+", type=Path)
parser.add_argument("--port", type=int, help="the server's, if you run several")
arguments = parser.parse_args()

client = eyrie.Client.connect(port=arguments.port)


async def caption(image: Path) -> None:
    reply = await client.achat("What is this?", images=[image], temperature=0, max_tokens=24)
    print(f"{image.name}: {reply.text.strip()}")


async def caption_all() -> None:
    """Asked at once, they share the model's steps."""
    await asyncio.gather(*map(caption, arguments.images))


asyncio.run(caption_all())
