"""Inputs and comparisons that the FP8 tests share."""

import itertools
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from devguard.fp8 import reference
from devguard.fp8.arguments import FP8

ROOT = Path(__file__).parents[2]
GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
needs_hopper = pytest.mark.skipif(
    not GPU or torch.version.hip is not None or torch.cuda.get_device_capability() != (9, 0),
    reason="needs a Hopper GPU",
)
quick = settings(
    max_examples=12,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def varied(rows, columns, device="cpu"):
    """Magnitudes drift along both axes, so that taking a neighbour's scale shows."""
    down = 2 ** (2 * torch.sin(torch.arange(rows, device=device) / 37))
    across = 2 ** (2 * torch.cos(torch.arange(columns, device=device) / 53))
    return torch.randn(rows, columns, device=device) * down[:, None] * across


def operands(M, N, K, device, block_n=128, block_k=128):
    A, As = reference.quantize(varied(M, K, device), 1, block_k)
    B, Bs = reference.quantize(varied(N, K, device), block_n, block_k)
    return A, B, As, Bs


def layouts(x):
    """The values of the 2-D `x` by columns, with gaps, and at an unaligned address."""
    rows, columns = x.shape
    by_column = x.new_empty(columns, rows).T
    with_gaps = x.new_empty(rows, 2 * columns + 3)[:, 3::2]
    unaligned = x.new_empty(x.numel() + 1)[1:].view(rows, columns)
    return [view.copy_(x) for view in (by_column, with_gaps, unaligned)]


def assert_same(result, expected):
    """Equal to the last bit, but for which NaN a NaN is."""
    assert result.dtype == expected.dtype
    result, expected = result.cpu().float(), expected.cpu().float()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert (result.signbit() == expected.signbit())[~expected.isnan()].all()


def assert_product(C, A, B, As, Bs, block_n=128, block_k=128):
    exact = reference.matmul(A, B, As, Bs, block_n, block_k)
    sizes = reference.matmul(A.float().abs(), B.float().abs(), As, Bs, block_n, block_k)
    # Within one block, tensor cores add FP8 products with about 14 bits.
    allowed = (1e-3 if GPU else 1e-6) * sizes + torch.finfo(C.dtype).eps * exact.abs()
    assert C.shape == exact.shape
    assert ((C.double() - exact).abs() <= allowed).all()


def weights(N, K, device, block_n=128, block_k=128, experts=None):
    """A quantised weight and its scales, or a stack of them that differ in magnitude."""
    if experts is None:
        return reference.quantize(varied(N, K, device), block_n, block_k)
    each = [
        reference.quantize(varied(N, K, device) * (1 + e % 5), block_n, block_k)
        for e in range(experts)
    ]
    stack = torch.stack([weight.view(torch.uint8) for weight, _ in each]).view(FP8)
    return stack, torch.stack([scales for _, scales in each])


def ends(sizes, device):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def assert_layer(y, x, wide, bias=None, run=128):
    """`wide` is the dequantised weight. `run` is None where the layer leaves `x` unquantised."""
    assert (y.dtype, y.device, y.shape) == (x.dtype, x.device, (*x.shape[:-1], len(wide)))
    rounding = torch.finfo(y.dtype).eps
    rows = x.detach().reshape(-1, x.shape[-1])
    if run:
        rows = reference.dequantize(*reference.quantize(rows, 1, run), 1, run)
    exact = rows.double() @ wide.T + (0 if bias is None else bias.detach().double())
    sizes = rows.double().abs() @ wide.abs().T
    allowed = ((1e-3 if GPU else 1e-6) if run else rounding + 1e-6) * sizes + rounding * exact.abs()
    assert ((y.detach().double().view(exact.shape) - exact).abs() <= allowed).all()


def assert_groups(y, x, wide, sizes, run=128):
    start = 0
    for expert, size in enumerate(sizes):
        if size:
            assert_layer(y[start : start + size], x[start : start + size], wide[expert], run=run)
        start += size
    assert len(y) == len(x) and not y[start:].any()


def run_from_docs(heading):
    """Runs the first example under a heading of docs/fp8.md."""
    section = (ROOT / "docs/fp8.md").read_text().split(f"# {heading}\n")[1]
    names = {}
    exec(section.split("```python\n")[1].split("```")[0], names)
    return names
