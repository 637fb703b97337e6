"""Every kernel, as the public functions launch it, compiled for GPUs that are not here."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from devguard import fp8
from devguard.fp8.arguments import FP8, OUTPUT_DTYPES, WEIGHT_DTYPES, ceil_div
from devguard.fp8.gpu import Gpu
from devguard.fp8.launch import Launch
from devguard.fp8.layer import fused
from devguard.fp8.matmul import hopper
from devguard.fp8.matmul.problem import Problem

# With the shared memory that one program may use, in KiB.
TARGETS = {
    "sm_75": (GPUTarget("cuda", 75, 32), 64),
    "sm_80": (GPUTarget("cuda", 80, 32), 163),
    "sm_89": (GPUTarget("cuda", 89, 32), 99),
    "sm_90": (GPUTarget("cuda", 90, 32), 227),
    "sm_100": (GPUTarget("cuda", 100, 32), 227),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64),
}
with_fp8 = pytest.mark.parametrize("built", list(TARGETS)[2:], indirect=True)
on_hopper = pytest.mark.parametrize("built", ["sm_90"], indirect=True)


@pytest.fixture(params=TARGETS)
def built(request, monkeypatch, pretend):
    """Makes launches compile instead, and lists the kernels."""
    target, shared_memory = TARGETS[request.param]
    driver = SimpleNamespace(
        get_current_device=lambda: request.param,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    pretend(Gpu(132, hopper=target.arch == 90, fp8=target.arch not in (75, 80)))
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


def layer(M, N, K, experts=(), dtype=torch.bfloat16, scales=torch.float32, by_row=False):
    """Forward and backward. A dense layer has a bias."""
    x, weight = blank(M, K, dtype=dtype).requires_grad_(), blank(*experts, N, K, dtype=FP8)
    grid = (N, 1) if by_row else (ceil_div(N, 128), ceil_div(K, 128))
    function = fp8.fp8_grouped_linear if experts else fp8.fp8_linear
    last = blank(*experts, dtype=torch.int32) if experts else blank(N, dtype=dtype)
    function(x, weight, blank(*experts, *grid, dtype=scales), last).sum().backward()


def names(kernels):
    return {kernel.name.strip("_").removesuffix("_kernel") for kernel in kernels}


@with_fp8
def test_quantize(built):
    x = blank(4096, 7168, dtype=torch.bfloat16)
    fp8.act_quant(x)
    fp8.triton_quantize_fp8_block(x, scale_ub=blank(1))
    assert [kernel.name for kernel in built] == ["_quantize_kernel"] * 2


def test_dequantize(built):
    for dtype, scales in zip(WEIGHT_DTYPES, (torch.float8_e8m0fnu, torch.float32), strict=True):
        fp8.weight_dequant_block(blank(2, 256, 512, dtype=dtype), blank(2, 2, 4, dtype=scales))
    assert [kernel.name for kernel in built] == ["_dequantize_kernel"] * 2


@with_fp8
def test_portable_matmul(built):
    for M, dtype in [(1, FP8), (32, torch.float8_e5m2), (4096, FP8)]:
        A, B, As, Bs = blank_operands(M, 2112, 7168, 256)
        fp8.w8a8_block_fp8_matmul_triton(A, B.view(dtype), As, Bs, [256, 256], torch.bfloat16)
    assert names(built) == {"portable", "sum"}


def test_the_layers(built):
    layer(1, 2048, 4096, scales=torch.bfloat16)
    layer(40, 512, 8192, by_row=True)
    layer(4096, 1536, 2048, experts=(16,), scales=torch.float8_e8m0fnu)
    arch = built[0].metadata.target.arch
    forward = {"fused", "hopper"} if arch == 90 else {"portable"}
    forward = set() if arch in (75, 80) else {"prepare", "sum", *forward}
    assert names(built) == {"dequantize", "dequantizing", *forward}


@pytest.mark.parametrize("dtype", OUTPUT_DTYPES[1:], ids=str)
def test_the_grouped_backward_fits_in_shared_memory(built, dtype):
    layer(4096, 1536, 2048, experts=(16,), dtype=dtype)
    assert "dequantizing" in names(built)


def assert_sums_stay_in_registers(kernel):
    # Triton 3.9 may put a few of a job's indices in memory. Sums would go by the dozen.
    stores = kernel.asm["sass"].count("STL")
    assert stores < 12


each_tiling = pytest.mark.parametrize("tiling", hopper.TILINGS, ids=lambda t: f"{t.m}x{t.n}")


@on_hopper
@each_tiling
def test_hopper_matmul(built, tiling):
    way = hopper.plan(Problem(512, 512, 512, 128, 128), Gpu(132, hopper=True), tiling)
    way.multiply(blank(512, 512), *blank_operands(512, 512, 512), None, None)
    (kernel,) = built
    assert "wgmma.mma_async" in kernel.asm["ptx"]
    assert_sums_stay_in_registers(kernel)


@on_hopper
@each_tiling
@pytest.mark.parametrize("experts", [(), (8,)], ids=["dense with K split", "grouped"])
def test_hoppers_layer(built, monkeypatch, tiling, experts):
    monkeypatch.setattr(hopper, "choose", lambda *_: tiling._replace(splits=1 if experts else 2))
    layer(200, 512, 512, experts, scales=torch.bfloat16)
    assert_sums_stay_in_registers(
        next(kernel for kernel in built if kernel.name == "hopper_kernel")
    )


@on_hopper
@pytest.mark.parametrize("tiling", fused.TILINGS, ids=lambda t: f"{t.n} wide, {t.warps} warps")
def test_the_fused_layer(built, monkeypatch, tiling):
    monkeypatch.setattr(fused, "choose", lambda *_: tiling)
    layer(5, 512, 512)
    assert built[0].name == "_fused_kernel"
    assert_sums_stay_in_registers(built[0])


@on_hopper
def test_thousands_of_batch_sizes_need_few_kernels(built):
    weight, scales = blank(4096, 7168, dtype=FP8), blank(32, 56)
    for M in [*range(1, 64), *range(64, 8192, 23)]:
        fp8.fp8_linear(blank(M, 7168, dtype=torch.bfloat16), weight, scales.bfloat16())
    assert len({kernel.hash for kernel in built}) <= 24


def test_nothing_is_printed_at_exit_after_compiling_gluon(tmp_path):
    (tmp_path / "build.py").write_text("""
import triton, devguard.fp8
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource

@gluon.jit
def kernel(pointer):
    LAYOUT: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 1], [32, 1], [4, 1], [0, 1]))
    gl.store(pointer + gl.arange(0, 128, LAYOUT)[:, None], 1.0)

triton.compile(GluonASTSource(kernel, {"pointer": "*fp32"}), GPUTarget("cuda", 90, 32))
""")
    settings = {"TRITON_ALWAYS_COMPILE": "1", "TRITON_DEFAULT_FP_FUSION": "1"}
    command = [sys.executable, tmp_path / "build.py"]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
