"""Caption images with Ray Data, which reads on many machines and feeds one Eyrie deployment.

pip install "ray[data]" openai
python examples/ray_data.py benchmarks/photos captions/
"""

import argparse
import base64
import os
from concurrent.futures import ThreadPoolExecutor

import openai
import ray

import eyrie

BATCH_SIZE = 32  # an actor sends a batch's requests at once, so they share the model's steps


class Captioner:
    def __init__(self, base_url: str, api_key: str) -> None:
        # The client waits and tries again after a 429 or a 503.
        self._client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=300)
        self._model = self._client.with_options(max_retries=0).models.list().data[0].id

    def __call__(self, batch: dict) -> dict:
        with ThreadPoolExecutor(BATCH_SIZE) as pool:
            captions, errors = zip(*pool.map(self._caption, batch["bytes"]), strict=True)
        return {"path": batch["path"], "caption": list(captions), "error": list(errors)}

    def _caption(self, image: bytes) -> tuple[str, str]:
        url = f"data:application/octet-stream;base64,{base64.b64encode(image).decode()}"
        content = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "What is this?"},
        ]
        try:
            reply = self._client.chat.completions.create(
                model=self._model,
                messages=[{"role": "user", "content": content}],
                temperature=0,
                max_tokens=24,
            )
        except openai.BadRequestError as error:  # one broken image must not end the job
            return "", error.message
        return reply.choices[0].message.content or "", ""


parser = argparse.ArgumentParser()
parser.add_argument("images", help="a folder or a bucket that every node can read")
parser.add_argument("output", help="a folder or a bucket, for JSONL files")
parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1", help="as a node reaches it")
parser.add_argument("--actors", type=int, default=1, help="about four for each replica")
parser.add_argument("--ray-address", help="a running cluster (default: start a private Ray)")
arguments = parser.parse_args()

if arguments.ray_address:
    ray.init(arguments.ray_address)
else:
    eyrie.init()

ray.data.read_binary_files(
    arguments.images, include_paths=True, file_extensions=["jpg", "jpeg", "png", "webp"]
).map_batches(
    Captioner,
    fn_constructor_args=(arguments.base_url, os.environ.get("EYRIE_API_KEY", "none")),
    batch_size=BATCH_SIZE,
    compute=ray.data.ActorPoolStrategy(size=arguments.actors),
    num_cpus=0,  # it only waits for the model
).write_json(arguments.output)
