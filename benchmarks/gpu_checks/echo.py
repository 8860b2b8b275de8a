"""One process sends tensors, and another echoes them. Every echo must equal its original."""

import time
from functools import partial
from itertools import product

import torch
from torch import Tensor

from eyrie.actors.transport.links import Links
from eyrie.actors.worker import Tensors
from eyrie.cluster.messages import EvictImage, Halt
from eyrie.cluster.topology import Address, Link, Transport
from gpu_checks.bench import Bench
from gpu_checks.linking import open_links, until_halted

_WIDTH = 4096
_NEAR, _FAR = Address("stage", 0), Address("stage", 1)
_ECHO, _STALL = EvictImage(b"echo"), EvictImage(b"stall")


def check_transport(bench: Bench, transport: Transport) -> None:
    """Both processes call it."""
    both_ways = [Link(_NEAR, _FAR, transport), Link(_FAR, _NEAR, transport)]
    with open_links(bench, (_NEAR, _FAR)[bench.rank], both_ways) as links:
        if bench.rank:
            _echo(bench, links)
            return
        caller = _Caller(bench, transport, links)
        caller.check_shapes()
        caller.check_bursts()
        caller.time()
        links.send(_FAR, Halt(), {})


def _echo(bench: Bench, links: Links) -> None:
    for message, tensors in until_halted(links):
        if message == _STALL:
            _stall(bench)
        else:
            links.send(_NEAR, message, tensors)


def _stall(bench: Bench) -> None:
    """Holds up the work that follows for about 50 ms. On a GPU, the host runs on meanwhile."""
    if bench.on_gpu:
        torch.cuda._sleep(100_000_000)  # clock cycles
    else:
        time.sleep(0.05)


class _Caller:
    def __init__(self, bench: Bench, transport: Transport, links: Links) -> None:
        self._bench, self._transport, self._links = bench, transport, links

    def check_shapes(self) -> None:
        sent = {
            "mask": self._random(3) > 0,
            "transposed": self._random(33, 7).float().T,
            "empty": self._random(0, _WIDTH),
            "strided": (self._random(9, 5) * 100).long()[::2, 1],
            "scalar": self._random().half(),
            "prefill": self._random(self._bench.pick(24576, 256), _WIDTH),
        }
        echo = self._round_trip(sent)
        is_same = all(_are_equal(echo[name], tensor) for name, tensor in sent.items())
        self._bench.require(f"{self._transport}, mixed tensors", is_same)

    def check_bursts(self) -> None:
        """A late sender exposes a read that comes early, and a late receiver an early reuse."""
        # Allocating can synchronise and hide both, so the last burst finds its buffers mapped.
        for length, late in product([12, 4], ["sender", "receiver"]):
            originals = [self._random(64, _WIDTH) for _ in range(length)]
            scratch = torch.zeros_like(originals[0])
            if late == "sender":
                _stall(self._bench)
            else:
                self._links.send(_FAR, _STALL, {})
            for original in originals:
                self._links.send(_FAR, _ECHO, {"hidden": scratch.copy_(original)})
                scratch.zero_()
                time.sleep(0.003)  # time for the receiver to give a buffer back too soon
            echoes = [self._links.receive()[1]["hidden"] for _ in originals]
            name = f"{self._transport}, a burst of {length} with a late {late}"
            self._bench.require(name, all(map(_are_equal, echoes, originals)))

    def time(self) -> None:
        for num_rows in 4, self._bench.sizes.chunk:
            trip = partial(self._round_trip, {"hidden": self._random(num_rows, _WIDTH)})
            self._bench.time(f"{self._transport}, a round trip of {num_rows} rows", trip)

    def _round_trip(self, tensors: Tensors) -> Tensors:
        self._links.send(_FAR, _ECHO, tensors)
        return self._links.receive()[1]

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self._bench.device).bfloat16()


def _are_equal(echo: Tensor, original: Tensor) -> bool:
    return echo.dtype == original.dtype and torch.equal(echo, original)
