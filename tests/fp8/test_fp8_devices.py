"""With one device current and the inputs on the other."""

import pytest
import torch
from fp8_cases import assert_product, assert_same, needs_gpu, operands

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
