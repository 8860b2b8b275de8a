import shutil
import threading

import pytest
import torch

from eyrie.actors.encoder import EncoderWorker
from eyrie.actors.links import Links
from eyrie.actors.stage import StageWorker
from eyrie.cluster.messages import Batch, Encode, Encoded, Fetch, ImageSlice, Row, Sampling
from eyrie.cluster.scratch import make_scratch_folder
from eyrie.cluster.topology import ENCODER, FIRST_STAGE
from tests.kit.rig import plan
from tests.kit.tiny import TALL, WIDE, WIDTH

SLICES = [ImageSlice(b"a", 2, [0, 1])]


@pytest.fixture
def links():
    folder = make_scratch_folder()
    assert folder.stat().st_mode & 0o077 == 0
    ends = Links(folder, ENCODER), Links(folder, FIRST_STAGE)
    yield ends
    for end in ends:
        end.close()
    shutil.rmtree(folder)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_messages_and_tensors_arrive_whole_and_in_order(links, dtype):
    sender, receiver = links
    row = Row("r", [1, 2], 3, [4], sampling=Sampling(0.5, seed=2**64 - 1))
    tensors = {"hidden": torch.randn(900, 700).to(dtype), "taps": torch.randn(5, 3).to(dtype).T}
    for number in range(3):
        sender.send(FIRST_STAGE, Batch(number, [row], SLICES, []), tensors)
    for number in range(3):
        message, received = receiver.receive(torch.device("cpu"))
        assert message == Batch(number, [row], SLICES, [])
        torch.testing.assert_close(received, tensors, atol=0, rtol=0)


def test_the_first_stage_keeps_batches_in_order_when_image_rows_come_late(vision_model):
    sent = []
    stage = StageWorker(plan(vision_model, cuts=[4])[0], 0, lambda _, m, __: sent.append(m.id))
    stage.handle(Batch(0, [Row("r", [1, 2], 0, [0], 3)], SLICES, []), {})
    stage.handle(Batch(1, [Row("r", [3], 2, [0], 4)], [], []), {})
    assert sent == []
    stage.handle(Fetch(0, SLICES, []), {"images": torch.zeros(2, WIDTH)})
    assert sent == [0, 1]


def test_the_encoder_hands_out_cached_rows_while_it_encodes(vision_model):
    sent, jobs = [], []
    encoder = EncoderWorker(plan(vision_model)[0], lambda _, m, t: sent.append((m, t)), jobs.append)
    encoder.handle(Encode(b"a", WIDE, 12), {})
    jobs.pop()()
    encoder.handle(Encode(b"b", TALL, 12), {})
    encoder.handle(Fetch(0, SLICES, []), {})
    background = threading.Thread(target=jobs.pop())
    background.start()
    background.join()
    assert [message for message, _ in sent] == [Encoded(b"a"), Fetch(0, SLICES, []), Encoded(b"b")]
    assert torch.equal(sent[1][1]["images"], encoder.cache[b"a"][2:4])
