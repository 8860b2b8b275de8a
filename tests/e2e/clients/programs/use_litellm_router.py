"""LiteLLM's router, which falls back only if it knows a refusal for a full context.

The arguments are the name and base URL of a model with a short context, those of one with a long
context, and prompts. For each prompt it prints who answered it whole, and who streamed.
"""

import json
import os
import sys

from litellm import Router

short_model, short_url, long_model, long_url, *prompts = sys.argv[1:]


def deployment(name, model, url):
    where = {"api_base": url, "api_key": os.environ["OPENAI_API_KEY"]}
    return {
        "model_name": name,
        "litellm_params": {"model": f"hosted_vllm/{model}", **where},
        "model_info": {"id": name},
    }


router = Router(
    [deployment("short", short_model, short_url), deployment("long", long_model, long_url)],
    context_window_fallbacks=[{"short": ["long"]}],
    num_retries=0,
)


def who_answers(prompt, stream):
    messages = [{"role": "user", "content": prompt}]
    reply = router.completion("short", messages, max_tokens=2, stream=stream)
    return (list(reply)[-1] if stream else reply).model.removeprefix("hosted_vllm/")


print(json.dumps([[who_answers(each, stream) for stream in (False, True)] for each in prompts]))
