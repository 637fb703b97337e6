import math

import pytest
import torch
from fp8_cases import assert_product, assert_same, layouts, operands, quick
from hypothesis import given
from hypothesis import strategies as st

from devguard.fp8 import fp8_block_matmul, w8a8_block_fp8_matmul_triton
from devguard.fp8.arguments import FP8, OUTPUT_DTYPES, ceil_div

# For a few rows and for more, with K whole and split.
SHAPES = [(3, 200, 400), (16, 70, 2000), (70, 200, 400), (40, 70, 2000)]


@pytest.mark.parametrize("multiply", [w8a8_block_fp8_matmul_triton, fp8_block_matmul])
@pytest.mark.parametrize("dtype", OUTPUT_DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_matches_float64(device, multiply, dtype, shape):
    inputs = operands(*shape, device)
    C = multiply(*inputs, None, dtype)
    assert (C.dtype, C.device) == (dtype, device)
    assert_product(C, *inputs)


@quick
@given(
    shape=st.tuples(st.integers(1, 80), st.integers(1, 200), st.integers(1, 400)),
    block=st.tuples(st.sampled_from([1, 24, 64, 128, 256]), st.sampled_from([16, 100, 128, 320])),
)
def test_any_shape_and_block(device, shape, block):
    inputs = operands(*shape, device, *block)
    assert_product(fp8_block_matmul(*inputs, list(block)), *inputs, *block)


@pytest.mark.parametrize("shape", [(1, 1, 1), (40, 1, 16), (600, 260, 48)], ids=str)
def test_single_values_and_more_than_one_group_of_tiles(device, shape):
    inputs = operands(*shape, device)
    assert_product(fp8_block_matmul(*inputs), *inputs)


@pytest.mark.parametrize("batch", [(), (2, 3), (4, 1, 5)], ids=str)
def test_keeps_the_leading_axes(device, batch):
    A, B, As, Bs = operands(math.prod(batch), 32, 256, device)
    C = fp8_block_matmul(A.view(*batch, 256), B, As.view(*batch, 2), Bs)
    assert_same(C, fp8_block_matmul(A, B, As, Bs).view(*batch, 32))


@pytest.mark.parametrize("M", [4, 40])
def test_any_layout(device, M):
    inputs = operands(M, 144, 256, device)
    expected = fp8_block_matmul(*inputs)
    for views in zip(*map(layouts, inputs), strict=True):
        assert_same(fp8_block_matmul(*views), expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_an_e5m2_weight(device, shape):
    A, B, As, Bs = operands(*shape, device)
    inputs = (A, B.float().to(torch.float8_e5m2), As, Bs)
    assert_product(fp8_block_matmul(*inputs), *inputs)


def test_narrow_scales(device):
    A, B, As, Bs = operands(4, 144, 256, device)
    inputs = (A, B, As.bfloat16(), Bs.to(torch.float8_e8m0fnu))
    assert_product(fp8_block_matmul(*inputs), A, B, inputs[2].float(), inputs[3].float())


@pytest.mark.parametrize(("M", "N", "K"), [(0, 130, 256), (20, 0, 256), (20, 130, 0)])
def test_empty(device, M, N, K):
    A, B = (torch.empty(rows, K, dtype=FP8, device=device) for rows in (M, N))
    As, Bs = (torch.ones(rows, K // 128, device=device) for rows in (M, ceil_div(N, 128)))
    assert_same(fp8_block_matmul(A, B, As, Bs), torch.zeros(M, N))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("scale", [math.nan, math.inf])
def test_nan_and_infinity_reach_exactly_the_results_they_feed(device, shape, scale):
    M, N, _ = shape
    A, B, As, Bs = operands(*shape, device)
    A.view(torch.uint8)[0, 0] = B.view(torch.uint8)[5, -1] = 0x7F  # NaN
    As[-1, 1] = scale
    spoiled = torch.zeros(M, N, dtype=torch.bool)
    spoiled[0] = spoiled[:, 5] = spoiled[-1] = True
    assert torch.equal(~fp8_block_matmul(A, B, As, Bs).cpu().isfinite(), spoiled)
