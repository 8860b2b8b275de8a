"""Ask several questions about a PDF, with the openai client.

python examples/openai_pdf.py invoice.pdf "Who sent it?" "What is the total?"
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
model, path = client.models.list().data[0].id, Path(sys.argv[1])
data_url = "data:application/pdf;base64," + base64.b64encode(path.read_bytes()).decode()
pdf = {"type": "file", "file": {"filename": path.name, "file_data": data_url}}

# The PDF comes before the question, so that later questions find its pages in the prefix cache.
for question in sys.argv[2:] or ["What is this document about?"]:
    completion = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": [pdf, {"type": "text", "text": question}]}],
        temperature=0,
        max_completion_tokens=64,
    )
    usage = completion.usage
    print(question, completion.choices[0].message.content.strip())
    print(f"  {usage.prompt_tokens_details.cached_tokens} of {usage.prompt_tokens} tokens cached")
