import pytest
import torch
from fp8_cases import assert_groups, assert_layer, ends, varied, weights

from devguard import fp8
from devguard.fp8 import reference
from devguard.fp8.arguments import OUTPUT_DTYPES


@pytest.fixture(params=["gpu", "cpu"])
def anywhere(request, device):
    return device if request.param == "gpu" else torch.device("cpu")


@pytest.mark.parametrize("dtype", OUTPUT_DTYPES, ids=str)
@pytest.mark.parametrize("block", [(128, 128), (1, 272), (136, 272), (32, 64)], ids=str)
def test_gradients_for_x_and_bias(anywhere, dtype, block):
    w, s = weights(136, 272, anywhere, *block)
    x = torch.randn(2, 3, 272, device=anywhere, dtype=dtype, requires_grad=True)
    bias = torch.randn(136, device=anywhere, requires_grad=True)
    gradient = torch.randn(2, 3, 136, device=anywhere, dtype=dtype)
    fp8.fp8_linear(x, w, s, bias, block_size=block).backward(gradient)
    assert_layer(x.grad, gradient, reference.dequantize(w, s, *block).T, run=None)
    torch.testing.assert_close(bias.grad, gradient.float().sum((0, 1)))


def test_a_gradient_through_a_transposed_view(anywhere):
    w, s = weights(300, 140, anywhere)
    x, gradient = varied(3, 300, anywhere).requires_grad_(), varied(3, 140, anywhere)
    fp8.fp8_linear(x, w.T, s).backward(gradient)
    assert_layer(x.grad, gradient, reference.dequantize(w, s, 128, 128), run=None)


def test_the_bias_alone_of_a_single_row_and_a_result_changed_in_place(anywhere):
    bias = torch.zeros(16, device=anywhere, requires_grad=True)
    y = fp8.fp8_linear(torch.ones(128, device=anywhere), *weights(16, 128, anywhere), bias)
    y.mul_(3).sum().backward()
    assert bias.grad.tolist() == [3] * 16


@pytest.mark.parametrize("dtype", OUTPUT_DTYPES, ids=str)
@pytest.mark.parametrize("block", [(128, 128), (1, 272)], ids=str)
def test_a_gradient_for_each_group(anywhere, dtype, block):
    sizes = [70, 0, 1, 17]
    w, s = weights(136, 272, anywhere, *block, experts=4)
    x, gradient = varied(90, 272, anywhere).to(dtype), varied(90, 136, anywhere).to(dtype)
    fp8.fp8_grouped_linear(x.requires_grad_(), w, s, ends(sizes, anywhere)).backward(gradient)
    assert_groups(x.grad, gradient, reference.dequantize(w, s, *block).mT, sizes, run=None)


def test_an_adapter_trains_beneath_a_frozen_weight(device):
    # As in transformers, the weight and its scales are parameters that ask for gradients.
    w, s = map(
        torch.nn.Parameter, reference.quantize(torch.randn(64, 128, device=device), 128, 128)
    )
    x, adapter = torch.randn(4, 8, device=device), torch.zeros(8, 128, device=device)
    target = torch.randn(4, 64, device=device)
    optimizer = torch.optim.SGD([adapter.requires_grad_()], lr=0.05)
    losses = []
    for _ in range(12):
        optimizer.zero_grad()
        losses.append((fp8.fp8_linear(x @ adapter, w, s) - target).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 5
    assert w.grad is None and s.grad is None
    assert not fp8.fp8_linear(x @ adapter.detach(), w, s).requires_grad


USES = {
    "fp8_block_matmul": lambda A, As, B, Bs: fp8.fp8_block_matmul(A, B, As, Bs),
    "in Triton": lambda A, As, B, Bs: fp8.w8a8_block_fp8_matmul_triton(A, B, As, Bs, None),
    "in place": lambda A, As, B, Bs: fp8.fp8_block_matmul(A, B, As, Bs).mul_(2),
    "dequantised": lambda A, As, B, Bs: fp8.weight_dequant_block(A, As, [1, 128]),
    "the values": lambda A, As, B, Bs: A.float(),
    "the scales": lambda A, As, B, Bs: As,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_backward_through_act_quant_raises(device, use):
    x, pair = torch.randn(2, 128, device=device, requires_grad=True), weights(128, 128, device)
    y = x + use(*fp8.act_quant(x), *pair)
    with pytest.raises(RuntimeError, match=r"act_quant.*fp8_linear"):
        y.sum().backward()
    (x + use(*fp8.act_quant(x.detach()), *pair)).sum().backward()
    with torch.no_grad():
        assert not use(*fp8.act_quant(x), *pair).requires_grad


def test_quantising_and_dequantising_a_weight_stay_detached(device):
    w, s = fp8.triton_quantize_fp8_block(torch.randn(130, 128, device=device, requires_grad=True))
    assert not w.requires_grad and not s.requires_grad
    w, s = torch.nn.Parameter(w), torch.nn.Parameter(s)
    assert not fp8.weight_dequant_block(w.T, s.T).requires_grad
    A, As = fp8.act_quant(torch.randn(2, 128, device=device))
    assert not fp8.fp8_block_matmul(A, w, As, s).requires_grad
