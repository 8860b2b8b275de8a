"""The workers on a fake GPU: nothing stays on the host, and a step waits for the GPU once."""

import math
from dataclasses import dataclass, replace

import pytest
import torch

from eyrie.actors.encoder import EncoderWorker
from eyrie.cluster.messages import Batch, DraftInput, EncodeImage, FetchEmbeddings
from eyrie.cluster.topology import DRAFTER, Address
from eyrie.deploy.structured.matcher import LLGuidanceMatcher
from eyrie.models.backends.select import select_backend
from eyrie.models.backends.triton import cuda_graphs
from eyrie.models.backends.triton.kernels import elementwise
from eyrie.models.device import DeviceConfig
from eyrie.models.drafters.chain import EagleDrafter
from eyrie.models.families.idefics3 import Idefics3
from eyrie.models.layers.decoder_layer import DecoderLayer
from eyrie.models.layers.embedding import Embedding, LMHead
from eyrie.models.layers.moe import load_experts, load_stack
from eyrie.models.loading.linear_method import LinearMethod
from eyrie.models.loading.weights import Weights
from eyrie.models.quantization.config import QuantizationConfig
from eyrie.models.quantization.matrix import lies_transposed
from eyrie.models.sharding import Sharding
from tests.kit import tiny
from tests.kit.eagle import PlainEagle
from tests.kit.fake_gpu import GPU, FakeGpu, RefusedError, is_on_gpu
from tests.kit.families import VISION, WRITERS
from tests.kit.gemma4 import write_assistant
from tests.kit.marks import slow
from tests.kit.rig import Rig
from tests.kit.tiny import WIDE

DEVICE_CONFIG = DeviceConfig(GPU, torch.bfloat16, "triton", cuda_graphs=True)
CUTS = [1, 2]  # each of the three stages has a layer that deepstack embeddings follow
FIRST, LAST = Address("stage", 0), Address("stage", len(CUTS))
MOST_WAITS = {LAST: 1, DRAFTER: 1}  # for a message; the others may not wait at all
# A family's own code is the same without padding. These have every kind of attention and router.
UNPADDED_IN_CI = {"inkling_text", "llama4_text", "mistral4", "qwen3_vl_moe"}
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 1, "top_p": 0.8},
    {"temperature": 1, "top_k": 5},
]


@dataclass(frozen=True)
class Handled:
    """A worker's handling of one message."""

    address: Address
    message: object
    tensors: set[str]
    waits: list[str]


def serve(
    model, drafter, has_images=False, device_config=DEVICE_CONFIG, most_waits=MOST_WAITS, **options
):
    """Answers a batch with each kind of sampling, and holds every worker to the rules."""
    history = []
    with FakeGpu() as gpu:
        rig = Rig(model, drafter, CUTS, device_config=device_config)
        for address, worker in rig.pipeline.by_address.items():
            worker.handle = checked(worker, address, gpu, most_waits.get(address, 0), history)
        for number, sampling in enumerate(SAMPLINGS):
            parts = (WIDE, "?") if has_images and number == 0 else (str(number),)
            rig.add(*parts, max_tokens=3 + number % 2, **{"ignore_eos": True} | sampling | options)
        rig.run()
    assert [each.failure for each in rig.outputs if each.failure] == []
    assert rig.stats.draft_tokens > 0
    assert any(len(set(block.num_proposals) - {0}) > 1 for block in rig.blocks), "chains alike"
    for address in LAST, DRAFTER:
        assert any(handled.waits for handled in history if handled.address == address)
    return gpu, history


def checked(worker, address, gpu, most_waits, history):
    handle = worker.handle

    def check(message, tensors):
        assert_placed(tensors, f"sent to {address}")
        gpu.waits.clear()
        handle(message, tensors)
        history.append(Handled(address, message, set(tensors), list(gpu.waits)))
        if isinstance(message, EncodeImage):  # towers read their grids, but no step waits for them
            assert_placed(worker.cache, "cached")
        else:
            assert len(gpu.waits) <= most_waits, f"too many waits in {address!r}: {gpu.waits}"

    return check


def assert_placed(tensors, fate):
    for name, tensor in tensors.items():
        assert is_on_gpu(tensor), f"{name} is {fate} in host memory"
        assert tensor.dtype == torch.bfloat16, f"{name} is {fate} as {tensor.dtype}"


def received(history, address, kind):
    """The names of the tensors that came with such messages."""
    chosen = (t for t in history if t.address == address and isinstance(t.message, kind))
    return {name for handled in chosen for name in handled.tensors}


@pytest.fixture(params=["padded", "unpadded"])
def is_padded(request, monkeypatch):
    if request.param == "unpadded":
        monkeypatch.setattr(cuda_graphs, "PADDED_SIZES", ())  # every batch is too large for a graph
    return request.param == "padded"


