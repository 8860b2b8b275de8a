"""On the CPU the buffers are shared host memory, and go round the same cycle as on a card."""

import multiprocessing
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import msgspec
import pytest
import torch

from benchmarks.gpu_handover import check_hand_over
from eyrie.actors import ipc
from eyrie.actors.links import Links, SharedDevice
from eyrie.cluster.errors import WorkerLostError
from eyrie.cluster.messages import Verdict
from eyrie.cluster.scratch import make_scratch_folder
from eyrie.cluster.topology import DRAFTER, ENCODER, FIRST_STAGE

CPU = torch.device("cpu")
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture
def folder():
    folder = make_scratch_folder()
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def sender(folder):
    links = Links(folder, ENCODER, SharedDevice(CPU, [FIRST_STAGE]))
    yield links
    links.close()


@pytest.fixture
def receiver(folder):
    links = Links(folder, FIRST_STAGE)
    yield links
    links.close()


def send(links, number, size=8):
    links.send(FIRST_STAGE, Verdict(number, []), {"x": torch.full([size], number)})


def receive(links):
    message, tensors = links.receive(CPU, timeout_s=5)
    assert (tensors["x"] == message.batch_id).all()
    return message.batch_id


def buffers(folder):
    return set(folder.glob("buffer-*"))


def mapped(receiver):
    return [buffer for link in receiver._reader._links.values() for buffer in link.values()]


@pytest.mark.parametrize("shares", [True, False])
def test_tensors_of_any_kind_arrive_whole_in_and_out_of_inference_mode(folder, receiver, shares):
    torch.manual_seed(0)
    sender = Links(folder, ENCODER, SharedDevice(CPU, [FIRST_STAGE if shares else DRAFTER]))
    for inference in [True, False, True]:
        with torch.inference_mode(inference):
            tensors = {
                "mask": torch.rand(3) > 0.5,
                "transposed": torch.randn(5, 3).double().T,
                "empty": torch.empty(0, 4, dtype=torch.bfloat16),
                "lone": torch.randint(99, [4, 5])[1:2, 2],
                "scalar": torch.randn(()).half(),
                "expanded": torch.randn(1, 7).bfloat16().expand(3, 7),
            }
            for sent in [tensors, {"empty": tensors["empty"]}, {}]:
                sender.send(FIRST_STAGE, Verdict(0, []), sent)
                torch.testing.assert_close(receiver.receive(CPU, 5)[1], sent, atol=0, rtol=0)
    assert bool(buffers(folder)) == shares
    sender.close()


def test_neither_end_sees_what_the_other_writes_later(sender, receiver):
    scratch, kept = torch.zeros(8), []
    for number in range(6):
        sender.send(FIRST_STAGE, Verdict(number, []), {"x": scratch.fill_(number)})
        scratch.fill_(-1)
        kept.append(receiver.receive(CPU, 5)[1]["x"])
    assert [tensor.tolist() for tensor in kept] == [[number] * 8 for number in range(6)]


def test_a_receiver_that_keeps_up_maps_one_buffer_once(folder, sender, receiver):
    seen = set()
    for number in range(20):
        send(sender, number, size=1000 * number)
        assert receive(receiver) == number
        with pytest.raises(TimeoutError):
            receiver.receive(CPU, timeout_s=0)
        seen |= buffers(folder) | set(mapped(receiver))
    assert len(seen) == 2  # one file, one mapping


def test_any_interleaving_of_sizes_keeps_order_and_contents(sender, receiver, monkeypatch):
    monkeypatch.setattr(ipc, "MIN_BUFFER_BYTES", 256)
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
    numbers = list(range(ipc.MAX_BUFFERS + 5))
    for number in numbers:
        send(sender, number)
    assert len(buffers(folder)) == ipc.MAX_BUFFERS
    assert [receive(receiver) for _ in numbers] == numbers
    send(sender, 0)
    receive(receiver)
    assert len(buffers(folder)) == len(mapped(receiver)) == ipc.MAX_SPARE_BUFFERS + 1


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
    receiver._reader.release()
    (buffer,), (file,) = mapped(receiver), buffers(folder)
    send(sender, 1)
    contents, marks = buffer._bytes.clone(), []
    buffer._bytes.zero_()
    answers = iter([False, False, True])
    buffer._filled = Mock(query=lambda: next(answers) and buffer._bytes.copy_(contents) is not None)
    assert receive(receiver) == 1
    buffer._emptied = Mock(synchronize=lambda: marks.append(file.read_bytes()[0]))
    receiver._reader.release()
    assert [*marks, file.read_bytes()[0]] == [ipc._BUSY, ipc._FREE]


def test_waiting_for_a_senders_stream_ends_when_the_sender_does(sender, receiver):
    send(sender, 0)
    receive(receiver)
    receiver._reader.release()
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
    assert receiver._inbox.poll(5000)
    sender.close()
    assert not buffers(folder)
    with pytest.raises(WorkerLostError):
        receive(receiver)


def test_sending_to_a_closed_receiver_neither_blocks_nor_fills_the_device(folder, sender, receiver):
    send(sender, 0)
    receive(receiver)
    receiver.close()
    for number in range(2 * ipc.MAX_BUFFERS):
        send(sender, number)
    assert len(buffers(folder)) == ipc.MAX_BUFFERS


def test_cuda_handles_survive_msgpack():
    handles = ipc._CudaHandles((bytes(66), 2**33, 512, b"/torch_1_2_0", 3), bytes(range(64)))
    ticket = ipc.Ticket("link", "buffer-a", handles, ["buffer-a"])
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(ticket), type=ipc.Ticket) == ticket


def send_twice_then_idle(folder, device):
    links = Links(folder, ENCODER, SharedDevice(device, [FIRST_STAGE]))
    tensors = {"x": torch.ones(8, device=device)}
    links.send(FIRST_STAGE, Verdict(0, []), tensors)
    links.receive(device, timeout_s=60)
    if device.type == "cuda":
        torch.cuda._sleep(4_000_000_000)  # two seconds: killed with its event still pending
    links.send(FIRST_STAGE, Verdict(1, []), tensors)
    time.sleep(60)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_killed_sender_is_an_error_and_leaves_the_receiver_working(folder, receiver, device):
    device = torch.device(device)
    process = multiprocessing.get_context("spawn").Process(
        target=send_twice_then_idle, args=(folder, device), daemon=True
    )
    process.start()
    try:
        _, first = receiver.receive(device, timeout_s=60)
        receiver._reader.release()
        receiver.send(ENCODER, Verdict(0, []), {})
        assert receiver._inbox.poll(10_000)
    finally:
        process.kill()
        process.join()
    with pytest.raises(WorkerLostError):
        receiver.receive(device)
    receiver.close()
    assert first["x"].sum().item() == 8


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), CUDA])
def test_two_processes_echo_tensors_unchanged(device):
    medians = check_hand_over(torch.device(device))
    assert len(medians) == 4
    assert min(medians.values()) > 0
