import math

import pytest
import torch
from fp8_cases import assert_layer, assert_same, layouts, quick, run_from_docs, varied, weights
from hypothesis import given
from hypothesis import strategies as st

from devguard.fp8 import fp8_linear, reference
from devguard.fp8.arguments import FP8, OUTPUT_DTYPES, SCALE_DTYPES
from devguard.fp8.gpu import Gpu

pytestmark = pytest.mark.usefixtures("poisoned_outputs")

# On Hopper: one kernel; two; and two with K split, which makes three.
SHAPES = [(2, 136, 1200), (70, 200, 400), (66, 70, 4000)]
each_way = pytest.mark.parametrize(("M", "N", "K"), SHAPES)


def wide(weight, scales, block_n=128, block_k=128):
    return reference.dequantize(weight, scales.float(), block_n, block_k)


@each_way
@pytest.mark.parametrize("dtype", OUTPUT_DTYPES, ids=str)
def test_matches_float64_with_and_without_a_bias(device, M, N, K, dtype):
    x, (w, s) = varied(M, K, device).to(dtype), weights(N, K, device)
    for bias in (None, torch.randn(N, device=device).mul(100).to(dtype)):
        assert_layer(fp8_linear(x, w, s, bias), x, wide(w, s), bias)


@each_way
def test_a_bias_may_be_wider_than_x(device, M, N, K):
    x, (w, s) = varied(M, K, device).bfloat16(), weights(N, K, device)
    bias = torch.randn(N, device=device) * 100
    assert_layer(fp8_linear(x, w, s, bias), x, wide(w, s), bias)


@each_way
@pytest.mark.parametrize("dtype", SCALE_DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["block", "row"])
def test_every_dtype_of_scale(device, M, N, K, dtype, kind):
    block = (128, 128) if kind == "block" else (1, K)
    x, (w, s) = varied(M, K, device), weights(N, K, device, *block)
    assert_layer(fp8_linear(x, w, s.to(dtype)), x, wide(w, s.to(dtype), *block))


@each_way
def test_every_shape_of_scale_for_a_row_or_the_tensor(device, M, N, K):
    x, bias = varied(M, K, device), torch.randn(N, device=device)
    for block, shapes in [((1, K), [(N,), (N, 1)]), ((N, K), [(), (1,), (1, 1)])]:
        w, s = weights(N, K, device, *block)
        for shape in shapes:
            assert_layer(fp8_linear(x, w, s.view(shape), bias), x, wide(w, s, *block), bias)


@quick
@given(
    shape=st.tuples(st.sampled_from([1, 3, 20, 80]), st.integers(1, 200), st.integers(1, 500)),
    block=st.tuples(
        st.sampled_from([1, 24, 64, 128, 256]), st.sampled_from([4, 32, 100, 128, 320])
    ),
)
def test_any_shape_and_block(device, shape, block):
    M, N, K = shape
    x, (w, s) = varied(M, K, device), weights(N, K, device, *block)
    run = 128 if block[1] >= K else block[1] if block[1] >= 16 else None
    assert_layer(fp8_linear(x, w, s, block_size=block), x, wide(w, s, *block), run=run)


@pytest.mark.parametrize("marked", [0, 1], ids=["weight", "scales"])
def test_unsloths_mark_gives_the_block_size(device, marked):
    # Blocks of 128 would have as many scales.
    x, pair = varied(3, 192, device), weights(192, 192, device, 96, 96)
    pair[marked].block_size = [96, 96]
    assert_layer(fp8_linear(x, *pair), x, wide(*pair, 96, 96), run=96)


@each_way
def test_an_e5m2_weight(device, M, N, K):
    x, (w, s) = varied(M, K, device), weights(N, K, device)
    w = w.float().to(torch.float8_e5m2)
    assert_layer(fp8_linear(x, w, s), x, wide(w, s))


@pytest.mark.parametrize(
    ("N", "K", "block"),
    [(300, 140, (128, 128)), (256, 256, (128, 128)), (300, 140, (1, 140)), (64, 64, (1, 64))],
)
def test_a_transposed_view_with_its_scales_transposed(device, N, K, block):
    x, (w, s) = varied(5, N, device), weights(N, K, device, *block)
    assert_layer(fp8_linear(x, w.T, s.T), x, wide(w, s, *block).T, run=None)


