import pytest
import torch

from eyrie.models import linear
from eyrie.models.linear import PackedLinear, PlainLinear, can_pack, make_linear
from eyrie.models.placement import Placement
from tests.kit.oracle import assert_same

AUTO = Placement.on_cpu("auto")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.skipif(not can_pack(), reason="FBGEMM cannot run here")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows", "fed", "out"), [(1, 1, 1), (4, 576, 960), (3, 17, 5), (130, 33, 65)]
)
def test_16_bit_weights_are_packed_and_give_float32s_answer(dtype, rows, fed, out):
    weight, bias = (0.1 * torch.randn(out, fed)).to(dtype), torch.randn(out).to(dtype)
    packed, given = make_linear(weight, bias, AUTO), torch.randn(fed, rows).T
    assert isinstance(packed, PackedLinear)
    assert_same(packed(given), PlainLinear(weight.float(), bias.float())(given))


@pytest.mark.parametrize(
    "weight",
    [
        torch.tensor([[1 + 2**-20, 1.0]]),
        torch.tensor([[1e6, 1.0]], dtype=torch.bfloat16),
        torch.tensor([[1e-9, 3e-9]], dtype=torch.bfloat16),
    ],
    ids=["float32", "too large for float16", "too small for float16"],
)
def test_weights_that_float16_cannot_hold_are_not_rounded(weight):
    assert torch.equal(make_linear(weight, None, AUTO)(torch.eye(2)), weight.float().T)


@pytest.mark.skipif(not can_pack(), reason="FBGEMM cannot run here")
def test_small_bfloat16_weights_stay_in_16_bits():
    weight, bias = (0.001 * torch.randn(65, 33)).bfloat16(), 0.001 * torch.randn(65)
    product, given = make_linear(weight, bias, AUTO), torch.randn(3, 33)
    assert isinstance(product, linear.RescaledLinear)
    assert_same(1000 * product(given), 1000 * PlainLinear(weight.float(), bias)(given))


def test_the_twin_runs_where_the_kernel_cannot(monkeypatch):
    monkeypatch.setattr(linear, "can_pack", lambda: False)
    weight = torch.randn(3, 2).half()
    twin = make_linear(weight, None, AUTO)
    assert isinstance(twin, PlainLinear)
    assert torch.equal(twin(torch.eye(2)), weight.float().T)
