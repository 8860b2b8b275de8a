"""Ask a model and each of its LoRA adapters about one image. Their requests share a batch.

eyrie serve HuggingFaceTB/SmolVLM-256M-Instruct --lora-modules receipts=./receipts-lora
python examples/openai_adapters.py benchmarks/photos/cat.jpg "What is this?"
"""

import base64
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("EYRIE_API_KEY", "unused"),
)
image, question = base64.b64encode(Path(sys.argv[1]).read_bytes()).decode(), sys.argv[2]


def ask(model: str) -> str:
    content = [
        {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{image}"}},
        {"type": "text", "text": question},
    ]
    reply = client.chat.completions.create(
        model=model,  # an adapter's name picks it
        messages=[{"role": "user", "content": content}],
        temperature=0,
        max_completion_tokens=32,
    )
    return f"{reply.model}: {reply.choices[0].message.content.strip()}"


with ThreadPoolExecutor() as threads:
    for line in threads.map(ask, [model.id for model in client.models.list()]):
        print(line)
