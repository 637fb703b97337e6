"""With one device current and the inputs on the other."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fp8_cases import (
    assert_groups,
    assert_layer,
    assert_product,
    assert_same,
    ends,
    needs_gpu,
    operands,
    varied,
    weights,
)

from devguard import fp8
from devguard.fp8 import reference
from devguard.fp8.arguments import FP8
from devguard.testing import assert_device_safe, two_devices

MATMULS = [fp8.w8a8_block_fp8_matmul_triton, fp8.fp8_block_matmul]


@pytest.fixture
def call():
    """Calls a function on each device in turn, twice, since later calls reuse a compiled kernel."""
    with two_devices() as devices:

        def call(function, *args):
            for device in (devices.current, devices.other) * 2:
                result = function(*[a.to(device) if torch.is_tensor(a) else a for a in args])
                results = result if isinstance(result, tuple) else (result,)
                assert {tensor.device for tensor in results} == {device}
                assert torch.cuda.current_device() == devices.current.index
            return result

        yield call


def test_dequantize(call):
    x = torch.arange(256 * 256, dtype=torch.float32).view(256, 256)
    s = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    y = call(fp8.weight_dequant_block, x, s, 128, torch.float32)
    assert_same(y, x * torch.kron(s, torch.ones(128, 128)))


def test_act_quant(call):
    x = torch.arange(2 * 128, dtype=torch.float32).view(2, 128)
    y, s = call(fp8.act_quant, x)
    assert_same(s, torch.tensor([[127.0], [255.0]]) / 448)
    assert_same(y, (x / s.cpu()).to(FP8))


def test_quantize_tiles(call):
    x = torch.arange(130 * 130, dtype=torch.float32).view(130, 130)
    y, s = call(fp8.triton_quantize_fp8_block, x)
    assert_same(s, x[[127, 129]][:, [127, 129]] / 448)
    assert_same(y, reference.quantize(x, 128, 128)[0])


@pytest.mark.parametrize("multiply", MATMULS)
def test_matmul_of_ones(call, multiply):
    ones = torch.ones(128, 128).to(FP8)
    C = call(multiply, ones, ones, torch.ones(128, 1), torch.ones(1, 1), [128, 128])
    assert_same(C, torch.full((128, 128), 128.0))


@pytest.mark.parametrize(
    "shape",
    [(2, 64, 2048), (40, 64, 4096), pytest.param((2048, 4096, 8192), marks=needs_gpu)],
    ids=["few rows with K split", "more rows with K split", "cuBLAS"],
)
def test_every_way_to_multiply(shape):
    inputs = operands(*shape, "cuda" if torch.cuda.is_available() else "cpu")
    with two_devices():
        C = assert_device_safe(fp8.fp8_block_matmul, *inputs).to(inputs[0].device)
    assert_product(C, *inputs)


def test_inputs_on_both_devices_are_refused():
    with two_devices() as devices:
        A, B, As, Bs = operands(2, 16, 128, devices.other)
        with pytest.raises(ValueError, match=f"^Bs is on {devices.current}, but A is on"):
            fp8.fp8_block_matmul(A, B, As, Bs.to(devices.current))


@pytest.mark.parametrize("shape", [(2, 64, 256), (70, 64, 4096)], ids=["few rows", "K split"])
def test_the_layer_and_its_backward(shape):
    M, N, K = shape
    with two_devices() as devices:
        for device in (devices.other, devices.current) * 2:
            x, (w, s) = varied(M, K, device).requires_grad_(), weights(N, K, device)
            bias, wide = torch.ones(N, device=device), reference.dequantize(w, s, 128, 128)
            y = fp8.fp8_linear(x, w, s, bias)
            y.backward(y.detach())
            assert_layer(y, x, wide, bias)
            assert_layer(x.grad, y.detach(), wide.T, run=None)


@pytest.mark.parametrize("sizes", [[1, 0, 1], [30, 0, 70]], ids=str)
def test_the_grouped_layer_and_its_backward(sizes):
    with two_devices() as devices:
        for device in (devices.other, devices.current) * 2:
            x = varied(sum(sizes), 256, device).requires_grad_()
            w, s = weights(64, 256, device, experts=3)
            wide = reference.dequantize(w, s, 128, 128)
            y = fp8.fp8_grouped_linear(x, w, s, ends(sizes, device))
            y.backward(y.detach())
            assert_groups(y, x, wide, sizes)
            assert_groups(x.grad, y.detach(), wide.mT, sizes, run=None)


def every_call(device):
    x, (A, B, As, Bs) = varied(70, 256, device), operands(70, 64, 256, device)
    one_row, experts = x[:1].clone(), (*weights(64, 256, device, experts=2), ends([30, 40], device))
    return {
        "act_quant": lambda: fp8.act_quant(x)[0],
        "triton_quantize_fp8_block": lambda: fp8.triton_quantize_fp8_block(x)[0],
        "weight_dequant_block": lambda: fp8.weight_dequant_block(B, Bs),
        "w8a8_block_fp8_matmul_triton": lambda: fp8.w8a8_block_fp8_matmul_triton(
            A, B, As, Bs, None
        ),
        "fp8_block_matmul": lambda: fp8.fp8_block_matmul(A, B, As, Bs),
        "fp8_linear": lambda: torch.cat([fp8.fp8_linear(rows, B, Bs) for rows in (one_row, x)]),
        "fp8_grouped_linear": lambda: fp8.fp8_grouped_linear(x, *experts),
    }


@pytest.mark.parametrize("name", fp8.__all__)
def test_as_a_new_threads_first_call(device, name):
    call = every_call(device)[name]
    # With the kernel loaded and memory to hand, nothing else gives the thread a CUDA context.
    expected, _ = call().cpu(), call()
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(call).result(), expected)


@pytest.mark.parametrize("name", fp8.__all__)
def test_from_a_backward(device, name):
    call, results = every_call(device)[name], []

    class Calls(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            results.append(call())
            return gradient

    expected = call()
    x = torch.ones(1, device=device, requires_grad=True)
    Calls.apply(x).backward(x.detach())
    assert_same(results[0], expected)
