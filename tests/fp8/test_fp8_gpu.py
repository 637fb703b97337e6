"""What the interpreter cannot run: Hopper's kernel, cuBLAS, races and huge tensors."""

import math

import pytest
import torch
import triton
from fp8_cases import (
    assert_groups,
    assert_layer,
    assert_product,
    assert_same,
    ends,
    needs_gpu,
    needs_hopper,
    operands,
    varied,
    weights,
)

from devguard import fp8
from devguard.fp8 import reference
from devguard.fp8.arguments import FP8, OUTPUT_DTYPES, ceil_div
from devguard.fp8.gpu import describe
from devguard.fp8.layer import fused
from devguard.fp8.matmul import cublas, hopper
from devguard.fp8.matmul.problem import Problem


def poisoned(M, N, dtype):
    return torch.full((M, N), math.nan, dtype=dtype, device="cuda")


each_tiling = pytest.mark.parametrize("tiling", hopper.TILINGS, ids=lambda t: f"{t.m}x{t.n}")


@needs_hopper
@each_tiling
@pytest.mark.parametrize(
    ("shape", "splits", "dtype"),
    [
        ((2100, 4112, 1712), 1, torch.bfloat16),
        ((2100, 4112, 16), 1, torch.bfloat16),
        ((2100, 4112, 1712), 3, torch.bfloat16),
        ((130, 301, 1712), 3, torch.float32),
        ((9, 301, 1712), 3, torch.float32),
    ],
    ids=["many tiles each", "one short block", "last tiles split", "uneven shares", "few rows"],
)
def test_every_hopper_tiling(device, tiling, shape, splits, dtype):
    inputs = operands(*shape, device)
    problem = Problem(*shape, 128, 128)
    multiply = hopper.plan(problem, describe(device), tiling._replace(splits=splits)).multiply
    results = [poisoned(*shape[:2], dtype) for _ in range(20)]
    for C in results:
        multiply(C, *inputs, None, None)
    assert_product(results[0], *inputs)
    assert all(torch.equal(C, results[0]) for C in results)


@pytest.fixture
def forced(tiling, monkeypatch, replan, poisoned_outputs):
    monkeypatch.setattr(fused, "choose", lambda *_: None)
    monkeypatch.setattr(
        hopper, "choose", lambda problem, gpu: tiling._replace(splits=1 if problem.experts else 2)
    )


@needs_hopper
@each_tiling
@pytest.mark.parametrize(
    ("block", "dtype"), [((128, 128), torch.bfloat16), ((1, 1424), torch.float32)], ids=str
)
def test_the_layer_on_every_hopper_tiling(device, forced, block, dtype):
    w, s = weights(4112, 1424, device, *block)
    wide, bias = reference.dequantize(w, s.to(dtype), *block), torch.randn(4112, device=device) * 99
    for M in (9, 1100):
        x = varied(M, 1424, device).bfloat16()
        assert_layer(fp8.fp8_linear(x, w, s.to(dtype), bias), x, wide, bias)


@needs_hopper
@each_tiling
def test_groups_on_every_hopper_tiling(device, forced):
    w, s = weights(1040, 656, device, experts=40)
    s = s.to(torch.float8_e8m0fnu)
    wide = reference.dequantize(w, s.float(), 128, 128)
    for sizes, spare in [([0, 1, 63, 64, 65, 0, 128, 129, 700, 17] * 4, 150), ([1] + [0] * 39, 0)]:
        x = varied(sum(sizes) + spare, 656, device).bfloat16()
        results = [fp8.fp8_grouped_linear(x, w, s, ends(sizes, device)) for _ in range(10)]
        assert_groups(results[0], x, wide, sizes)
        assert all(torch.equal(y, results[0]) for y in results)


@needs_hopper
@pytest.mark.parametrize("tiling", fused.TILINGS, ids=lambda t: f"{t.n} wide, {t.warps} warps")
@pytest.mark.parametrize("block", [(128, 128), (1, 128), (1, 4624)], ids=str)
def test_every_fused_tiling(device, monkeypatch, replan, poisoned_outputs, tiling, block):
    monkeypatch.setattr(fused, "choose", lambda *_: tiling)
    (w, s), bias = weights(301, 4624, device, *block), torch.randn(301, device=device) * 99
    for M in (1, 21):
        x = varied(M, 4624, device).bfloat16()
        y = fp8.fp8_linear(x, w, s, bias, block_size=block)
        assert_layer(y, x, reference.dequantize(w, s, *block), bias)


@needs_gpu
@pytest.mark.parametrize("M", [1, 8, 24, 200, 2048])
def test_a_layer_waits_for_the_kernels_that_write_its_inputs(device, M):
    x, source = varied(M, 4096, device).bfloat16(), torch.randn(4096, 4096, device=device) / 64

    def chain(between):
        y = x
        for sign in (1, -1, 1):
            w, s = fp8.triton_quantize_fp8_block(source * sign)
            for _ in range(3):
                between()
                y = fp8.fp8_linear(y, w, s)
        return y

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for _ in range(5):
        graph.replay()
        assert expected.isfinite().all() and torch.equal(result, expected)


@needs_gpu
def test_groups_never_wait_for_the_gpu(device):
    x, experts = (
        varied(90, 256, device),
        (*weights(64, 256, device, experts=2), ends([20, 70], device)),
    )
    fp8.fp8_grouped_linear(x.requires_grad_(), *experts).sum().backward()
    expected, x.grad = x.grad, None
    torch.cuda.set_sync_debug_mode("error")
    try:
        fp8.fp8_grouped_linear(x, *experts).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(x.grad, expected)


