import math

import pytest
import torch
import triton
from fp8_cases import GPU, assert_same, layouts, quick, varied
from hypothesis import given
from hypothesis import strategies as st

from devguard.fp8 import act_quant, reference, triton_quantize_fp8_block
from devguard.fp8.arguments import FLOAT_DTYPES, FP8
from devguard.fp8.gpu import Gpu


@pytest.fixture(params=["by division", "by reciprocal"])
def each_division(request, pretend):
    hopper = request.param == "by reciprocal"
    if hopper and not GPU and tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9):
        pytest.skip("this interpreter rounds twice in a fused multiply-add")
    pretend(Gpu(132, hopper))


def check(x, block_m, block_k):
    y, s = act_quant(x, block_k) if block_m == 1 else triton_quantize_fp8_block(x, block_m, block_k)
    expected_y, expected_s = reference.quantize(x.cpu(), block_m, block_k)
    assert y.device == s.device == x.device
    assert y.is_contiguous() and s.is_contiguous()
    assert_same(s, expected_s)
    assert_same(y, expected_y)
    return y, s


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("block_m", [1, 128])
def test_matches_the_definition_to_the_bit(device, each_division, dtype, block_m):
    check(varied(130, 384).to(dtype).to(device), block_m, 128)


@quick
@given(
    rows=st.integers(1, 70),
    columns=st.integers(1, 300),
    block_m=st.sampled_from([1, 1, 5, 32, 256]),
    block_k=st.sampled_from([7, 32, 96, 256]),
)
def test_any_shape_and_block(device, rows, columns, block_m, block_k):
    check(varied(rows, columns, device), block_m, block_k)


@pytest.mark.parametrize("block_k", [1, 5000])
def test_runs_of_one_value_and_longer_than_a_program_takes(device, block_k):
    check(varied(2, 6000, device), 1, block_k)


def test_every_magnitude_from_subnormal_to_the_largest(device, each_division):
    exponents = torch.arange(-149, 128, dtype=torch.float64)[:, None]
    check(((torch.rand(277, 128) * 4 - 2) * 0.999 * 2**exponents).float().to(device), 1, 128)


def test_quotients_halfway_between_two_fp8_values(device, each_division):
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    halfway = torch.cat([(codes[1:] + codes[:-1]) / 2, torch.tensor([-0.0, 448.0])])
    check((halfway * (torch.rand(200, 1) + 0.5)).to(device), 1, 128)


@pytest.mark.parametrize("block_m", [1, 2])
def test_a_block_of_zeros_has_scale_one(device, block_m):
    y, s = check(torch.zeros(2, 128, device=device), block_m, 128)
    assert (s == 1).all() and (y.float() == 0).all()


@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("block_m", [1, 2])
def test_nan_and_infinity_spoil_their_own_block_only(device, each_division, value, block_m):
    x = varied(4, 256)
    x[0, 200] = value
    y, s = check(x.to(device), block_m, 128)
    assert y.float()[0, 200].isnan()
    assert (~s.isfinite()).nonzero().tolist() == [[0, 1]]


@pytest.mark.parametrize("block_m", [1, 16])
@pytest.mark.parametrize("bound", [torch.tensor([3.0]), torch.tensor(3.0).bfloat16()], ids=str)
def test_scale_ub_clamps_the_values_but_hides_no_nan(device, each_division, block_m, bound):
    x = varied(40, 256)
    x[0, 0], x[-1, -1] = math.nan, math.inf
    y, s = triton_quantize_fp8_block(x.to(device), block_m, 128, bound.to(device))
    expected_y, expected_s = reference.quantize(x.clamp(-3, 3).where(x.isfinite(), x), block_m, 128)
    assert_same(s, expected_s)
    assert_same(y, expected_y)


def test_scale_ub_may_be_none_as_unsloth_passes_it(device):
    x = varied(4, 256, device)
    assert_same(triton_quantize_fp8_block(x, 128, 128, None)[0], check(x, 128, 128)[0])


@pytest.mark.parametrize("block_m", [1, 16])
def test_any_layout(device, block_m):
    x = varied(20, 256, device).bfloat16()
    for view in (x, *layouts(x), x[:1].expand(20, 256)):
        check(view, block_m, 128)


@pytest.mark.parametrize("shape", [(300,), (2, 3, 256), (2, 1, 2, 130)])
def test_act_quant_keeps_the_leading_axes(device, shape):
    x = torch.randn(shape, device=device)
    y, s = act_quant(x)
    flat_y, flat_s = check(x.view(-1, shape[-1]), 1, 128)
    assert_same(y, flat_y.view(shape))
    assert_same(s, flat_s.view(*shape[:-1], -1))


@pytest.mark.parametrize(
    ("function", "shape", "scales"),
    [
        (act_quant, (0, 256), (0, 2)),
        (act_quant, (3, 0), (3, 0)),
        (act_quant, (0,), (0,)),
        (triton_quantize_fp8_block, (0, 130), (0, 2)),
        (triton_quantize_fp8_block, (130, 0), (2, 0)),
    ],
)
def test_empty(device, function, shape, scales):
    y, s = function(torch.empty(shape, device=device))
    assert (y.shape, y.dtype, s.shape, s.dtype) == (shape, FP8, scales, torch.float32)
