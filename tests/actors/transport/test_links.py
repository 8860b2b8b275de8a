import threading
import time
from contextlib import closing
from datetime import timedelta
from itertools import pairwise

import pytest
import torch
from zmq import PUSH

from eyrie.actors.encoder import EncoderWorker
from eyrie.actors.stage import StageWorker
from eyrie.actors.transport import distributed, links
from eyrie.actors.transport.links import Links, _Header
from eyrie.actors.transport.packing import TensorSpec
from eyrie.actors.transport.sockets import make_key
from eyrie.cluster.errors import WorkerLostError
from eyrie.cluster.messages import (
    Batch,
    EncodeImage,
    FetchEmbeddings,
    Halt,
    ImageEncoded,
    ImageSlice,
    SamplingParams,
    ScheduledSeq,
    pack_pages,
)
from eyrie.cluster.topology import COORDINATOR, ENCODER, FIRST_STAGE, Address, Link
from eyrie.models.backends.select import select_backend
from eyrie.models.device import DeviceConfig
from tests.kit.links import HERE, THERE, linked, linked_to_a_process
from tests.kit.rig import make_plan
from tests.kit.tiny import TALL, WIDE, WIDTH

SLICES = [ImageSlice(b"a", 2, [0, 1])]


@pytest.fixture(
    params=[
        ("socket", False),
        ("socket", True),
        ("cuda-ipc", False),
        ("gloo", False),
        ("gloo", True),
    ],
    ids=str,
)
def ends(request):
    with linked(*request.param) as ends:
        assert all(end.endpoint.folder.stat().st_mode & 0o077 == 0 for end in ends)
        yield ends
    assert not any(end.endpoint.folder.exists() for end in ends)


def test_messages_and_tensors_arrive_whole_and_in_order(ends):
    sender, receiver = ends
    seq = ScheduledSeq("r", [1, 2], 3, [pack_pages([4])], [], SamplingParams(0.5, seed=2**64 - 1))
    tensors = {"hidden": torch.randn(3000, 700), "aux": torch.randn(5, 3).bfloat16().T}
    for number in range(3):  # more than a socket's buffers hold, so sending cannot have waited
        sender.send(FIRST_STAGE, Batch(number, [seq], SLICES, []), tensors)
    for number in range(3):
        message, received = receiver.receive(5)
        assert message == Batch(number, [seq], SLICES, [])
        torch.testing.assert_close(received, tensors, atol=0, rtol=0)


def test_tensors_of_any_kind_arrive_whole_in_and_out_of_inference_mode(ends):
    sender, receiver = ends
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
                sender.send(FIRST_STAGE, Halt(), sent)
                torch.testing.assert_close(receiver.receive(5)[1], sent, atol=0, rtol=0)


def test_neither_end_sees_what_the_other_writes_later(ends):
    (sender, receiver), scratch = ends, torch.zeros(8)
    for number in range(6):
        sender.send(FIRST_STAGE, Halt(), {"x": scratch.fill_(number)})
        scratch.fill_(-1)
    kept = [receiver.receive(5)[1]["x"] for _ in range(6)]
    assert [tensor.tolist() for tensor in kept] == [[number] * 8 for number in range(6)]


@pytest.mark.parametrize("has_a_key", [True, False])
def test_a_peer_on_another_node_needs_the_pipelines_key(has_a_key):
    with (
        linked("socket", across_nodes=True) as (sender, receiver),
        closing(Links(ENCODER, THERE, key=make_key())) as stranger,
    ):
        stranger.connect({FIRST_STAGE: receiver.endpoint})
        if not has_a_key:
            plain = stranger._sockets._outboxes[FIRST_STAGE] = stranger._sockets._context.socket(
                PUSH
            )
            plain.connect(f"tcp://127.0.0.1:{receiver.endpoint.port}")
        stranger.send(FIRST_STAGE, ImageEncoded(b"stranger"), {})
        with pytest.raises(TimeoutError):
            receiver.receive(0.3)
        sender.send(FIRST_STAGE, ImageEncoded(b"friend"), {})
        assert receiver.receive(5)[0] == ImageEncoded(b"friend")


def announce_a_packed_buffer(sender, device=None):
    spec = TensorSpec("x", "float32", [8])
    sender._send_frames(FIRST_STAGE, _Header(ENCODER, Halt(), [spec], "channel"))


