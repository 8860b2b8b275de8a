"""Two linked ends: the encoder's and the first stage's."""

import multiprocessing
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from eyrie.actors.transport.links import Links
from eyrie.actors.transport.sockets import make_key
from eyrie.cluster.endpoints import Location
from eyrie.cluster.topology import ENCODER, FIRST_STAGE, Link

HERE, THERE = Location("here"), Location("there")  # two nodes, both at the loopback address


@contextmanager
def linked(transport, across_nodes=False):
    key, far = (make_key(), THERE) if across_nodes else (None, HERE)
    with (
        closing(Links(ENCODER, far, key=key)) as sender,
        closing(Links(FIRST_STAGE, HERE, key=key)) as receiver,
    ):
        endpoints = {ENCODER: sender.endpoint, FIRST_STAGE: receiver.endpoint}
        links = [Link(ENCODER, FIRST_STAGE, transport)]
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda end: end.connect(endpoints, links), [sender, receiver]))
        yield sender, receiver


@contextmanager
def linked_to_a_process(transport, script, device, senders_device=None):
    """The receiver, and a process that runs `script(sender, device)`."""
    context = multiprocessing.get_context("spawn")
    pipe, far_pipe = context.Pipe()
    link = Link(ENCODER, FIRST_STAGE, transport)
    with closing(Links(FIRST_STAGE, HERE, device)) as receiver:
        arguments = far_pipe, receiver.endpoint, link, script, senders_device or device
        process = context.Process(target=_run_sender, args=arguments, daemon=True)
        process.start()
        far_pipe.close()
        endpoints = pipe.recv()
        try:
            receiver.connect(endpoints, [link])
            yield receiver, process
        finally:
            process.kill()
            process.join()
            shutil.rmtree(endpoints[ENCODER].folder)


def _run_sender(pipe, receiver, link, script, device):
    sender = Links(ENCODER, HERE, device)
    endpoints = {ENCODER: sender.endpoint, FIRST_STAGE: receiver}
    pipe.send(endpoints)
    sender.connect(endpoints, [link])
    script(sender, device)
