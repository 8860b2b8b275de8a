import pytest
import torch

from eyrie.models.attention import Span
from eyrie.models.backends.select import select_backend
from eyrie.models.decoder import DecoderSlice
from eyrie.models.device import DeviceConfig
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.target import Target
from tests.kit.oracle import assert_same

SPANS = [Span(0, 5, [3, 1]), Span(0, 2, [0]), Span(0, 2, [2])]


def whole_decoder(model, device_config):
    target = Target.read(Checkpoint.find(str(model)))
    weights = target.weights(select_backend(device_config))
    return DecoderSlice(weights, target.spec, range(target.spec.num_layers), 8, 4)


def run(decoder, device_config, spans):
    token_ids = device_config.indices([at for span in spans for at in range(span.start, span.end)])
    return decoder.head(decoder.forward(decoder.embedding(token_ids), [spans], [], {})[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_stays_on_its_configured_device(text_model, dtype):
    """torch refuses to mix the meta device with the CPU, as it does a GPU."""
    device_config = DeviceConfig(torch.device("meta"), dtype)
    logits = run(whole_decoder(text_model, device_config), device_config, SPANS)
    assert (logits.device.type, logits.dtype, len(logits)) == ("meta", dtype, 9)


def test_unwritten_slots_are_never_read(text_model, monkeypatch):
    device_config, results = DeviceConfig.on_cpu(), []
    for filling in 0.0, torch.nan:
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty", lambda s, value=filling, **k: torch.ones(s, **k) * value)
            decoder = whole_decoder(text_model, device_config)
        run(decoder, device_config, [Span(0, 6, [3, 1]), Span(0, 4, [0, 2])])
        results.append(run(decoder, device_config, [Span(6, 1, [3, 1]), Span(4, 1, [0, 2])]))
    assert_same(*results)
