"""Tiles of FP8, times their scales, to a wider float."""

import torch
import triton
import triton.language as tl

from devguard import _fp8_triton_device_context
from devguard.fp8.arguments import (
    FLOAT_DTYPES,
    OUTPUT_DTYPES,
    ceil_div,
    check_block,
    check_dtype,
    check_same_device,
    check_scales,
    check_tensor,
)
from devguard.fp8.gpu import gpu_of
from devguard.fp8.tracing import opaque

# The patch that one program takes, whatever the size of a tile.
_HEIGHT, _WIDTH = 16, 256


def weight_dequant_block(
    x: torch.Tensor, s: torch.Tensor, block_size: int = 128, dtype: torch.dtype = torch.bfloat16
) -> torch.Tensor:
    """Multiply each square tile of the 2-D `x` by its scale in `s`; edge tiles may be partial."""
    check_tensor("x", x, FLOAT_DTYPES, dims=2)
    check_block("block_size", block_size)
    rows, columns = x.shape
    check_scales("s", s, (ceil_div(rows, block_size), ceil_div(columns, block_size)))
    check_dtype("dtype", dtype, OUTPUT_DTYPES)
    check_same_device("x", x, s=s)
    return _dequantize(x, s, block_size, dtype)


def _allocate(
    x: torch.Tensor, s: torch.Tensor, block_size: int, dtype: torch.dtype
) -> torch.Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@opaque(_allocate)
def _dequantize(
    x: torch.Tensor, s: torch.Tensor, block_size: int, dtype: torch.dtype
) -> torch.Tensor:
    gpu_of("x", x)
    y = _allocate(x, s, block_size, dtype)
    rows, columns = x.shape
    if rows and columns:
        grid = (ceil_div(rows, _HEIGHT) * ceil_div(columns, _WIDTH),)
        x, s = x.contiguous(), s.float().contiguous()
        with _fp8_triton_device_context(x):
            _dequantize_kernel[grid](x, s, y, rows, columns, block_size, _HEIGHT, _WIDTH)
    return y


@triton.jit(do_not_specialize=["rows"])
def _dequantize_kernel(
    x_ptr,
    s_ptr,
    y_ptr,
    rows,
    columns,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    across = tl.cdiv(columns, WIDTH)
    row = (tl.program_id(0) // across).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (row < rows) & (column < columns)
    x = tl.load(x_ptr + row * columns + column, mask=inside).to(tl.float32)
    s = tl.load(s_ptr + row // BLOCK * tl.cdiv(columns, BLOCK) + column // BLOCK, mask=inside)
    tl.store(y_ptr + row * columns + column, (x * s).to(y_ptr.dtype.element_ty), mask=inside)
