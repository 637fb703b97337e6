"""Floats to float8_e4m3fn, with one scale for each run or tile."""

import functools
import math

import torch
import triton
import triton.language as tl

from devguard.fp8.arguments import (
    ANY,
    FLOAT_DTYPES,
    FP8,
    OUTPUT_DTYPES,
    ceil_div,
    check_block,
    check_same_device,
    check_tensor,
    next_power_of_2,
)
from devguard.fp8.formats import divide, magnitude, scale_for
from devguard.fp8.gpu import require_fp8
from devguard.fp8.gradients import without_gradient
from devguard.fp8.launch import REMEMBERED, Launch, dense
from devguard.fp8.tracing import opaque

# A block is held in registers between finding its maximum and dividing by it.
_LARGEST_BLOCK = 256 * 256
_VALUES_PER_PROGRAM = 2048


def act_quant(x: torch.Tensor, block_size: int = 128) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise each run of `block_size` values on the last axis; the last run may be shorter.

    Returns `x / scale` as float8_e4m3fn and the float32 scales, `max|x| / 448` for each run
    (1 for a run of zeros). A backward through either raises: `fp8_linear` has a gradient.
    """
    check_tensor("x", x, FLOAT_DTYPES)
    check_block("block_size", block_size)
    if block_size > _LARGEST_BLOCK:
        raise ValueError(f"block_size must be at most {_LARGEST_BLOCK}, not {block_size}")
    y, scales = _quantize(x, 1, block_size, None)
    return without_gradient(y, x), without_gradient(scales, x)


def triton_quantize_fp8_block(
    x: torch.Tensor, block_m: int = 128, block_k: int = 128, scale_ub: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise each `block_m` x `block_k` tile of the 2-D `x` as `act_quant` does a run.

    Values are first clamped to plus and minus `scale_ub`, a tensor of one positive value. The
    results are detached.
    """
    check_tensor("x", x, FLOAT_DTYPES, dims=2)
    check_block("block_m", block_m)
    check_block("block_k", block_k)
    if block_m * block_k > _LARGEST_BLOCK:
        raise ValueError(
            f"block_m * block_k must be at most {_LARGEST_BLOCK}, not {block_m} * {block_k}"
        )
    if scale_ub is not None:
        check_tensor("scale_ub", scale_ub, (*OUTPUT_DTYPES, torch.float64), dims=ANY)
        if scale_ub.numel() != 1:
            raise ValueError(f"scale_ub must hold one value, not {scale_ub.numel()}")
        check_same_device("x", x, scale_ub=scale_ub)
    return _quantize(x, block_m, block_k, scale_ub)


def _scales_shape(shape: torch.Size, block_m: int, block_k: int) -> tuple[int, ...]:
    *rows, columns = shape
    if block_m > 1:
        rows[0] = ceil_div(rows[0], block_m)
    return (*rows, ceil_div(columns, block_k))


def _fake(
    x: torch.Tensor, block_m: int, block_k: int, bound: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    scales = x.new_empty(_scales_shape(x.shape, block_m, block_k), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=FP8), scales


@opaque(_fake)
def _quantize(
    x: torch.Tensor, block_m: int, block_k: int, bound: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    launch, scales_shape = _plan(x.device, x.dtype, x.shape, block_m, block_k, bound is None)
    x = dense(x)
    y = torch.empty_like(x, dtype=FP8)
    scales = x.new_empty(*scales_shape, dtype=torch.float32)
    if launch:
        launch(y, scales, x, None if bound is None else dense(bound.float()))
    return y, scales


@functools.lru_cache(REMEMBERED)
def _plan(
    device: torch.device,
    dtype: torch.dtype,
    shape: torch.Size,
    block_m: int,
    block_k: int,
    unbounded: bool,
) -> tuple[Launch | None, tuple[int, ...]]:
    gpu = require_fp8("x", device)
    scales_shape = _scales_shape(shape, block_m, block_k)
    programs = math.prod(scales_shape)
    if programs == 0:
        return None, scales_shape
    columns = shape[-1]
    height, width = next_power_of_2(block_m), next_power_of_2(block_k)
    if block_m == 1:
        height = max(1, _VALUES_PER_PROGRAM // width)
        programs = ceil_div(programs, height)
        if columns % block_k == 0:
            columns = block_k  # with one run to a row, the kernel needs no division to find it
    sizes = (shape.numel() // columns, columns, ceil_div(columns, block_k))
    constants = (block_m, block_k, height, width, gpu.hopper)
    warps = min(max(height * width // 1024, 4), 16)
    return Launch(_quantize_kernel, programs, *sizes, *constants, num_warps=warps), scales_shape


@triton.jit(do_not_specialize=["rows"])
def _quantize_kernel(
    y_ptr,
    scales_ptr,
    x_ptr,
    bound_ptr,
    rows,
    columns,
    blocks_across,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_RECIPROCAL: tl.constexpr,
):
    """A program takes one tile, padded to HEIGHT x WIDTH, or HEIGHT runs if BLOCK_M is 1."""
    i, j = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    block = tl.program_id(0).to(tl.int64)
    if BLOCK_M == 1:
        block = block * HEIGHT + i
        row = block // blocks_across
        row_inside = row < rows
    else:
        row = block // blocks_across * BLOCK_M + i
        row_inside = (row < rows) & (i < BLOCK_M)
    column = block % blocks_across * BLOCK_K + j
    inside = row_inside & (column < columns) & (j < BLOCK_K)
    x = tl.load(x_ptr + row * columns + column, mask=inside, other=0.0).to(tl.float32)

    largest = tl.max(magnitude(x), axis=1, keep_dims=True) if BLOCK_M == 1 else tl.max(magnitude(x))
    if bound_ptr is not None:
        bound = tl.load(bound_ptr).to(tl.float32)
        # NaN and infinity still spoil their block.
        finite = largest < 0x7F800000
        largest = tl.where(finite, tl.minimum(largest, magnitude(bound)), largest)
        x = tl.where(finite & (x > bound), bound, tl.where(finite & (x < -bound), -bound, x))
    scale = scale_for(largest)
    tl.store(scales_ptr + block, scale, mask=row_inside if BLOCK_M == 1 else None)
    y = divide(x, scale, BY_RECIPROCAL).to(tl.float8e4nv)
    tl.store(y_ptr + row * columns + column, y, mask=inside)
