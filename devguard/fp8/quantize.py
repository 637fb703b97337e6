"""Floats to float8_e4m3fn, with one scale for each run or tile."""

import torch
import triton
import triton.language as tl

from devguard import _fp8_triton_device_context
from devguard.fp8.arguments import (
    FLOAT_DTYPES,
    FP8,
    ceil_div,
    check_block,
    check_tensor,
    next_power_of_2,
)
from devguard.fp8.gpu import gpu_of
from devguard.fp8.tracing import opaque

# A block is held in registers between finding its maximum and dividing by it.
_LARGEST_BLOCK = 256 * 256
_VALUES_PER_PROGRAM = 4096


def act_quant(x: torch.Tensor, block_size: int = 128) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise each run of `block_size` values on the last axis; the last run may be shorter.

    Returns `x / scale` as float8_e4m3fn and the float32 scales, `max|x| / 448` for each run
    (1 for a run of zeros).
    """
    check_tensor("x", x, FLOAT_DTYPES)
    check_block("block_size", block_size)
    if block_size > _LARGEST_BLOCK:
        raise ValueError(f"block_size must be at most {_LARGEST_BLOCK}, not {block_size}")
    return _quantize(x, 1, block_size)


def triton_quantize_fp8_block(
    x: torch.Tensor, block_m: int = 128, block_k: int = 128
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise each `block_m` x `block_k` tile of the 2-D `x` as `act_quant` does a run."""
    check_tensor("x", x, FLOAT_DTYPES, dims=2)
    check_block("block_m", block_m)
    check_block("block_k", block_k)
    if block_m * block_k > _LARGEST_BLOCK:
        raise ValueError(
            f"block_m * block_k must be at most {_LARGEST_BLOCK}, not {block_m} * {block_k}"
        )
    return _quantize(x, block_m, block_k)


def _allocate(x: torch.Tensor, block_m: int, block_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    *rows, columns = shape = x.shape
    if block_m > 1:
        rows[0] = ceil_div(rows[0], block_m)
    scales = x.new_empty((*rows, ceil_div(columns, block_k)), dtype=torch.float32)
    return x.new_empty(shape, dtype=FP8), scales


@opaque(_allocate)
def _quantize(x: torch.Tensor, block_m: int, block_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    gpu_of("x", x)
    y, scales = _allocate(x, block_m, block_k)
    count, columns = x.numel(), x.shape[-1]
    if count == 0:
        return y, scales
    width = next_power_of_2(block_k)
    if block_m == 1:
        height = rows_per_program = max(1, _VALUES_PER_PROGRAM // width)
        if columns % block_k == 0:
            # With one run to a row, each program reads one unbroken stretch of memory.
            columns = block_k
    else:
        height, rows_per_program = next_power_of_2(block_m), block_m
    rows = count // columns
    grid = (ceil_div(rows, rows_per_program) * ceil_div(columns, block_k),)
    warps = min(max(height * width // 2048, 4), 16)
    with _fp8_triton_device_context(x):
        _quantize_kernel[grid](
            x.contiguous(),
            y,
            scales,
            rows,
            columns,
            block_m,
            block_k,
            height,
            width,
            num_warps=warps,
        )
    return y, scales


@triton.jit(do_not_specialize=["rows"])
def _quantize_kernel(
    x_ptr,
    y_ptr,
    scales_ptr,
    rows,
    columns,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A program takes one tile, padded to HEIGHT x WIDTH, or HEIGHT runs if BLOCK_M is 1."""
    ROWS: tl.constexpr = HEIGHT if BLOCK_M == 1 else BLOCK_M
    across = tl.cdiv(columns, BLOCK_K)
    tile = tl.program_id(0)
    i, j = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    row = (tile // across).to(tl.int64) * ROWS + i
    column = (tile % across).to(tl.int64) * BLOCK_K + j
    inside = (i < ROWS) & (row < rows) & (j < BLOCK_K) & (column < columns)
    x = tl.load(x_ptr + row * columns + column, mask=inside, other=0.0).to(tl.float32)

    # A float maximum skips NaN. As integers, magnitudes keep their order and NaN is the largest.
    magnitude = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    if BLOCK_M == 1:
        scale = _scale(tl.max(magnitude, axis=1, keep_dims=True))
        tl.store(scales_ptr + row * across + tile % across, scale, mask=row < rows)
    else:
        scale = _scale(tl.max(magnitude))
        tl.store(scales_ptr + tile, scale)
    # `/` is approximate, and would round some values to the wrong FP8 neighbour.
    y = tl.div_rn(x, scale)
    tl.store(y_ptr + row * columns + column, y.to(tl.float8e4nv), mask=inside)


@triton.jit
def _scale(largest_bits):
    scale = tl.div_rn(largest_bits.to(tl.float32, bitcast=True), 448.0)
    return tl.where(scale == 0, 1.0, scale)
