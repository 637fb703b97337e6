"""Tiles of FP8, times their scales, to a wider float."""

import functools

import torch
import triton
import triton.language as tl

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
from devguard.fp8.gpu import describe
from devguard.fp8.launch import REMEMBERED, Launch, dense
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
    launch = _plan(x.device, x.dtype, x.shape, block_size, dtype)
    y = _allocate(x, s, block_size, dtype)
    if y.numel():
        launch(y, dense(x), dense(s.float()))
    return y


@functools.lru_cache(REMEMBERED)
def _plan(
    device: torch.device, source: torch.dtype, shape: torch.Size, block: int, target: torch.dtype
) -> Launch:
    describe("x", device)
    rows, columns = shape
    across = ceil_div(columns, _WIDTH)
    sizes = (rows, columns, across, ceil_div(columns, block))
    programs = ceil_div(rows, _HEIGHT) * across
    return Launch(_dequantize_kernel, programs, *sizes, block, _HEIGHT, _WIDTH)


@triton.jit(do_not_specialize=["rows", "patches_across", "tiles_across"])
def _dequantize_kernel(
    y_ptr,
    x_ptr,
    s_ptr,
    rows,
    columns,
    patches_across,
    tiles_across,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    # Columns come in runs that cannot cross a tile's edge, so that a run needs one scale.
    RUN: tl.constexpr = min(BLOCK & -BLOCK, WIDTH)
    top = (tl.program_id(0) // patches_across).to(tl.int64) * HEIGHT
    left = (tl.program_id(0) % patches_across).to(tl.int64) * WIDTH
    row = top + tl.arange(0, HEIGHT)[:, None, None]
    run = left + tl.arange(0, WIDTH // RUN)[None, :, None] * RUN
    column = run + tl.arange(0, RUN)[None, None, :]
    inside = (row < rows) & (column < columns)
    x = tl.load(x_ptr + row * columns + column, mask=inside).to(tl.float32)
    tile = row // BLOCK * tiles_across + run // BLOCK
    s = tl.load(s_ptr + tile, mask=(row < rows) & (run < columns))
    tl.store(y_ptr + row * columns + column, (x * s).to(y_ptr.dtype.element_ty), mask=inside)