@pytest.mark.parametrize(
    ("is_padded", "family"),
    [
        *(("padded", family) for family in WRITERS),
        *(("unpadded", f) if f in UNPADDED_IN_CI else slow("unpadded", f) for f in WRITERS),
    ],
    indirect=["is_padded"],
)
def test_every_family_with_eagle3(model_of, drafter, family, is_padded):
    gpu, history = serve(model_of(family), drafter, has_images=family in VISION)
    assert {"_norm", "_rope_and_store", "_attend", "_best_of_each_block"} <= set(gpu.launches)
    assert (gpu.num_captures > 0) == is_padded
    assert received(history, FIRST, FetchEmbeddings) == ({"images"} if family in VISION else set())
    assert ("extra.2" in received(history, LAST, Batch)) == family.startswith("qwen3_vl")


@pytest.mark.parametrize(
    ("family", "model_type", "takes_images"),
    [("llama", "llama", False), ("mistral3", "mistral", True), ("llama4", "llama4_text", True)],
)
def test_the_first_eagle(model_of, tmp_path, family, model_type, takes_images, is_padded):
    drafter = PlainEagle(model_type).write(tmp_path)
    _, history = serve(model_of(family), drafter, has_images=takes_images)
    assert ("draft_images" in received(history, DRAFTER, DraftInput)) == takes_images


def test_an_fp8_kv_cache(model_of, drafter):
    serve(model_of("llama"), drafter, device_config=DEVICE_CONFIG.with_kv_cache_dtype("fp8"))


def test_gemma4s_assistant(model_of, tmp_path):
    model = model_of("gemma4_text")
    gpu, history = serve(model, write_assistant(tmp_path, model))
    assert gpu.num_captures > 0
    assert received(history, DRAFTER, DraftInput) == {"aux_hidden_states"}


def test_mtp(model_of, is_padded):
    gpu, history = serve(model_of("inkling_mm_model"), None, has_images=True)
    assert "_store" in gpu.launches and "draft_images" in received(history, DRAFTER, DraftInput)


@pytest.mark.parametrize("option", ["norm_before_fc", "fc_norm"])
def test_eagle3_with_norms_on_its_aux_hidden_states(model_of, tmp_path, option):
    drafter = tiny.write_drafter(tmp_path, layer={"num_hidden_layers": 2}, **{option: True})
    serve(model_of("llama"), drafter)


def test_logits_processing_adds_no_wait_and_logprobs_add_two(model_of, drafter, monkeypatch):
    # The fake GPU runs no kernel, so what it draws would break any grammar.
    monkeypatch.setattr(LLGuidanceMatcher, "advance", lambda *_: None)
    options = {"repetition_penalty": 1.2, "logit_bias": {3: 1}, "min_tokens": 3, "min_p": 0.1}
    text = {"type": "json_object", "schema": {"const": "forced, so that there are drafts"}}
    serve(model_of("llama"), drafter, **options, response_format=text, ignore_eos=False)
    serve(model_of("llama"), drafter, most_waits=MOST_WAITS | {LAST: 3}, logprobs=True)


def test_without_triton_only_the_sampler_waits_more(model_of, drafter):
    plain = replace(DEVICE_CONFIG, backend="reference")
    gpu, _ = serve(model_of("qwen3_vl"), drafter, True, plain, MOST_WAITS | {LAST: math.inf})
    assert gpu.launches == []


