"""Carries training examples from the drafters to the learner.

They have a link of their own, since Ray's object store may write what it holds to disk.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eyrie.actors.transport.links import Links
from eyrie.actors.transport.sockets import make_key
from eyrie.cluster.endpoints import LOOPBACK, LinkEndpoint, Location
from eyrie.cluster.messages import Examples
from eyrie.cluster.topology import DRAFTER, LEARNER
from eyrie.models.training.features import Example


class InboxAddress(NamedTuple):
    endpoint: LinkEndpoint
    key: bytes | None


class ExampleInbox:
    def __init__(self, location: Location, inside: str) -> None:
        key = None if location.host == LOOPBACK else make_key()  # more nodes may join later
        self._links = Links(LEARNER, location, key=key, inside=inside)
        self._links.connect({})
        self.address = InboxAddress(self._links.endpoint, key)

    def drain(self) -> Iterator[Example]:
        while True:
            try:
                message, tensors = self._links.receive(timeout_s=0)
            except TimeoutError:
                return
            assert isinstance(message, Examples)
            for n, length in enumerate(message.num_prompt_tokens):
                yield Example(tensors[f"token_ids.{n}"], length, tensors[f"states.{n}"])


class ExampleOutbox:
    def __init__(self, to: InboxAddress, location: Location, inside: str) -> None:
        self.to = to
        key = to.key if to.endpoint.location.node != location.node else None
        self._links = Links(DRAFTER, location, key=key, inside=inside)
        self._links.connect({LEARNER: to.endpoint})

    def send(self, examples: Sequence[Example]) -> None:
        tensors = {f"token_ids.{n}": example.token_ids for n, example in enumerate(examples)}
        tensors |= {f"states.{n}": example.states for n, example in enumerate(examples)}
        self._links.send(LEARNER, Examples([e.num_prompt_tokens for e in examples]), tensors)

    def close(self) -> None:
        self._links.close()
