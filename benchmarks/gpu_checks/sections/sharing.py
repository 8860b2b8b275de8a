"""Decoding beside encoding on one GPU: in two processes, as Eyrie serves, and in one.

Run it again under NVIDIA's MPS to see what that gains.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import torch

from eyrie.actors.process import lower_gpu_priority
from eyrie.models.backends.triton import cuda_graphs
from eyrie.models.device import SideStream
from gpu_checks.bench import Bench, Work
from gpu_checks.random_models import make_plan, qwen3_8b
from gpu_checks.towers import load_tower, qwen2_5_vl_7b, qwen_image
from gpu_checks.workloads import Stepper, short_streams

_DURATION_S = 2


class _UrgentCapturer(cuda_graphs.GraphCapturer):
    """A graph's kernels keep the priority of the stream that captured them."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device, priority=-1)


def decode(bench: Bench) -> None:
    stepper = Stepper(bench, make_plan(bench, qwen3_8b(bench)))
    step = partial(stepper.run, stepper.prepare(short_streams(bench.sizes, 1)))
    encode_image = _load_encoder(bench)

    def note(how: str, step_ms: float, image_ms: float) -> None:
        bench.note_time(f"a decoding step {how}", step_ms)
        bench.note_time(f"a megapixel {how}", image_ms)

    def in_one_process(how: str) -> None:
        with ThreadPoolExecutor(1) as thread:
            encoding = thread.submit(_repeat, bench, encode_image)
            note(how, _repeat(bench, step), encoding.result())

    step()  # captures its graph
    bench.gather()  # the other process has loaded
    note("alone", _repeat(bench, step), _repeat(bench, encode_image))
    bench.gather()
    note("in two processes (in use)", *bench.gather(_repeat(bench, step)))
    in_one_process("in one process")
    if bench.on_gpu:
        stepper.stage.resize_kv(stepper.num_pages)  # drops its graph
        with patch.object(cuda_graphs, "GraphCapturer", _UrgentCapturer):
            step()
        with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
            in_one_process("in one process, with priority for decoding")


def encode(bench: Bench) -> None:
    lower_gpu_priority()
    encode_image = _load_encoder(bench)
    bench.gather()
    bench.gather()  # the other process has timed both alone
    bench.gather(_repeat(bench, encode_image))


def _load_encoder(bench: Bench) -> Work:
    plan = qwen2_5_vl_7b(bench)
    tower, image = load_tower(plan), qwen_image(bench)
    stream = SideStream(plan.device_config)

    @torch.inference_mode()
    def encode_image() -> None:
        with stream.use():
            tower.encode(image)

    encode_image()
    return encode_image


def _repeat(bench: Bench, work: Work) -> float:
    """The mean milliseconds of work that itself waits for the GPU."""
    started, count = time.perf_counter(), 0
    while count == 0 or time.perf_counter() - started < bench.pick(_DURATION_S, 0):
        work()
        count += 1
    return 1000 * (time.perf_counter() - started) / count


PROCESSES = [decode, encode]
