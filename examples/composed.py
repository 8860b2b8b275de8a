"""Make Eyrie one part of a Serve application of your own. This starts its own Ray.

python examples/composed.py benchmarks/photos/cat.jpg benchmarks/photos/horse.jpg
"""

import argparse
import asyncio
import json
from pathlib import Path

from ray import serve
from ray.serve.handle import DeploymentHandle

import eyrie


@serve.deployment(ray_actor_options={"num_cpus": 0})  # it only waits for the model
class Album:
    def __init__(self, model: DeploymentHandle) -> None:
        self._client = eyrie.Client(model)

    async def __call__(self, images: list[bytes]) -> dict[str, object]:
        theme, *captions = await asyncio.gather(
            self._ask("What do these have in common?", images),
            *(self._ask("What is this?", [image]) for image in images),
        )
        return {"theme": theme, "captions": captions}

    async def _ask(self, question: str, images: list[bytes]) -> str:
        reply = await self._client.achat(question, images=images, temperature=0, max_tokens=24)
        return reply.text.strip()


parser = argparse.ArgumentParser()
parser.add_argument("images", nargs="+", type=Path)
parser.add_argument("--settings", type=json.loads, help='as JSON: {"max_num_seqs": 16}')
arguments = parser.parse_args()

eyrie.init()  # leave this out on a cluster of your own
serve.start(proxy_location="Disabled")  # nothing here needs HTTP
album = serve.run(Album.bind(eyrie.build_app(arguments.settings)))

images = [image.read_bytes() for image in arguments.images]
print(json.dumps(album.remote(images).result()))
