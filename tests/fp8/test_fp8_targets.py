"""Every kernel, as the public functions launch it, compiled for GPUs that are not here."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from devguard import fp8
from devguard.fp8 import dequantize, matmul, quantize
from devguard.fp8.arguments import FP8, ceil_div
from devguard.fp8.gpu import Gpu
from devguard.fp8.launch import Launch
from devguard.fp8.matmul import hopper
from devguard.fp8.matmul.problem import Problem

# With the shared memory that one program may use, in KiB.
TARGETS = {
    "sm_89": (GPUTarget("cuda", 89, 32), 99),
    "sm_90": (GPUTarget("cuda", 90, 32), 227),
    "sm_100": (GPUTarget("cuda", 100, 32), 227),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64),
}


@pytest.fixture(params=TARGETS)
def built(request, monkeypatch):
    """Makes launches compile instead, and lists the kernels."""
    target, shared_memory = TARGETS[request.param]
    driver = SimpleNamespace(
        get_current_device=lambda: request.param,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    for module in (quantize, dequantize, matmul):
        monkeypatch.setattr(module, "describe", lambda *_: Gpu(132, hopper=target.arch == 90))
        monkeypatch.setattr(module, "_plan", module._plan.__wrapped__)
    kernels = []

    def build(launch, *tensors):
        arguments = (*tensors, *launch.numbers)
        kernel = launch.kernel.run(*arguments, grid=launch.grid, warmup=True, **launch.options)
        assert kernel.metadata.target == target
        assert kernel.metadata.shared <= shared_memory * 1024
        kernels.append(kernel)

    monkeypatch.setattr(Launch, "__call__", build)
    return kernels


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def blank_operands(M, N, K, block=128):
    scales = blank(M, ceil_div(K, block)), blank(ceil_div(N, block), ceil_div(K, block))
    return blank(M, K, dtype=FP8), blank(N, K, dtype=FP8), *scales


def test_quantize_and_dequantize(built):
    x = blank(4096, 7168, dtype=torch.bfloat16)
    fp8.act_quant(x)
    fp8.weight_dequant_block(*fp8.triton_quantize_fp8_block(x))
    assert [kernel.name for kernel in built] == [*["_quantize_kernel"] * 2, "_dequantize_kernel"]


def test_portable_matmul(built):
    for M, block in [(1, 128), (32, 256), (4096, 256)]:
        inputs = blank_operands(M, 2112, 7168, block)
        fp8.w8a8_block_fp8_matmul_triton(*inputs, [block, block], torch.bfloat16)
    assert {kernel.name for kernel in built} == {"_portable_kernel", "_sum_kernel"}


@pytest.mark.parametrize("built", ["sm_90"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("tiling", hopper.TILINGS, ids=lambda tiling: f"{tiling.m}x{tiling.n}")
def test_hopper_matmul(built, dtype, tiling):
    multiply = hopper.plan(Problem(512, 512, 512, 128, 128), Gpu(132, hopper=True), tiling)
    multiply(blank(512, 512, dtype=dtype), *blank_operands(512, 512, 512))
    (kernel,) = built
    assert "wgmma.mma_async" in kernel.asm["ptx"]
    assert "STL" not in kernel.asm["sass"], "registers spill"


@pytest.mark.parametrize("built", ["sm_90"], indirect=True)
def test_thousands_of_batch_sizes_need_few_kernels(built):
    for M in range(1, 8192, 3):
        fp8.w8a8_block_fp8_matmul_triton(*blank_operands(M, 4096, 7168), None, torch.bfloat16)
        fp8.act_quant(blank(M, 7168, dtype=torch.bfloat16))
    assert len({kernel.hash for kernel in built}) <= 12
