"""The layer in x's own dtype, with the weight dequantised.

This is the backward everywhere. It is also the forward on a device without FP8 arithmetic, and for
a transposed weight, which FP8 tensor cores cannot read.
"""

import functools
import itertools

import torch
import triton
import triton.language as tl

from devguard.fp8.arguments import ceil_div, next_power_of_2
from devguard.fp8.dequantize import dequantize, readable
from devguard.fp8.formats import widen, widen_scale
from devguard.fp8.gpu import describe
from devguard.fp8.groups import find_tile, lanes_for, most_tiles
from devguard.fp8.launch import REMEMBERED, Launch, dense, dense_scales
from devguard.fp8.layer.scales import is_transposed


@torch.no_grad()
def product(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    block_n: int,
    block_k: int,
    bias: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x` times `weight` transposed. `scales` has one value for each block, on as many axes."""
    if 0 in (x.numel(), weight.numel()):
        y = x.new_zeros(*x.shape[:-1], weight.shape[-2])
        return y if bias is None else y.add_(bias)
    if offsets is not None:
        return _grouped(x, weight, scales, block_n, block_k, offsets)
    if is_transposed(weight):
        wide = dequantize(weight.mT, scales.mT, block_k, block_n, x.dtype).mT
    else:
        wide = dequantize(weight, scales, block_n, block_k, x.dtype)
    # With `out=`, autocast leaves the dtype alone, and the result is no view of another tensor.
    y = x.new_empty(*x.shape[:-1], len(wide))
    rows, out = x.reshape(-1, x.shape[-1]), y.view(-1, len(wide))
    if bias is None:
        torch.mm(rows, wide.T, out=out)
    else:
        torch.addmm(bias.to(x.dtype), rows, wide.T, out=out)
    return y


def _grouped(
    x: torch.Tensor,
    weights: torch.Tensor,
    scales: torch.Tensor,
    block_n: int,
    block_k: int,
    offsets: torch.Tensor,
) -> torch.Tensor:
    (M, _), (_, N, _) = x.shape, weights.shape
    gpu = describe(x.device)
    if gpu is None:
        y = x.new_zeros(M, N)
        ends = itertools.accumulate([] if x.is_meta else offsets.tolist(), max, initial=0)
        for expert, (start, end) in enumerate(itertools.pairwise(ends)):
            if start < end:
                y[start:end] = product(
                    x[start:end], weights[expert], scales[expert], block_n, block_k
                )
        return y
    transposed = is_transposed(weights)
    side = 128 if gpu.hopper and x.dtype != torch.float32 else 64
    dtypes = (x.dtype, weights.dtype, scales.dtype)
    launch = _plan(M, weights.shape, block_n, block_k, transposed, side, x.device, dtypes)
    if transposed:
        weights, scales = weights.mT, scales.mT
    y = x.new_empty(M, N)
    launch(y, dense(x), readable(weights, gpu), dense_scales(scales), dense(offsets))
    return y


@functools.lru_cache(REMEMBERED)
def _plan(
    M: int,
    shape: torch.Size,
    block_n: int,
    block_k: int,
    transposed: bool,
    side: int,
    *what_is_compiled: object,
) -> Launch:
    experts, N, K = shape
    tile_m = min(max(next_power_of_2(ceil_div(M, experts)), 16), side)
    tile_n, tile_k = side, side // 2
    return Launch(
        _dequantizing_kernel,
        most_tiles(M, experts, tile_m) * ceil_div(N, tile_n),
        *(
            M,
            N,
            K,
            experts,
            block_n,
            block_k,
            transposed,
            tile_m,
            tile_n,
            tile_k,
            lanes_for(experts),
        ),
        num_stages=3,
    )


@triton.jit(do_not_specialize=["M", "experts"])
def _dequantizing_kernel(
    y_ptr,
    x_ptr,
    w_ptr,
    scales_ptr,
    offsets_ptr,
    M,
    N,
    K,
    experts,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    LANES: tl.constexpr,
):
    """Dequantises in registers: a wide copy of all experts might not fit in memory."""
    across = tl.cdiv(N, TILE_N)
    tile = tl.program_id(0) // across
    expert, top, bottom, _ = find_tile(offsets_ptr, tile, M, experts, TILE_M, LANES)
    if top >= bottom:
        return
    left = (tl.program_id(0) % across).to(tl.int64) * TILE_N
    m = top.to(tl.int64) + tl.arange(0, TILE_M)[:, None]
    n = left + tl.arange(0, TILE_N)[:, None]
    down, along = tl.cdiv(N, BLOCK_N), tl.cdiv(K, BLOCK_K)
    w_ptr += expert.to(tl.int64) * N * K
    scales_ptr += expert.to(tl.int64) * down * along
    # Along an axis on which a tile cannot cross the edge of a block, it needs one scale.
    i = left // BLOCK_N if BLOCK_N % TILE_N == 0 else tl.minimum(n, N - 1) // BLOCK_N
    total = tl.zeros((TILE_N, TILE_M), tl.float32)
    for step in range(tl.where(expert < 0, 0, tl.cdiv(K, TILE_K))):
        first = tl.cast(step, tl.int64) * TILE_K
        k = first + tl.arange(0, TILE_K)[None, :]
        j = first // BLOCK_K if BLOCK_K % TILE_K == 0 else tl.minimum(k, K - 1) // BLOCK_K
        x = tl.load(x_ptr + m * K + k, mask=(m < bottom) & (k < K), other=0.0)
        w = tl.load(
            w_ptr + (k * N + n if TRANSPOSED else n * K + k), mask=(n < N) & (k < K), other=0.0
        )
        scale = tl.load(scales_ptr + (j * down + i if TRANSPOSED else i * along + j))
        wide = (widen(w) * widen_scale(scale)).to(x.dtype)
        # Tensor cores take their left operand from registers, where the weight now is.
        total = tl.dot(wide, x.T, total, input_precision="ieee")
    y = total.T.to(y_ptr.dtype.element_ty)
    tl.store(y_ptr + m * N + n.T, y, mask=(m < bottom) & (n.T < N))
