"""The layer as one Gluon kernel, for a few rows on Hopper.

A program takes a narrow band of the weight and all of K, so nothing is left to add up. Its warps
take the blocks of K in turn, load them straight into the tensor cores' registers, and meet only at
the end. Every program quantises x for itself, which costs less than a second kernel while x is
small.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from devguard.fp8.arguments import ceil_div
from devguard.fp8.formats import quantize_runs, widen_scale
from devguard.fp8.gpu import BYTES_PER_MICROSECOND, Gpu, overlapped
from devguard.fp8.launch import Launch, overlap_option
from devguard.fp8.matmul.problem import Multiply, Problem
from devguard.fp8.matmul.schedule import finish
from devguard.fp8.prefetch import PREFETCHED_BYTES, prefetch

# The rows of x in a tile: the fewest that the tensor cores take.
_TILE_M = 8


class Tiling(NamedTuple):
    n: int
    warps: int


TILINGS = (
    Tiling(16, 8),
    Tiling(16, 16),
    Tiling(32, 4),
    Tiling(32, 8),
    Tiling(32, 16),
    Tiling(64, 8),
)


def choose(problem: Problem, gpu: Gpu) -> Tiling | None:
    """None where two kernels are faster, or this one cannot run."""
    M, N, K = problem[:3]
    if not gpu.hopper or problem.experts or problem.block_k != 128 or K % 16 or K > 2**30:
        return None
    # Each tile of rows reads the whole weight again.
    if M > _TILE_M and (M > 64 or ceil_div(M, _TILE_M) * N * K > 10**7):
        return None
    tiling = min(TILINGS, key=lambda tiling: _microseconds(problem, gpu, tiling))
    # They can split K, which a long and narrow weight needs. The margin favours a single launch.
    two_kernels = 3.5 + 1.35 * N * K / BYTES_PER_MICROSECOND
    return tiling if _microseconds(problem, gpu, tiling) <= two_kernels else None


def _microseconds(problem: Problem, gpu: Gpu, tiling: Tiling) -> float:
    """A rough time, fitted to an H100."""
    programs = ceil_div(math.prod(problem.tiles(_TILE_M, tiling.n)), gpu.processors)
    side_by_side = (16 if tiling.n < 64 else 8) // tiling.warps  # as the registers allow
    steps = ceil_div(problem.blocks, tiling.warps)
    waiting = ceil_div(programs, side_by_side) * (steps + 1.5) * 0.87
    computing = programs * tiling.warps * steps * (0.041 + 0.0031 * tiling.n)
    return 0.4 + overlapped(waiting, computing, problem.N * problem.K / BYTES_PER_MICROSECOND)


def plan(problem: Problem, gpu: Gpu, tiling: Tiling) -> Multiply:
    M, N, K = problem[:3]
    return Launch(
        _fused_kernel,
        math.prod(problem.tiles(_TILE_M, tiling.n)),
        *(M, N, K, min(PREFETCHED_BYTES // N // 128 * 128, K)),
        *(problem.block_n, problem.by_row, _TILE_M, tiling.n),
        num_warps=tiling.warps,
        **overlap_option(gpu),
    )


@gluon.jit(do_not_specialize=["M", "ahead"])
def _fused_kernel(
    y_ptr,
    x_ptr,
    w_ptr,
    scales_ptr,
    bias_ptr,
    no_offsets,
    M,
    N,
    K,
    ahead,
    BLOCK_N: gl.constexpr,
    BY_ROW: gl.constexpr,
    TILE_M: gl.constexpr,
    TILE_N: gl.constexpr,
):
    # Each warp, along the first axis, multiplies the weight [TILE_N, 128] by x [128, TILE_M].
    WARPS: gl.constexpr = gl.num_warps()
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    # A thread holds 16 neighbours along K, so that it loads 16 bytes at a time.
    W: gl.constexpr = gl.DotOperandLayout(0, MMA, 16)
    X: gl.constexpr = gl.DotOperandLayout(1, MMA, 16)
    across, blocks = gl.cdiv(N, TILE_N), gl.cdiv(K, 128)
    top = (gl.program_id(0) // across).to(gl.int64) * TILE_M
    left = (gl.program_id(0) % across).to(gl.int64) * TILE_N
    w_k = _along(0, WARPS, W) * 128 + _along(2, 128, W)
    x_k = _along(0, WARPS, X) * 128 + _along(1, 128, X)
    m, n = top + _along(2, TILE_M, X), left + _along(1, TILE_N, W)
    x_ptrs = x_ptr + m * K + x_k
    w_ptrs = w_ptr + gl.minimum(n, N - 1) * K + w_k
    # Where a tile cannot cross the edge of a block, one scale serves all its rows.
    scale_n = left if BLOCK_N % TILE_N == 0 else gl.minimum(left + _along(1, TILE_N, MMA), N - 1)
    scale_ptrs = scales_ptr + scale_n // BLOCK_N * blocks + _along(0, WARPS, MMA)

    if top == 0:
        # The first `ahead` bytes of each row can arrive while the kernel before this one ends.
        LINES: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 16, 2], [WARPS, 1, 1], [2, 1, 0])
        line_ptrs = w_ptr + gl.minimum(left + _along(1, TILE_N, LINES), N - 1) * K
        line_k = _along(0, WARPS, LINES) * 128 + _along(2, 2, LINES) * 64
        for line in range(0, ahead, WARPS * 128):
            prefetch(line_ptrs + gl.minimum(line + line_k, ahead - 1))
    gdc_wait()
    gdc_launch_dependents()

    zeros = gl.zeros([WARPS, TILE_N, TILE_M], gl.float32, MMA)
    total = zeros
    for first in range(0, blocks, WARPS):
        start = first * 128
        x = gl.load(x_ptrs + start, mask=(x_k < K - start) & (m < M), other=0.0)
        w = gl.load(w_ptrs + start, mask=w_k < K - start, other=0.0)
        if not BY_ROW:
            w_scale = gl.load(
                scale_ptrs + first, mask=first + _along(0, WARPS, MMA) < blocks, other=0
            )
        a, scale = quantize_runs(x.to(gl.float32), 1, True)
        scale = gl.convert_layout(scale, MMA)
        if not BY_ROW:
            scale *= widen_scale(w_scale)
        # Hopper's FP8 instruction reads shared memory, but every FP8 value is a float16 too.
        total += mma_v2(w.to(gl.float16), a.to(gl.float16), zeros) * scale

    # With every warp's total for a result in one thread, adding them needs one exchange.
    SUMS: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 16, 2], [1, WARPS // 4, 4], [1, 2, 0])
    y = gl.sum(gl.convert_layout(total, SUMS), 0)
    column = left + gl.arange(0, TILE_N, gl.SliceLayout(1, y.type.layout))[:, None]
    row = top + gl.arange(0, TILE_M, gl.SliceLayout(0, y.type.layout))[None, :]
    y = finish(y, column, N, gl.to_tensor(0), scales_ptr, bias_ptr, BLOCK_N, BY_ROW)
    gl.store(y_ptr + row * N + column, y.to(y_ptr.dtype.element_ty), mask=(row < M) & (column < N))


@gluon.jit
def _along(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr):
    """0 to SIZE along one of three axes."""
    LOW: gl.constexpr = 1 if AXIS == 0 else 0
    HIGH: gl.constexpr = 1 if AXIS == 2 else 2
    values = gl.arange(0, SIZE, gl.SliceLayout(LOW, gl.SliceLayout(HIGH, LAYOUT)))
    return gl.expand_dims(gl.expand_dims(values, LOW), HIGH)
