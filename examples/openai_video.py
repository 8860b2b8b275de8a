"""Ask two questions about a clip, with the openai client. The second finds the clip cached.

eyrie serve HuggingFaceTB/SmolVLM2-256M-Video-Instruct
python examples/openai_video.py clip.mp4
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
clip = base64.b64encode(Path(sys.argv[1]).read_bytes()).decode()

for question in "Describe this video.", "What does it show at the end?":
    completion = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[
            {
                "role": "user",
                "content": [
                    # Eyrie goes by the bytes, so this label does for any format.
                    {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{clip}"}},
                    {"type": "text", "text": question},
                ],
            }
        ],
        temperature=0,
        max_completion_tokens=48,
        extra_body={"media_io_kwargs": {"video": {"fps": 1}}},
    )
    usage = completion.usage
    print(completion.choices[0].message.content)
    print(f"({usage.prompt_tokens_details.cached_tokens} of {usage.prompt_tokens} tokens cached)")
