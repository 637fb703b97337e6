"""The FP8 functions with their inputs on the device that is not current.

Each check returns pairs of a result and the value that it should have.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from devguard import fp8

Pairs = list[tuple[Tensor, Tensor]]
BLOCK = 128


def _counting(rows: int, columns: int, device: torch.device) -> Tensor:
    return torch.arange(rows * columns, dtype=torch.float32, device=device).view(rows, columns)


def _spread(scales: Tensor, rows: int) -> Tensor:
    return scales.repeat_interleave(rows, 0).repeat_interleave(BLOCK, 1)


def _dequantize(device: torch.device) -> Pairs:
    x = _counting(2 * BLOCK, 2 * BLOCK, device)
    scales = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device)
    return [(fp8.weight_dequant_block(x, scales, BLOCK, torch.float32), x * _spread(scales, BLOCK))]


def _quantize(function: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor, rows: int) -> Pairs:
    y, scales = function(x)
    largest = x.cpu().view(-1, rows, x.shape[1] // BLOCK, BLOCK).amax((1, 3))
    # With the returned scales, since their last bit decides values that lie halfway.
    rounded = (x.cpu() / _spread(scales.cpu(), rows)).to(torch.float8_e4m3fn)
    return [(scales, largest / torch.finfo(torch.float8_e4m3fn).max), (y, rounded)]


def _multiply(function: Callable[..., Tensor], device: torch.device) -> Pairs:
    ones = torch.ones(BLOCK, BLOCK, device=device)
    a, row_scales, tile_scales = ones.to(torch.float8_e4m3fn), ones[:, :1], ones[:1, :1]
    return [(function(a, a, row_scales.clone(), tile_scales.clone(), [BLOCK, BLOCK]), BLOCK * ones)]


def _layer(device: torch.device, grouped: bool) -> Pairs:
    """For one row and for many, which take different kernels, with the gradient."""
    pairs = []
    weights = torch.ones(2, BLOCK, BLOCK, device=device).to(torch.float8_e4m3fn)
    scales = torch.tensor([1.0, 2.0], device=device)
    for rows in (1, BLOCK):
        x = torch.full((rows, BLOCK), 448.0, device=device, requires_grad=True)
        offsets = torch.tensor([0, rows], dtype=torch.int32, device=device)
        with torch.enable_grad():
            if grouped:
                y = fp8.fp8_grouped_linear(x, weights, scales, offsets)
            else:
                y = fp8.fp8_linear(x, weights[1], scales[1])
        (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
        pairs += [(y.detach(), 2 * BLOCK * x.detach()), (gradient, torch.full_like(x, 2 * BLOCK))]
    return pairs


CHECKS: dict[str, Callable[[torch.device], Pairs]] = {
    "act_quant": lambda device: _quantize(fp8.act_quant, _counting(2, BLOCK, device), 1),
    "triton_quantize_fp8_block": lambda device: _quantize(
        fp8.triton_quantize_fp8_block, _counting(2 * BLOCK, 2 * BLOCK, device), BLOCK
    ),
    "weight_dequant_block": _dequantize,
    "w8a8_block_fp8_matmul_triton": lambda device: _multiply(
        fp8.w8a8_block_fp8_matmul_triton, device
    ),
    "fp8_block_matmul": lambda device: _multiply(fp8.fp8_block_matmul, device),
    "fp8_linear": lambda device: _layer(device, grouped=False),
    "fp8_grouped_linear": lambda device: _layer(device, grouped=True),
}


def is_supported() -> bool:
    return torch.cuda.get_device_capability() >= (8, 9)
