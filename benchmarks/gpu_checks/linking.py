"""Connects a section's processes with the links that the workers use."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from eyrie.actors.transport.links import Links
from eyrie.actors.worker import Tensors
from eyrie.cluster.endpoints import Location
from eyrie.cluster.messages import Halt, Message
from eyrie.cluster.topology import Address, Link
from gpu_checks.bench import Bench


@contextmanager
def open_links(bench: Bench, address: Address, links: Sequence[Link]) -> Iterator[Links]:
    """Every process of the section enters this together, and leaves it together."""
    with closing(Links(address, Location("here"), bench.device, inside=str(bench.folder))) as own:
        own.connect(dict(bench.gather((address, own.endpoint))), links)
        yield own
        bench.gather()  # closing could lose a message that is under way
    bench.gather()  # a process must not end while another has its buffers mapped


def until_halted(links: Links) -> Iterator[tuple[Message, Tensors]]:
    while not isinstance((received := links.receive())[0], Halt):
        yield received
