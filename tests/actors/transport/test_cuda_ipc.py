"""On the CPU the buffers are shared host memory, and go round the same cycle as on a GPU."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import msgspec
import pytest
import torch

from eyrie.actors.transport import cuda_ipc
from eyrie.actors.transport.packing import TensorSpec
from eyrie.cluster.errors import WorkerLostError
from eyrie.cluster.messages import SamplerOutput
from eyrie.cluster.topology import ENCODER, FIRST_STAGE
from tests.kit.links import linked, linked_to_a_process

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture
def ends():
    with linked("cuda-ipc") as ends:
        yield ends


@pytest.fixture
def sender(ends):
    return ends[0]


@pytest.fixture
def receiver(ends):
    return ends[1]


@pytest.fixture
def folder(sender):
    return sender.endpoint.folder


def send(links, number, size=8):
    links.send(FIRST_STAGE, SamplerOutput(number, []), {"x": torch.full([size], number)})


def receive(links):
    message, tensors = links.receive(timeout_s=5)
    assert (tensors["x"] == message.batch_id).all()
    return message.batch_id


def buffers(folder):
    return set(folder.glob("buffer-*"))


def mapped(receiver):
    return list(receiver._incoming[ENCODER]._mapped.values())


def test_a_receiver_that_keeps_up_maps_one_buffer_once(folder, sender, receiver):
    seen = set()
    for number in range(20):
        send(sender, number, size=1000 * number)
        assert receive(receiver) == number
        with pytest.raises(TimeoutError):
            receiver.receive(timeout_s=0)
        seen |= buffers(folder) | set(mapped(receiver))
    assert len(seen) == 2  # one file, one mapping


def test_any_interleaving_of_sizes_keeps_order_and_contents(sender, receiver, monkeypatch):
    monkeypatch.setattr(cuda_ipc, "MIN_BUFFER_BYTES", 256)
    rng, num_sent, num_received = random.Random(0), 0, 0
    for _ in range(60):
        for _ in range(rng.randrange(9)):
            send(sender, num_sent, size=int(2 ** rng.uniform(0, 14)))
            num_sent += 1
        for _ in range(rng.randint(0, num_sent - num_received)):
            assert receive(receiver) == num_received
            num_received += 1


def test_a_long_burst_overflows_through_the_host_and_its_buffers_are_freed(
    folder, sender, receiver
):
    numbers = list(range(cuda_ipc.MAX_BUFFERS + 5))
    for number in numbers:
        send(sender, number)
    assert len(buffers(folder)) == cuda_ipc.MAX_BUFFERS
    assert [receive(receiver) for _ in numbers] == numbers
    send(sender, 0)
    receive(receiver)
    assert len(buffers(folder)) == len(mapped(receiver)) == cuda_ipc.MAX_SPARE_BUFFERS + 1


def test_two_threads_can_send_on_one_link(sender, receiver):
    runs = [range(150), range(1000, 1150)]
    with ThreadPoolExecutor(2) as threads:
        for run in runs:
            threads.submit(lambda run: [send(sender, number, 5000) for number in run], run)
        numbers = [receive(receiver) for _ in range(300)]
    assert sorted(numbers, key=lambda number: number >= 1000) == [*runs[0], *runs[1]]


def test_a_buffer_is_read_after_its_event_and_freed_after_the_copy_out(folder, sender, receiver):
    send(sender, 0)
    receive(receiver)
    receiver._incoming[ENCODER].release()
    (buffer,), (file,) = mapped(receiver), buffers(folder)
    send(sender, 1)
    contents, marks = buffer._bytes.clone(), []
    buffer._bytes.zero_()
    answers = iter([False, False, True])
    buffer._filled = Mock(query=lambda: next(answers) and buffer._bytes.copy_(contents) is not None)
    assert receive(receiver) == 1
    buffer._emptied = Mock(synchronize=lambda: marks.append(file.read_bytes()[0]))
    receiver._incoming[ENCODER].release()
    assert [*marks, file.read_bytes()[0]] == [cuda_ipc._BUSY, cuda_ipc._FREE]


def test_waiting_for_a_senders_stream_ends_when_the_sender_does(sender, receiver):
    send(sender, 0)
    receive(receiver)
    receiver._incoming[ENCODER].release()
    deadline = time.monotonic() + 3
    mapped(receiver)[0]._filled = Mock(query=lambda: time.monotonic() > deadline)
    send(sender, 1)
    threading.Timer(0.1, sender.close).start()
    with pytest.raises(WorkerLostError, match="encoder to stage-0"):
        receive(receiver)


def test_a_sender_that_closes_leaves_no_files_and_its_unread_tensors_are_refused(
    folder, sender, receiver
):
    send(sender, 0)
    assert receiver._sockets.has_message(5)
    sender.close()
    assert not buffers(folder)
    with pytest.raises(WorkerLostError):
        receive(receiver)


def test_sending_to_a_closed_receiver_neither_blocks_nor_fills_the_device(folder, sender, receiver):
    send(sender, 0)
    receive(receiver)
    receiver.close()
    for number in range(2 * cuda_ipc.MAX_BUFFERS):
        send(sender, number)
    assert len(buffers(folder)) == cuda_ipc.MAX_BUFFERS


def test_cuda_handles_survive_msgpack():
    handles = cuda_ipc._CudaHandles((bytes(66), 2**33, 512), bytes(range(64)))
    buffer_handle = cuda_ipc.BufferHandle("link", "buffer-a", handles, ["buffer-a"])
    assert (
        msgspec.msgpack.decode(msgspec.msgpack.encode(buffer_handle), type=cuda_ipc.BufferHandle)
        == buffer_handle
    )


@pytest.mark.gpu
def test_a_buffer_that_no_receiver_released_is_freed_with_its_pool(tmp_path):
    ones = torch.ones(8, device="cuda")
    pool, before = cuda_ipc.BufferPool(tmp_path, "link", ones.device), torch.cuda.memory_allocated()
    pool.put([TensorSpec.of("x", ones)], {"x": ones})
    assert torch.cuda.memory_allocated() > before
    pool.close()
    assert torch.cuda.memory_allocated() == before


def send_twice_then_idle(links, device):
    tensors = {"x": torch.ones(8, device=device)}
    links.send(FIRST_STAGE, SamplerOutput(0, []), tensors)
    links.receive(timeout_s=60)
    if device.type == "cuda":
        torch.cuda._sleep(4_000_000_000)  # two seconds: killed with its event still pending
    links.send(FIRST_STAGE, SamplerOutput(1, []), tensors)
    time.sleep(60)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_killed_sender_is_an_error_and_leaves_the_receiver_working(device):
    ends = linked_to_a_process("cuda-ipc", send_twice_then_idle, torch.device(device))
    with ends as (receiver, process):
        _, first = receiver.receive(timeout_s=60)
        receiver._incoming[ENCODER].release()
        receiver.send(ENCODER, SamplerOutput(0, []), {})
        assert receiver._sockets.has_message(10)
        process.kill()
        process.join()
        with pytest.raises(WorkerLostError):
            receiver.receive()
    assert first["x"].sum().item() == 8
