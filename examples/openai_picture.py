"""Stream the description of an image, with the openai client.

python examples/openai_picture.py benchmarks/photos/cat.jpg
"""

import base64
import os
import sys
from pathlib import Path

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("EYRIE_API_KEY", "unused"),
)
image = base64.b64encode(Path(sys.argv[1]).read_bytes()).decode()

chunks = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[
        {
            "role": "user",
            "content": [
                # Eyrie goes by the bytes, so this label does for any format.
                {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{image}"}},
                {"type": "text", "text": "Describe this picture."},
            ],
        }
    ],
    temperature=0,
    max_completion_tokens=64,
    stream=True,
)
for chunk in chunks:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
