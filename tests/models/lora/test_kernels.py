"""Each backend's LoRA against the formula, on odd shapes and over quantised weights."""

from dataclasses import replace

import pytest
import torch

from eyrie.models.backends.lora import LoraUpdate, list_lora_ids
from eyrie.models.backends.select import select_backend
from eyrie.models.device import DeviceConfig
from eyrie.models.quantization.matrix import to_dense
from tests.kit.adapters import TINY_SCORED, Adapted, assert_scored_as
from tests.kit.marks import slow
from tests.kit.matrices import random_matrix
from tests.kit.oracle import oracle_for
from tests.kit.rig import Rig
from tests.kit.tiny import write_llama
from tests.kit.triton_device import GRAPHED, PLAIN, TRITON

IN, OUT = 160, 203
C = DeviceConfig.on_cpu()
# Adapter 2 has nothing in this layer, and nor has 5. The last run takes the rows after it too.
RUNS = [(3, 2), (0, 1), (1, 7), (2, 1), (4, 3), (5, 1), (3, 1), (1, 1)]


def random_updates():
    def update(start, width, rank, dtype, has_gains=False):
        a, b = (0.1 * torch.randn(shape).to(dtype) for shape in [(rank, IN), (width, rank)])
        return LoraUpdate(start, a, b, 1.7, 0.5 + torch.rand(width) if has_gains else None)

    torch.manual_seed(0)
    return {
        1: [update(0, 131, 16, torch.float32), update(170, 33, 3, torch.bfloat16)],
        3: [update(131, 39, 37, torch.float16)],
        4: [update(5, 70, 1, torch.float32, has_gains=True)],
    }


def by_formula(rows, weight, bias, updates):
    ids = list_lora_ids(RUNS).tolist()
    expected = rows @ to_dense(weight).T
    for at, row in enumerate(rows):
        for each in updates.get(ids[min(at, len(ids) - 1)], ()):
            expected[at, each.outputs] += each.scale * each.b.float() @ each.a.float() @ row
            expected[at, each.outputs] *= 1 if each.gains is None else each.gains
    return expected + bias


@pytest.mark.parametrize(
    ("device_config", "kind", "num_rows"),
    [
        (PLAIN, "int4 with zero points", 20),
        (C, None, 130),
        (C, "int4 with zero points", 20),
        (TRITON, "fp8", 20),
        slow(TRITON, None, 1030),
    ],
    ids=lambda value: getattr(value, "backend", value),
)
def test_each_row_gets_its_own_adapter(device_config, kind, num_rows):
    backend, updates = select_backend(device_config), random_updates()
    weight = random_matrix(kind, OUT, IN, 32) if kind else 0.1 * torch.randn(OUT, IN)
    rows, bias = torch.randn(num_rows, IN), torch.randn(OUT)
    linear = backend.adapt_linear(backend.make_linear(weight, bias), bias, updates)
    backend.select_adapters(RUNS)
    actual = linear(device_config.put(rows)[None])[0].cpu()
    torch.testing.assert_close(
        actual, by_formula(rows, weight, bias, updates), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("num_inputs", [1, 7])
def test_an_odd_number_of_inputs_cannot_be_halved(num_inputs):
    backend, (weight, a) = select_backend(C), torch.randn(2, 5, num_inputs)
    rows, b = torch.randn(3, num_inputs), torch.randn(5, 5)
    updates = {1: [LoraUpdate(0, a, b, 2.0)]}
    linear = backend.adapt_linear(backend.make_linear(weight, None), None, updates)
    backend.select_adapters([(1, 3)])
    torch.testing.assert_close(linear(rows), rows @ (weight + 2 * b @ a).T, atol=1e-4, rtol=1e-4)


def test_an_update_is_not_rounded_beside_an_int8_matmul():
    backend, updates = select_backend(replace(C, quantization="int8")), random_updates()
    del updates[4]  # its gains would scale the matmul's rounding too
    weight, rows = random_matrix("int8", OUT, IN, IN), torch.randn(20, IN)
    linear = backend.make_linear(weight, None)
    plain = linear(rows)
    linear = backend.adapt_linear(linear, None, updates)
    backend.select_adapters(RUNS)
    assert linear.matrix.has_int8_inputs
    expected = by_formula(rows, torch.zeros(OUT, IN), plain, updates)
    torch.testing.assert_close(linear(rows), expected, atol=1e-4, rtol=1e-4)


def test_a_rows_bits_do_not_depend_on_its_batch_in_c():
    backend, updates = select_backend(C), random_updates()
    linear = backend.adapt_linear(backend.make_linear(torch.randn(OUT, IN), None), None, updates)
    rows = torch.randn(17, IN)
    backend.select_adapters(RUNS)
    for row, lora_id, together in zip(rows, list_lora_ids(RUNS), linear(rows), strict=True):
        backend.select_adapters([(lora_id, 1)])
        assert torch.equal(linear(row[None])[0], together)


def test_one_graph_serves_every_mix_of_adapters(tmp_path, monkeypatch):
    """A graph on a GPU keeps the addresses that it was captured with."""
    from eyrie.models.backends.triton import lora

    buffers, launch = [], lora.add_lora
    monkeypatch.setattr(lora, "add_lora", lambda *a: buffers.append(a[1]) or launch(*a))
    model = write_llama(tmp_path / "model", num_hidden_layers=1)
    oracles = {None: oracle_for(model)}
    oracles["lora"] = Adapted(model, tmp_path / "lora", target_modules=["v_proj", "down_proj"])
    rig = Rig(model, lora_modules=(f"lora={tmp_path / 'lora'}",), device_config=GRAPHED)
    for names in [None, "lora"], ["lora", None]:
        requests = [rig.add("Hi", model=n, **TINY_SCORED | {"max_tokens": 2}) for n in names]
        rig.run()
        for name, request in zip(names, requests, strict=True):
            assert_scored_as(oracles[name], ("Hi",), request)
    assert len({ids.data_ptr() for ids in buffers}) == 1
