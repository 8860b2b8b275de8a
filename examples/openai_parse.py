"""Get a typed object for an answer. The server lets the model write only what fits the class.

python examples/openai_parse.py benchmarks/photos/cat.jpg
"""

import base64
import os
import sys
from pathlib import Path
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class Label(BaseModel):
    subject: str = Field(max_length=40)
    kind: Literal["animal", "person", "food", "vehicle", "other"]
    is_outdoors: bool


client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("EYRIE_API_KEY", "unused"),
)
image = base64.b64encode(Path(sys.argv[1]).read_bytes()).decode()

completion = client.chat.completions.parse(
    model=client.models.list().data[0].id,
    messages=[
        {
            "role": "user",
            "content": [
                {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{image}"}},
                {"type": "text", "text": "What is the subject of this picture? Answer in JSON."},
            ],
        }
    ],
    response_format=Label,
    temperature=0,
)
print(repr(completion.choices[0].message.parsed))