@pytest.mark.parametrize("block", [(128, 128), (1, 140), (300, 140), (32, 64), (128, 256)], ids=str)
def test_a_transposed_view_with_its_scales_as_stored(device, block):
    x, (w, s) = varied(5, 300, device), weights(300, 140, device, *block)
    y = fp8_linear(x, w.T, s, block_size=block if block[1] in (64, 256) else None)
    assert_layer(y, x, wide(w, s, *block).T, run=None)


def test_a_weight_stored_by_columns_keeps_its_own_scales(device):
    x, (w, s) = varied(5, 140, device), weights(300, 140, device)
    assert_layer(fp8_linear(x, layouts(w)[0], s), x, wide(w, s), run=None)


@pytest.mark.parametrize("block", [(128, 128), (1, 256)], ids=str)
def test_scales_that_fit_a_view_both_ways_are_refused(block):
    w, s = weights(256, 256, "cpu", *block)
    with pytest.raises(ValueError, match=r"^weight_scale fits both"):
        fp8_linear(torch.ones(2, 256), w.T, s)


@pytest.mark.parametrize("M", [2, 40])
def test_any_layout(device, M):
    x, (w, s) = varied(M, 256, device), weights(144, 256, device)
    bias = torch.randn(144, device=device)
    expected = fp8_linear(x, w, s, bias)
    for i in range(3):
        views = layouts(x)[i], layouts(w)[max(i, 1)], layouts(s)[i], layouts(bias[None])[i][0]
        assert_same(fp8_linear(*views), expected)


@pytest.mark.parametrize("batch", [(), (2, 1), (4, 1, 5)], ids=str)
def test_keeps_the_leading_axes(device, batch):
    x, (w, s) = torch.randn(*batch, 256, device=device), weights(32, 256, device)
    assert_layer(fp8_linear(x, w, s), x, wide(w, s))


@pytest.mark.parametrize(("M", "N", "K"), [(0, 130, 256), (20, 0, 256), (20, 130, 0)])
def test_empty(device, M, N, K):
    x, bias = torch.ones(M, K, device=device, requires_grad=True), torch.randn(N, device=device)
    w = torch.empty(N, K, dtype=FP8, device=device)
    y = fp8_linear(x, w, torch.ones(-(-N // 128), K // 128, device=device), bias)
    assert_same(y, bias.expand(M, N))
    y.sum().backward()
    assert_same(x.grad, torch.zeros(M, K))


@each_way
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_and_infinity_reach_exactly_the_results_they_feed(device, M, N, K, value):
    x, (w, s) = varied(M, K, device), weights(N, K, device)
    x[1, K - 1] = value
    w.view(torch.uint8)[5, 0] = 0x7F
    spoiled = torch.zeros(M, N, dtype=torch.bool)
    spoiled[1] = spoiled[:, 5] = True
    assert torch.equal(~fp8_linear(x, w, s).cpu().isfinite(), spoiled)


@pytest.mark.parametrize("dtype", OUTPUT_DTYPES, ids=str)
@pytest.mark.parametrize("where", ["cpu", "a GPU without FP8"])
def test_without_fp8_arithmetic_it_dequantises(device, pretend, where, dtype):
    if where == "cpu":
        device = "cpu"
    else:
        pretend(Gpu(108, hopper=False, fp8=False))
    x, bias = varied(5, 300, device).to(dtype), torch.randn(140, device=device).to(dtype)
    for block in [(128, 128), (1, 300), (140, 300)]:
        w, s = weights(140, 300, device, *block)
        with torch.autocast("cpu"):
            y = fp8_linear(x, w, s, bias)
        assert_layer(y, x, wide(w, s, *block), bias, run=None)


def test_meta_tensors_give_a_shape():
    x, (w, s) = torch.empty(2, 3, 256), weights(130, 256, "cpu")
    assert fp8_linear(x.to("meta"), w.to("meta"), s.to("meta")).shape == (2, 3, 130)


def test_the_first_example_in_the_docs(device):
    names = run_from_docs("FP8 layers")
    y, z = names["y"], names["z"]
    assert_layer(y, names["x"], wide(names["weight"], names["scale"]))
    torch.testing.assert_close(z, torch.cat([y[:10, :256], y[10:, 512:]]), rtol=0.02, atol=0.05)
