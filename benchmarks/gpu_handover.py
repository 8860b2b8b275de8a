"""Checks and times the hand-over of tensors between two processes.

    python benchmarks/gpu_handover.py [--device cuda|cpu]

A second process echoes what it is sent: by CUDA IPC, through the host, and by NCCL if there is a
second GPU. On the CPU, shared memory and Gloo stand in. Every echo must equal its original. A
round trip is timed until the echo is complete on the device.
"""

import argparse
import json
import multiprocessing
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import product
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import torch
from torch import Tensor

from eyrie.actors.transport.links import Links
from eyrie.actors.worker import Tensors
from eyrie.cluster.endpoints import Location
from eyrie.cluster.messages import EvictImage, Halt
from eyrie.cluster.topology import Address, Link, Transport

TIMEOUT_S = 120
WIDTH = 4096
NUM_TRIPS = {4: 200, 2048: 12}  # by the number of rows
NUM_WARM_UPS = 3
NEAR, FAR = Address("stage", 0), Address("stage", 1)
ECHO, STALL = EvictImage(b"echo"), EvictImage(b"stall")


def check_hand_over(device: torch.device) -> dict[str, float]:
    """Median round trips in microseconds. Raises if a tensor comes back changed."""
    context = multiprocessing.get_context("spawn")
    pipe, echos_pipe = context.Pipe()
    echo = context.Process(target=run_echo, args=(echos_pipe, device), daemon=True)
    # Every wait in this process ends when the echo does.
    watchdog = threading.Timer(TIMEOUT_S, echo.kill)
    with ExitStack() as stack, torch.inference_mode():
        echo.start()
        echos_pipe.close()
        watchdog.start()
        for clean_up in (echo.join, echo.kill, watchdog.cancel):
            stack.callback(clean_up)

        medians = {}
        for transport in far_devices(device):
            with open_end(pipe, NEAR, transport, device) as links:
                caller = Caller(transport, links, device, echo)
                caller.check_shapes()
                caller.check_bursts()
                for rows, num_trips in NUM_TRIPS.items():
                    medians[f"{transport} {rows}x{WIDTH} us"] = caller.time(rows, num_trips)
                links.send(FAR, Halt(), {})
                pipe.recv()
            pipe.send("closed")
        echo.join()
        if echo.exitcode:
            raise RuntimeError(f"the echoing process ended with code {echo.exitcode}")
        return medians


def far_devices(near: torch.device) -> dict[Transport, torch.device]:
    """The transports that this machine can try, and where the echo is for each."""
    devices: dict[Transport, torch.device] = {"cuda-ipc": near, "socket": near}
    if near.type == "cpu":
        devices["gloo"] = near
    elif torch.cuda.device_count() > 1:
        devices["nccl"] = torch.device("cuda", 1)
    return devices


@contextmanager
def open_end(
    pipe: Connection, address: Address, transport: Transport, device: torch.device
) -> Iterator[Links]:
    with closing(Links(address, Location("here"), device)) as links:
        pipe.send({address: links.endpoint})
        endpoints = pipe.recv() | {address: links.endpoint}
        links.connect(endpoints, [Link(NEAR, FAR, transport), Link(FAR, NEAR, transport)])
        yield links


def run_echo(pipe: Connection, near: torch.device) -> None:
    torch.set_num_threads(1)
    for transport, device in far_devices(near).items():
        with open_end(pipe, FAR, transport, device) as links, torch.inference_mode():
            while True:
                message, tensors = links.receive(TIMEOUT_S)
                if isinstance(message, Halt):
                    break
                if message == STALL:
                    stall(device)
                else:
                    links.send(NEAR, message, tensors)
            pipe.send("halted")
            pipe.recv()  # torch warns if a process ends while another has its buffers mapped


def stall(device: torch.device) -> None:
    """Holds up the work that follows for about 50 ms. On a GPU, the host runs on meanwhile."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda._sleep(100_000_000)  # clock cycles
    else:
        time.sleep(0.05)


class Caller:
    def __init__(
        self, transport: str, links: Links, device: torch.device, echo: BaseProcess
    ) -> None:
        self._transport, self._links, self._device, self._echo = transport, links, device, echo
        self._generator = torch.Generator(device).manual_seed(0)

    def check_shapes(self) -> None:
        sent = {
            "mask": self._random(3) > 0,
            "transposed": self._random(33, 7).float().T,
            "empty": self._random(0, WIDTH),
            "strided": (self._random(9, 5) * 100).long()[::2, 1],
            "scalar": self._random().half(),
            "prefill": self._random(24576 if self._device.type == "cuda" else 1024, WIDTH),
        }
        self._links.send(FAR, ECHO, sent)
        self._compare(self._receive(), sent, "mixed tensors")

    def check_bursts(self) -> None:
        """A late sender exposes a read that comes early, and a late receiver an early reuse."""
        # Allocating can synchronise and hide both, so the last burst finds its buffers mapped.
        for length, late in product([12, 4], ["sender", "receiver"]):
            originals = [self._random(64, WIDTH) for _ in range(length)]
            scratch = torch.zeros_like(originals[0])
            if late == "sender":
                stall(self._device)
            else:
                self._links.send(FAR, STALL, {})
            for original in originals:
                self._links.send(FAR, ECHO, {"hidden": scratch.copy_(original)})
                scratch.zero_()
                time.sleep(0.003)  # time for the receiver to give a buffer back too soon
            echoes = [self._receive() for _ in originals]
            for echo, original in zip(echoes, originals, strict=True):
                self._compare(echo, {"hidden": original}, f"a burst with a late {late}")

    def time(self, num_rows: int, num_trips: int) -> float:
        seconds, sent = [], {"hidden": self._random(num_rows, WIDTH)}
        for _ in range(NUM_WARM_UPS + num_trips):
            sent = {"hidden": sent["hidden"].roll(1)}
            self._synchronize()
            start = time.perf_counter()
            self._links.send(FAR, ECHO, sent)
            echo = self._receive()
            self._synchronize()
            seconds.append(time.perf_counter() - start)
            self._compare(echo, sent, f"{num_rows} rows")
        return round(statistics.median(seconds[NUM_WARM_UPS:]) * 1e6, 1)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device).bfloat16()

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _receive(self) -> Tensors:
        while True:
            with suppress(TimeoutError):
                return self._links.receive(timeout_s=0.2)[1]
            if not self._echo.is_alive():
                raise RuntimeError(f"the echoing process failed, or took over {TIMEOUT_S} s")

    def _compare(self, echo: Tensors, sent: Tensors, case: str) -> None:
        for name, tensor in sent.items():
            if echo[name].dtype != tensor.dtype or not torch.equal(echo[name], tensor):
                raise AssertionError(f"{self._transport}, {case}: {name!r} came back changed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    torch.set_num_threads(1)
    print(json.dumps(check_hand_over(torch.device(parser.parse_args().device)), indent=2))
