"""The definitions in plain torch, slow and exact, to check the kernels against."""

import torch
from torch.nn.functional import pad

from devguard.fp8.arguments import FP8


def quantize(x: torch.Tensor, block_m: int, block_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For a 2-D `x`. Runs are tiles with `block_m` 1."""
    x = x.float()
    rows, columns = x.shape
    padded = pad(x.abs(), (0, -columns % block_k, 0, -rows % block_m))
    largest = padded.unflatten(1, (-1, block_k)).unflatten(0, (-1, block_m)).amax((1, 3))
    # On a GPU, torch divides by a plain number through its reciprocal, which rounds differently.
    scales = largest / torch.full_like(largest, 448)
    scales = torch.where(scales == 0, 1, scales)
    y = x / spread(scales, x.shape, block_m, block_k)
    # A subnormal scale can be rounded down by enough to push a quotient past 448.
    return y.clamp(-448, 448).to(FP8), scales


def dequantize(x: torch.Tensor, scales: torch.Tensor, block_m: int, block_k: int) -> torch.Tensor:
    """In float64. Axes before the last two count experts."""
    return x.double() * spread(scales.double(), x.shape, block_m, block_k)


def matmul(
    A: torch.Tensor, B: torch.Tensor, As: torch.Tensor, Bs: torch.Tensor, block_n: int, block_k: int
) -> torch.Tensor:
    """In float64, for a 2-D `A`."""
    return dequantize(A, As, 1, block_k) @ dequantize(B, Bs, block_n, block_k).T


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float((result.double() - exact).norm() / exact.norm())


def spread(scales: torch.Tensor, shape: torch.Size, block_m: int, block_k: int) -> torch.Tensor:
    """Each value's scale."""
    rows = torch.arange(shape[-2], device=scales.device) // block_m
    columns = torch.arange(shape[-1], device=scales.device) // block_k
    return scales.index_select(-1, columns).index_select(-2, rows)
