"""What `eyrie serve` tells the person who started it."""

import json
import shlex
from collections.abc import Sequence

from eyrie.cluster.cores import describe_cores
from eyrie.cluster.settings import ONE_TILE, Settings
from eyrie.cluster.topology import DRAFTER, ENCODER, WorkerInfo
from eyrie.deploy.preflight import Findings


def say(text: str) -> None:
    print(text, flush=True)


def ready(
    settings: Settings, findings: Findings, workers: Sequence[WorkerInfo], seconds: float
) -> str:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{settings.port}"
    limits = findings.limits
    lines = [
        "",
        f"Eyrie is serving {settings.api_name} at {url} (ready in {seconds:.0f} s)",
        "",
        *(
            f"  {worker.address!s:<9} pid {worker.pid:<8} {worker.device:<5} "
            f"{_duty(worker, settings, findings)}"
            for worker in workers
        ),
        "",
        *sorted({f"  Arithmetic: {worker.arithmetic}." for worker in workers}),
        f"  A request may have {findings.max_model_len} tokens; "
        f"the KV cache holds {limits.num_pages * limits.page_size}.",
        "",
        "Try it, and stop it with Ctrl-C:",
        "",
        f"  {_curl(settings, url)}",
    ]
    return "\n".join(lines)


def _duty(worker: WorkerInfo, settings: Settings, findings: Findings) -> str:
    if worker.address == ENCODER:
        if settings.model is None and settings.image_settings == ONE_TILE:
            return "one 512-pixel tile an image; --mm-processor-kwargs gives more detail"
        return f"image settings: {json.dumps(settings.image_settings or 'from the checkpoint')}"
    if worker.address == DRAFTER and findings.drafter:
        name, boundaries = findings.drafter
        taps = ", ".join(map(str, boundaries))
        limits = findings.limits
        length = f"{'up to ' * limits.adapt_drafts}{limits.num_speculative_tokens}"
        return f"{name}, {length} drafts a step from layer boundaries {taps}"
    assert worker.layers is not None
    cores = f", on cores {describe_cores(worker.cores)}" if worker.cores else ""
    return f"layers {worker.layers[0]} to {worker.layers[-1]}{cores}"


def _curl(settings: Settings, url: str) -> str:
    body = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 64}
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.api_key else ""
    return (
        f"curl {shlex.quote(f'{url}/v1/chat/completions')}{key} "
        f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
    )
