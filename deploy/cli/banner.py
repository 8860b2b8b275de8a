"""The lines that `eyrie serve` and `eyrie deploy` print at start-up."""

import json
import shlex

from eyrie.cluster.cores import describe_cores
from eyrie.cluster.settings import DEFAULT_URL, KEY_VARIABLE, ONE_TILE, Settings
from eyrie.cluster.topology import DRAFTER, WorkerInfo
from eyrie.deploy.serve.summary import Summary


def say(text: str) -> None:
    print(text, flush=True)


def ready(settings: Settings, summary: Summary, seconds: float, stays: bool = True) -> str:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{settings.port}"
    config, workers = summary.scheduler_config, summary.workers
    lines = [
        "",
        f"Eyrie is serving {settings.api_name} at {url} (ready in {seconds:.0f} s)",
        "",
        *(
            f"  {worker.address!s:<9} pid {worker.pid:<8} {worker.device:<6} "
            f"{_describe_worker(worker, settings, summary)}"
            for worker in workers
        ),
        "",
        *(f"  {text}." for text in (*summary.notices, *summary.remarks(settings))),
        f"  A request may have {summary.max_model_len} tokens; "
        f"the KV cache holds {max(config.capacity_tokens, summary.max_model_len)}.",
        "",
        "Try it, and stop it with Ctrl-C:" if stays else "Try it:",
        "",
        f"  In a browser:   {url}/",
        f"  In a terminal:  {_command('chat', settings, url)}",
        f"  To check on it: {_command('status', settings, url)}",
        "",
        f"  {_curl(settings, url)}",
    ]
    return "\n".join(lines)


def _describe_worker(worker: WorkerInfo, settings: Settings, summary: Summary) -> str:
    if worker.address.role == "encoder":
        if settings.model is None and settings.image_settings == ONE_TILE:
            return "one 512-pixel tile per image; --mm-processor-kwargs gives more detail"
        if not settings.image_settings:
            return "image settings from the checkpoint"
        return f"image settings: {json.dumps(settings.image_settings)}"
    if worker.address == DRAFTER and summary.drafter:
        name, aux_layer_ids = summary.drafter
        layer_list = ", ".join(map(str, aux_layer_ids))
        config = summary.scheduler_config
        length = f"{'up to ' * config.adaptive_draft_length}{config.num_speculative_tokens}"
        return f"{name}, {length} draft tokens per step, from auxiliary layers {layer_list}"
    assert worker.layers is not None
    cores = f", on cores {describe_cores(worker.cores)}" if worker.cores else ""
    shard = f", shard {worker.address.shard} of {worker.num_shards}" * (worker.num_shards > 1)
    return f"layers {worker.layers[0]} to {worker.layers[-1]}{shard}{cores}"


def _command(name: str, settings: Settings, url: str) -> str:
    where = "" if url == DEFAULT_URL else f" --url {shlex.quote(url)}"
    key = f"  # with the key in ${KEY_VARIABLE}" if settings.api_key else ""
    return f"eyrie {name}{where}{key}"


def _curl(settings: Settings, url: str) -> str:
    body = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 64}
    key = ' -H "Authorization: Bearer $EYRIE_API_KEY"' if settings.api_key else ""
    return (
        f"curl {shlex.quote(f'{url}/v1/chat/completions')}{key} "
        f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
    )