def announce_then_idle(sender, device):
    announce_a_packed_buffer(sender)
    time.sleep(60)


@pytest.mark.parametrize("transport", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_a_sender_that_dies_in_mid_message_is_an_error(transport, monkeypatch):
    if transport == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    devices = [torch.device(f"cuda:{n}" if transport == "nccl" else "cpu") for n in range(2)]
    with linked_to_a_process(transport, announce_then_idle, *devices) as (receiver, process):
        if transport == "nccl":  # which may notice nothing
            monkeypatch.setattr(distributed, "RECEIVE_TIMEOUT", timedelta(seconds=5))
        assert receiver._sockets.has_message(60)
        threading.Timer(0.1, process.kill).start()
        with pytest.raises(WorkerLostError, match="the link encoder to stage-0 failed"):
            receiver.receive()


def test_a_packed_buffer_that_never_comes_is_an_error_but_a_slow_receiver_is_not(monkeypatch):
    with linked("gloo") as (sender, receiver):
        monkeypatch.setattr(distributed, "RECEIVE_TIMEOUT", timedelta(seconds=0.3))
        sender.send(FIRST_STAGE, Halt(), {"x": torch.ones(8)})
        time.sleep(0.5)
        assert receiver.receive()[1]["x"].sum() == 8
        announce_a_packed_buffer(sender)
        with pytest.raises(WorkerLostError, match="Timed out"):
            receiver.receive()


def test_a_receiver_gives_up_on_a_packed_buffer_when_it_is_halted():
    with linked("gloo") as (sender, receiver), closing(Links(COORDINATOR, HERE)) as coordinator:
        announce_a_packed_buffer(sender)
        assert receiver._sockets.has_message(5)
        coordinator.connect({FIRST_STAGE: receiver.endpoint})
        for message in ImageEncoded(b"queued"), Halt():
            coordinator.send(FIRST_STAGE, message, {})
        with pytest.raises(WorkerLostError, match="had not come when the pipeline was halted"):
            receiver.receive()
        assert [receiver.receive(5)[0] for _ in range(2)] == [ImageEncoded(b"queued"), Halt()]


def test_a_chain_of_links_connects_in_two_rounds(monkeypatch):
    stages, made = [Address("stage", rank) for rank in range(6)], []
    chain = [Link(*pair, "gloo") for pair in pairwise(stages)]
    monkeypatch.setattr(links, "Channel", lambda link, *_: made[-1].append(chain.index(link)))
    for stage in stages:
        made.append([])
        with closing(Links(stage, HERE)) as end:
            end.connect(dict.fromkeys(stages, end.endpoint), chain)
    assert made == [[0], [0, 1], [2, 1], [2, 3], [4, 3], [4]]


def test_the_first_stage_keeps_batches_in_order_when_image_embeddings_come_late(vision_model):
    sent = []
    stage = StageWorker(
        make_plan(vision_model, cuts=[4])[0],
        select_backend(DeviceConfig.on_cpu()),
        0,
        lambda _, m, __: sent.append(m.id),
    )
    stage.handle(Batch(0, [ScheduledSeq("r", [1, 2], 0, [pack_pages([0])], 3)], SLICES, []), {})
    stage.handle(Batch(1, [ScheduledSeq("r", [3], 2, [pack_pages([0])], 4)], [], []), {})
    assert sent == []
    stage.handle(FetchEmbeddings(0, SLICES, []), {"images": torch.zeros(2, WIDTH)})
    assert sent == [0, 1]


def test_the_encoder_hands_out_cached_rows_while_it_encodes(vision_model):
    sent, jobs = [], []
    encoder = EncoderWorker(
        make_plan(vision_model)[0],
        select_backend(DeviceConfig.on_cpu()),
        lambda _, m, t: sent.append((m, t)),
        jobs.append,
    )
    encoder.handle(EncodeImage(b"a", WIDE, 12), {})
    jobs.pop()()
    encoder.handle(EncodeImage(b"b", TALL, 12), {})
    encoder.handle(FetchEmbeddings(0, SLICES, []), {})
    background = threading.Thread(target=jobs.pop())
    background.start()
    background.join()
    assert [message for message, _ in sent] == [
        ImageEncoded(b"a"),
        FetchEmbeddings(0, SLICES, []),
        ImageEncoded(b"b"),
    ]
    assert torch.equal(sent[1][1]["images"], encoder.cache[b"a"][2:4])