@needs_hopper
@pytest.mark.parametrize("dtype", OUTPUT_DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(260, 2112, 1536), (1028, 144, 512)], ids=str)
def test_cublas_at_the_edges_of_what_it_takes(device, dtype, shape):
    problem = Problem(*shape, 128, 128)
    if not cublas.takes(problem, describe(device)):
        pytest.skip("needs CUDA 12.9")
    A, B, As, Bs = operands(*shape, device)
    C = poisoned(*shape[:2], dtype)
    cublas.multiply(C, A, B, As, Bs)
    assert_product(C, A, B, As, Bs)
    A.view(torch.uint8)[0, 0], As[1, 1] = 0x7F, math.inf
    cublas.multiply(C, A, B, As, Bs)
    assert not C[:2].isfinite().any() and C[2:].isfinite().all()


@needs_gpu
def test_a_large_matmul_with_leading_axes_and_trainable_scales(device):
    A, B, As, Bs = operands(2048, 1024, 4096, device)
    C = fp8.fp8_block_matmul(A.view(2, 1024, -1), B, As.view(2, 1024, -1), Bs.requires_grad_())
    assert C.shape == (2, 1024, 1024) and not C.requires_grad
    assert_product(C.flatten(end_dim=1), A, B, As, Bs)


@needs_gpu
@pytest.mark.parametrize("M", [8, 64, 1024])
def test_a_matmul_waits_for_the_one_that_feeds_it(device, M):
    A, B, As, Bs = operands(M, 2048, 8192, device)
    narrow, narrow_scales = reference.quantize(torch.randn(64, 8192, device=device) / 64, 128, 128)

    def chain(between):
        scales = As
        for _ in range(6):
            scales = fp8.fp8_block_matmul(A, narrow, scales, narrow_scales)
            between()
        return fp8.fp8_block_matmul(A, B, scales, Bs)

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    graph.replay()
    assert expected.isfinite().all()
    assert_same(result, expected)


@needs_gpu
def test_a_profiler_sees_remembered_launches(device, monkeypatch):
    x, seen = torch.randn(2, 128, device=device), []
    fp8.act_quant(x)
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [seen.append])
    fp8.act_quant(x)
    assert [launch.get()["name"] for launch in seen] == ["_quantize_kernel"]


@pytest.fixture
def roomy(device):
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of GPU memory")
    yield device
    torch.cuda.empty_cache()


@needs_gpu
def test_quantize_and_dequantize_past_2_to_the_31(roomy):
    x = torch.randn(2**18 + 128, 8192 + 16, dtype=torch.bfloat16, device=roomy)
    for block_m in (1, 128):
        y, s = fp8.triton_quantize_fp8_block(x, block_m)
        expected_y, expected_s = reference.quantize(x[-128:], block_m, 128)
        assert_same(y[-128:], expected_y)
        assert_same(s[-128 // block_m :], expected_s)
    expected = reference.dequantize(y[-128:], s[-1:], 128, 128).float().bfloat16()
    assert_same(fp8.weight_dequant_block(y, s)[-128:], expected)


@needs_gpu
@pytest.mark.parametrize("length", [2**31 - 1, 2**31 + 300])
def test_one_run_of_values_around_2_to_the_31(roomy, length):
    x = torch.randn(length, dtype=torch.bfloat16, device=roomy)
    y, s = fp8.act_quant(x)
    start = length // 128 * 128
    expected_y, expected_s = reference.quantize(x[None, start:], 1, 128)
    assert_same(y[None, start:], expected_y)
    assert_same(s[None, -1:], expected_s)


@needs_gpu
@pytest.mark.parametrize("block", [128, 64])
@pytest.mark.parametrize(
    "shape",
    [
        (2**19 + 128, 128, 4096),
        (8, 2**19 + 128, 4096),
        (32, 2**19 + 128, 4096),
        (2**16, 33024, 128),
    ],
    ids=["A", "B with few rows", "B", "C"],
)
def test_matmul_past_2_to_the_31(roomy, shape, block):
    M, N, K = shape
    # Any code below 0x7F is a finite positive value.
    A, B = (torch.randint(0x7F, (n, K), dtype=torch.uint8, device=roomy).view(FP8) for n in (M, N))
    As, Bs = (torch.rand(n, K // block, device=roomy) for n in (M, ceil_div(N, block)))
    C = fp8.fp8_block_matmul(A, B, As, Bs, [block, block], torch.bfloat16)
    corner = (A[-128:], B[-128:], As[-128:], Bs[-128 // block :])
    assert_product(C[-128:, -128:], *corner, block, block)


@needs_gpu
@pytest.mark.parametrize("rows", [2, 256])
def test_experts_past_2_to_the_31(roomy, rows):
    experts, N, K = 260, 4096, 2048
    w = torch.randint(0x7F, (experts, N, K), dtype=torch.uint8, device=roomy).view(FP8)
    s = torch.rand(experts, N // 128, K // 128, device=roomy)
    x = varied(rows, K, roomy).bfloat16().requires_grad_()
    y = fp8.fp8_grouped_linear(x, w, s, ends([0] * 259 + [rows], roomy))
    y.backward(y.detach())
    wide = reference.dequantize(w[-1], s[-1], 128, 128)
    assert_layer(y, x, wide)
    assert_layer(x.grad, y.detach(), wide.T, run=None)
    assert_same(fp8.weight_dequant_block(w, s)[-1], wide.float().bfloat16())


@needs_gpu
def test_a_layers_rows_past_2_to_the_31(roomy):
    x = torch.randn(2**19 + 130, 4096, dtype=torch.bfloat16, device=roomy)
    w, s = weights(128, 4096, roomy)
    assert_layer(fp8.fp8_linear(x, w, s)[-200:], x[-200:], reference.dequantize(w, s, 128, 128))