@pytest.mark.parametrize("sharding", [Sharding(), Sharding(1, 2)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_transposed_experts_reach_the_gpu_as_they_are_stored(dtype, sharding):
    shapes = {"gate_up_proj": (2, 8, 32), "down_proj": (2, 16, 8)}
    stacks = {name: torch.ones(shape).to(dtype) for name, shape in shapes.items()}
    stacks |= {f"{name}_scale": torch.ones(2) for name in shapes}
    with FakeGpu() as gpu:
        uploads, gpu.upload = [], lambda tensor, *_: uploads.append(tensor.stride(1))
        method = LinearMethod(QuantizationConfig("fp8"))
        weights = Weights(stacks, select_backend(DEVICE_CONFIG), method, sharding=sharding)
        load_experts(weights, 2, 8, 16, is_transposed=True)
    assert set(uploads) == {1}
    own = sharding.features(16)
    gate_up = next(load_stack(weights, "gate_up_proj", (2, own + own, 8), True))
    assert lies_transposed(getattr(gate_up, "codes", gate_up))


def read(hidden):
    hidden.sum().item()
    return hidden


def add_host_tensor(hidden):
    return hidden + torch.zeros(hidden.shape, dtype=hidden.dtype)


@pytest.mark.parametrize(
    ("owner", "method", "fault", "complaint"),
    [
        (DecoderLayer, "finish", add_host_tensor, "mixes the GPU"),
        (Embedding, "__call__", torch.Tensor.cpu, "_norm was given a host tensor"),
        (DecoderLayer, "finish", read, "a graph cannot hold item"),
        (Idefics3, "fuse_embeddings", read, "too many waits in .*stage.*item at .*test_devices"),
        (LMHead, "__call__", read, "too many waits in .*stage.*item.*tolist"),
        (EagleDrafter, "_embed", read, "too many waits in .*drafter.*item.*tolist"),
        (EncoderWorker, "_gather", read, "too many waits in .*encoder"),
        (EncoderWorker, "_gather", torch.Tensor.float, "images is sent to .* as torch.float32"),
        (Idefics3, "encode", torch.Tensor.cpu, "cached in host memory"),
        (Idefics3, "encode", torch.Tensor.float, "cached as torch.float32"),
    ],
)
def test_a_planted_fault_is_found(model_of, drafter, monkeypatch, owner, method, fault, complaint):
    sound = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: fault(sound(*arguments)))
    with pytest.raises((RefusedError, AssertionError), match=complaint):
        serve(model_of("idefics3"), drafter, has_images=True)


# Of `x`, which is four numbers on the GPU, and `host`, which is four more.
REFUSED = {
    "a sum": lambda x, host: x + host,
    "a join": lambda x, host: torch.cat([x, host]),
    "a view's product": lambda x, host: x.view(2, 2).T @ host.view(2, 2),
    "a selection": lambda x, host: x.index_select(0, host.long()),
    "indexing the host": lambda x, host: host[x.long()],
    "scattered host tensor": lambda x, host: x.index_put_((x.long(),), host),
    "adding to a host number": lambda x, host: host[0].add_(x[0]),
    "a weight never loaded": lambda x, host: x * torch.ones(4, device="meta"),
    "numpy": lambda x, host: x.numpy(),
    "a kernel": lambda x, host: elementwise.rms_norm(x[None], host, 1e-6),
}
WAITING = {
    "item": lambda x, host: x[0].item(),
    "tolist": lambda x, host: x.tolist(),
    "a condition": lambda x, host: bool(x.any()),
    "a size": lambda x, host: torch.arange(x.long()[0]),
    "nonzero": lambda x, host: x.nonzero(),
    "where": lambda x, host: torch.where(x > 0),
    "unique": lambda x, host: x.unique_consecutive(),
    "repeats": lambda x, host: x.repeat_interleave(x.long()),
    "a mask": lambda x, host: x[x > 0],
    "a stream": lambda x, host: torch.cuda.current_stream().synchronize(),
    "cpu": lambda x, host: x.cpu(),
    "copying out": lambda x, host: host.copy_(x),
    "copying in": lambda x, host: x.copy_(host),
    "unpinned memory": lambda x, host: host.to(GPU, non_blocking=True),
    "a literal": lambda x, host: torch.tensor([1], device=x.device),
    "a list of indices": lambda x, host: x[[0, 2]],
}
FREE = {
    "a host number": lambda x, host: x * host[0],
    "indices": lambda x, host: x[x.long()],
    "a range": lambda x, host: x + torch.arange(4, device=x.device),
    "pinned memory": lambda x, host: DEVICE_CONFIG.send(host),
    "a kernel": lambda x, host: elementwise.rms_norm(x[None], x, 1e-6),
}


@pytest.fixture(params=[False, True], ids=["autograd", "inference"])
def gpu(request):
    """Inference mode changes which operations torch breaks into parts before they are seen."""
    with FakeGpu() as gpu, torch.inference_mode(request.param):
        yield gpu


def operands():
    return torch.ones(4, device=GPU), torch.ones(4)


@pytest.mark.parametrize("case", REFUSED)
def test_the_gpu_refuses(gpu, case):
    with pytest.raises(RefusedError):
        REFUSED[case](*operands())


@pytest.mark.parametrize("case", WAITING)
def test_the_gpu_notes_one_wait_for(gpu, case):
    WAITING[case](*operands())
    assert len(gpu.waits) == 1


@pytest.mark.parametrize("case", FREE)
def test_the_gpu_allows(gpu, case):
    assert FREE[case](*operands()).device == GPU
    assert gpu.waits == []


def test_a_graph_cannot_hold_a_copy_from_the_host(gpu):
    with pytest.raises(RefusedError, match="graph"):
        gpu.capture(lambda: DEVICE_CONFIG.indices([1]))


@pytest.mark.slow
def test_an_mtp_head_with_experts(model_of, is_padded):
    gpu, history = serve(model_of("qwen3_5_moe"), None, has_images=True)
    assert {"_convolve", "_recur", "_norm_and_gate"} <= set(gpu.launches)
    assert (gpu.num_captures > 0) == is_padded
    assert received(history, FIRST, FetchEmbeddings) == {"images", "draft_images"}
