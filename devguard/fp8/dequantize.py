"""Tiles of FP8, times their scales, to a wider float."""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from devguard.fp8.arguments import (
    FLOAT_DTYPES,
    FP8,
    OUTPUT_DTYPES,
    ceil_div,
    check_block,
    check_block_pair,
    check_dtype,
    check_same_device,
    check_scales,
    check_tensor,
)
from devguard.fp8.formats import widen, widen_scale
from devguard.fp8.gpu import Gpu, describe
from devguard.fp8.gradients import without_gradient
from devguard.fp8.launch import REMEMBERED, Launch, dense, dense_scales
from devguard.fp8.reference import spread
from devguard.fp8.tracing import opaque

# The patch that one program takes, whatever the size of a tile.
_HEIGHT, _WIDTH = 16, 256
_AS_BYTES = {FP8: torch.uint8, torch.float8_e5m2: torch.int8}


def weight_dequant_block(
    x: torch.Tensor,
    s: torch.Tensor,
    block_size: int | Sequence[int] = 128,
    dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """Multiply each tile of `x[..., N, K]` by its scale in `s`; edge tiles may be partial.

    `block_size` is the side of a square tile, or `[rows, columns]`. Leading axes, such as that of
    stacked experts, are the same in `s`.
    """
    check_tensor("x", x, FLOAT_DTYPES)
    if x.ndim < 2:
        raise ValueError(f"x must have 2 or more dimensions, not {x.ndim}")
    if isinstance(block_size, (list, tuple)):
        block_n, block_k = check_block_pair("block_size", block_size)
    else:
        block_n = block_k = check_block("block_size", block_size)
    *stack, N, K = x.shape
    check_scales("s", s, (*stack, ceil_div(N, block_n), ceil_div(K, block_k)))
    check_dtype("dtype", dtype, OUTPUT_DTYPES)
    check_same_device("x", x, s=s)
    y = dequantize(x, s, block_n, block_k, dtype)
    # These may be `act_quant`'s results. A weight's scales are often parameters, and stay detached.
    return without_gradient(y, s) if block_n == 1 and not s.is_leaf else y


def _allocate(
    x: torch.Tensor, s: torch.Tensor, block_n: int, block_k: int, dtype: torch.dtype
) -> torch.Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@opaque(_allocate)
def dequantize(
    x: torch.Tensor, s: torch.Tensor, block_n: int, block_k: int, dtype: torch.dtype
) -> torch.Tensor:
    plan = _plan(x.device, x.shape, block_n, block_k, (x.dtype, s.dtype, dtype))
    y = _allocate(x, s, block_n, block_k, dtype)
    if plan is None:
        scales = spread(s.detach().float(), x.shape, block_n, block_k)
        y.copy_(scales.mul_(x.detach().float()))
    elif y.numel():
        gpu, launch = plan
        launch(y, readable(x, gpu), dense_scales(s))
    return y


def readable(x: torch.Tensor, gpu: Gpu) -> torch.Tensor:
    """Dense, and in a dtype that `formats.widen` reads on this GPU."""
    return dense(x.view(_AS_BYTES[x.dtype]) if not gpu.fp8 and x.dtype in _AS_BYTES else x)


@functools.lru_cache(REMEMBERED)
def _plan(
    device: torch.device, shape: torch.Size, block_n: int, block_k: int, dtypes: object
) -> tuple[Gpu, Launch] | None:
    gpu = describe(device)
    if gpu is None:
        return None
    N, K = shape[-2:]
    down, across = ceil_div(N, _HEIGHT), ceil_div(K, _WIDTH)
    sizes = (N, K, down, across, ceil_div(N, block_n), ceil_div(K, block_k))
    programs = shape[:-2].numel() * down * across
    return gpu, Launch(_dequantize_kernel, programs, *sizes, block_n, block_k, _HEIGHT, _WIDTH)


@triton.jit(
    do_not_specialize=["rows", "patches_down", "patches_across", "tiles_down", "tiles_across"]
)
def _dequantize_kernel(
    y_ptr,
    x_ptr,
    s_ptr,
    rows,
    columns,
    patches_down,
    patches_across,
    tiles_down,
    tiles_across,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    # Columns come in runs that cannot cross a tile's edge, so that a run needs one scale.
    RUN: tl.constexpr = min(BLOCK_K & -BLOCK_K, WIDTH)
    band = tl.program_id(0) // patches_across
    matrix = (band // patches_down).to(tl.int64)
    top = (band % patches_down).to(tl.int64) * HEIGHT
    left = (tl.program_id(0) % patches_across).to(tl.int64) * WIDTH
    row = top + tl.arange(0, HEIGHT)[:, None, None]
    run = left + tl.arange(0, WIDTH // RUN)[None, :, None] * RUN
    column = run + tl.arange(0, RUN)[None, None, :]
    inside = (row < rows) & (column < columns)
    offset = (matrix * rows + row) * columns + column
    x = widen(tl.load(x_ptr + offset, mask=inside))
    tile = (matrix * tiles_down + row // BLOCK_N) * tiles_across + run // BLOCK_K
    s = widen_scale(tl.load(s_ptr + tile, mask=(row < rows) & (run < columns)))
    tl.store(y_ptr + offset, (x * s).to(y_ptr.dtype.element_ty), mask=inside)
