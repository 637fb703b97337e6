import math

import pytest
import torch
from fp8_cases import assert_same, layouts, quick, varied
from hypothesis import given
from hypothesis import strategies as st

from devguard.fp8 import reference, weight_dequant_block
from devguard.fp8.arguments import FLOAT_DTYPES, FP8, OUTPUT_DTYPES, SCALE_DTYPES, WEIGHT_DTYPES
from devguard.fp8.gpu import Gpu


def check(x, s, block=128, dtype=torch.bfloat16):
    y = weight_dequant_block(x, s, block, dtype)
    assert y.device == x.device and y.is_contiguous()
    pair = (block, block) if isinstance(block, int) else block
    exact = reference.dequantize(x.cpu().float(), s.cpu().float(), *pair)
    assert_same(y, exact.float().to(dtype))
    return y


@pytest.mark.parametrize("source", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("target", OUTPUT_DTYPES, ids=str)
def test_every_pair_of_dtypes(device, source, target):
    check(varied(40, 144).to(source).to(device), torch.rand(2, 5, device=device), 32, target)


@pytest.mark.parametrize("dtype", SCALE_DTYPES, ids=str)
def test_every_dtype_of_scale(device, dtype):
    x, s = reference.quantize(varied(8, 300, device), 128, 128)
    check(x, s.to(dtype))


@quick
@given(
    rows=st.integers(1, 140),
    columns=st.integers(1, 600),
    block=st.sampled_from([1, 7, 48, 128, 512]),
)
def test_any_shape_and_block(device, rows, columns, block):
    check(*reference.quantize(varied(rows, columns, device), block, block), block)


@quick
@given(
    stack=st.sampled_from([(), (1,), (3,), (2, 2)]),
    shape=st.tuples(st.integers(1, 70), st.integers(1, 300)),
    block=st.tuples(st.sampled_from([1, 7, 32, 128]), st.sampled_from([1, 32, 48, 512])),
)
def test_rectangular_blocks_of_stacked_experts(device, stack, shape, block):
    x = torch.randn(*stack, *shape).to(FP8)
    s = torch.rand(*stack, *(-(-size // side) for size, side in zip(shape, block, strict=True)))
    y = check(x.to(device), s.to(device), block)
    assert_same(check(x, s, list(block)), y)  # on the CPU


def test_every_e8m0_code(device):
    s = torch.arange(256).to(torch.uint8).view(torch.float8_e8m0fnu).view(256, 1)
    check(torch.ones(256, 16).to(FP8).to(device), s.to(device), (1, 16), torch.float32)


@pytest.mark.parametrize("scale", [1.0, 0.0, math.inf, math.nan])
@pytest.mark.parametrize("dtype", WEIGHT_DTYPES, ids=str)
@pytest.mark.parametrize("has_fp8", [True, False], ids=["with FP8", "before sm_89"])
def test_every_fp8_code_nan_included(device, pretend, has_fp8, dtype, scale):
    pretend(Gpu(108, hopper=False, fp8=has_fp8))
    codes = torch.arange(256).to(torch.uint8).view(dtype).view(2, 128)
    y = check(codes.to(device), torch.full((1, 1), scale, device=device))
    assert y[:, -1].isnan().all()


def test_any_layout(device):
    x, s = reference.quantize(varied(40, 80, device), 16, 16)
    for views in [(x, s), *zip(layouts(x), layouts(s), strict=True)]:
        check(*views, 16)


@pytest.mark.parametrize(("shape", "scales"), [((0, 130), (0, 2)), ((130, 0), (2, 0))])
def test_empty(device, shape, scales):
    x, s = torch.empty(shape, dtype=FP8, device=device), torch.empty(scales, device=device)
    y = weight_dequant_block(x, s)
    assert (y.shape, y.dtype) == (shape, torch.bfloat16)
