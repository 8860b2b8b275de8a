import re
import resource
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from eyrie.models.device import DeviceConfig
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.target import Target
from eyrie.models.training.atomic import replacing
from eyrie.models.training.attention import UnrolledAttention
from eyrie.models.training.features import Example
from eyrie.models.training.init import DraftInit
from eyrie.models.training.model import DraftModel
from eyrie.models.training.muon import Muon, _iterate, _iterate_on_gram
from eyrie.models.training.recipe import Recipe
from eyrie.models.training.trainer import Trainer
from tests.kit import tiny
from tests.kit.oracle import assert_same
from tests.kit.quantized import FORMATS, write_quantized
from tests.kit.rig import Rig, make_plan


@pytest.mark.parametrize(
    "window", [{}, {"layer_types": ["sliding_attention"], "sliding_window": 6}]
)
def test_unrolled_steps_give_the_draft_logits_of_serving(vision_model, oracle, tmp_path, window):
    rig = Rig(vision_model, tiny.write_drafter(tmp_path, layer=window, norm_output=True))
    request = rig.add("Hello there")
    rig.step()
    token_ids = request.token_ids + request.drafts  # as if the target had agreed with them
    _, hidden_states = oracle.forward(("Hello there",), token_ids[request.num_prompt_tokens : -1])
    states = torch.cat([hidden_states[at] for at in (2, 4, 5, 8)], -1)
    example = Example(torch.tensor(token_ids), request.num_prompt_tokens, states)
    other = Example(torch.arange(6), 4, torch.randn(5, states.shape[1]))

    init = DraftInit.from_checkpoint(rig.plan.drafter)
    draft_model = DraftModel(rig.plan.target, init, DeviceConfig.on_cpu("float32"), seed=0)
    steps = draft_model._unroll(draft_model.pack([other, example]), num_steps=3)
    assert_same(torch.stack([step.logits[2] for step in steps]), torch.cat(rig.draft_logits))
    assert draft_model.draft(example, 3)[0] == request.drafts


def test_an_update_stays_on_its_configured_device(text_model):
    """torch refuses to mix the meta device with the CPU, as it does a GPU."""
    target = make_plan(text_model)[0].target
    init = DraftInit.from_scratch(target, Recipe(), torch.arange(50))
    draft_model = DraftModel(
        target, init, DeviceConfig(torch.device("meta"), torch.float32), seed=0
    )
    example = Example(torch.arange(9), 4, torch.randn(8, 4 * tiny.WIDTH).bfloat16())
    draft_model.loss(draft_model.pack([example, example]), Recipe()).backward()
    Muon([p for p in draft_model.parameters if p.ndim == 2], 0.1, 0.1).step()
    assert {parameter.grad.device.type for parameter in draft_model.parameters} == {"meta"}


def test_the_cpus_and_the_gpus_orthogonalisations_agree():
    torch.manual_seed(0)
    matrix = torch.randn(20, 50) / 32
    assert_same(_iterate(matrix), _iterate_on_gram(matrix))
    assert torch.linalg.svdvals(_iterate(matrix)).sub(1).abs().max() < 0.35


@pytest.mark.parametrize("write", [torch.save, save_file])
def test_a_write_that_runs_out_of_room_says_so_and_leaves_the_old_file(tmp_path, write):
    (tmp_path / "file").write_text("old")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="is the disk full"), replacing(tmp_path / "file") as file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
        try:
            write({"weights": torch.zeros(10_000)}, file)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


@pytest.mark.parametrize("window", [None, 5, 40])
def test_tiled_attention_sees_each_rows_window_and_its_own_later_keys(window):
    torch.manual_seed(0)
    lengths, counts = [150, 3, 70, 33], [70, 1, 32, 33]
    queries, first = torch.randn(sum(counts), 4, 6), torch.randn(sum(lengths), 4, 6)
    later = list(torch.randn(2, sum(counts), 4, 6))
    expected = []
    for rows, count in zip(first.split(lengths), counts, strict=True):
        for end in range(len(rows) - count + 1, len(rows) + 1):
            own = [step[len(expected), None] for step in later]
            seen = torch.cat([rows[:end][-(window or end) :], *own])
            keys, values = seen.repeat_interleave(2, 1).transpose(0, 1).chunk(2)
            scores = queries[len(expected), :, None] @ keys.mT / 6**0.5
            expected.append((scores.softmax(-1) @ values).flatten())
    windows = UnrolledAttention(lengths, counts, window, DeviceConfig.on_cpu())
    assert_same(windows.attend(queries, first, later), torch.stack(expected))


@pytest.mark.parametrize(("num_tokens", "size"), [(10**4, 1024), (2**20, 2048), (10**9, 4096)])
def test_updates_grow_with_the_data_but_a_resumed_run_keeps_its_own(text_model, num_tokens, size):
    target = make_plan(text_model)[0].target
    init = DraftInit.from_scratch(target, Recipe(), torch.arange(50))
    draft_model = DraftModel(target, init, DeviceConfig.on_cpu("float32"), seed=0)
    trainer = Trainer(draft_model, SimpleNamespace(num_tokens=num_tokens), Recipe())
    assert trainer.progress.tokens_per_update == size
    saved = {"tokens_per_update": 1024, "num_updates": 7, "num_tokens": 7300, "share": 0.1}
    trainer.restore(trainer.state() | {"progress": saved})
    assert (trainer.progress.tokens_per_update, trainer.progress.num_updates) == (1024, 7)


def test_labels_come_from_a_quantised_heads_weights_and_not_its_codes(tmp_path):
    tiny.write_llama(source := tmp_path / "source")
    heads = []
    for folder in write_quantized(source, tmp_path, FORMATS["fp8 by tensor"], re.compile("embed")):
        target = Target.read(Checkpoint.find(str(folder)))
        init = DraftInit.from_scratch(target, Recipe(), torch.arange(16))
        on_cpu = DeviceConfig(torch.device("cpu"), torch.float32)
        heads.append(DraftModel(target, init, on_cpu, seed=0)._target_head)
    assert torch.allclose(*heads, rtol=0.01)
