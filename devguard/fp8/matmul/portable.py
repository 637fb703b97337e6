"""The matmul for any GPU, shape and block size. On Hopper it is the fastest for a few rows."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from devguard.fp8.arguments import next_power_of_2
from devguard.fp8.gpu import Gpu
from devguard.fp8.launch import Launch
from devguard.fp8.matmul.problem import Multiply, Problem
from devguard.fp8.matmul.schedule import MOST_SPLITS, locate, overlap_option, summed

FEW_ROWS = 16


class Tiling(NamedTuple):
    m: int
    n: int
    stages: int
    splits: int


def choose(problem: Problem, gpu: Gpu) -> Tiling:
    tile_m = min(max(next_power_of_2(problem.M), FEW_ROWS), 64)
    tile_n = 128 if problem.M > 256 else 64
    tiles = math.prod(problem.tiles(tile_m, tile_n))
    # Two programs on each processor keep memory busy.
    wanted = 2 * gpu.processors
    # The more tiles there are to add up, the longer a share of K must be to pay for that.
    shortest_share = max(tiles // 8, 3)
    splits = max(min(wanted // tiles, problem.blocks // shortest_share, MOST_SPLITS), 1)
    stages = 3  # what the shared memory of every GPU has room for
    if gpu.hopper and tile_m == FEW_ROWS:
        stages = 5 if tiles <= wanted else 4
    return Tiling(tile_m, tile_n, stages, splits)


def plan(problem: Problem, gpu: Gpu, tiling: Tiling) -> Multiply:
    M, N, K, block_n, block_k = problem
    down, across = problem.tiles(tiling.m, tiling.n)
    splits, share = problem.split(tiling.splits)
    tile_k = min(max(next_power_of_2(block_k), 32), 128)
    launch = Launch(
        _portable_kernel,
        down * across * splits,
        *(M, N, K, problem.blocks, down, across, splits, share),
        *(block_n, block_k, tiling.m, tiling.n, tile_k, tiling.stages, gpu.hopper),
        num_stages=tiling.stages,
        **overlap_option(gpu),
    )
    return summed(launch, splits, problem, gpu)


@triton.jit(do_not_specialize=["M", "blocks", "tiles_m", "tiles_n", "splits", "share"])
def _portable_kernel(
    c_ptr,
    a_ptr,
    b_ptr,
    a_scales_ptr,
    b_scales_ptr,
    M,
    N,
    K,
    blocks,
    tiles_m,
    tiles_n,
    splits,
    share,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    i, j, split = locate(tl.program_id(0), tiles_m, tiles_n, splits)
    m = i.to(tl.int64) * TILE_M + tl.arange(0, TILE_M)[:, None]
    left = j.to(tl.int64) * TILE_N
    n = left + tl.arange(0, TILE_N)[:, None]
    # Where a tile cannot cross the edge of a block of B, one scale serves all its columns.
    n_block = left // BLOCK_N if BLOCK_N % TILE_N == 0 else tl.minimum(n.T, N - 1) // BLOCK_N
    a_ptr += m * K
    b_ptr += tl.minimum(n, N - 1) * K
    a_scales_ptr += tl.minimum(m, M - 1) * blocks
    b_scales_ptr += n_block * blocks
    if OVERLAP:
        gdc_wait()
        # Another matmul that started this early would crowd onto the idle processors.
        if splits > 1:
            gdc_launch_dependents()

    STEPS_PER_BLOCK: tl.constexpr = (BLOCK_K + TILE_K - 1) // TILE_K
    first = split.to(blocks.dtype) * share
    last = tl.minimum(first + share, blocks)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in tl.range(first * STEPS_PER_BLOCK, last * STEPS_PER_BLOCK, num_stages=STAGES):
        block = step // STEPS_PER_BLOCK
        start = tl.cast(block, tl.int64) * BLOCK_K
        k = step % STEPS_PER_BLOCK * TILE_K + tl.arange(0, TILE_K)[None, :]
        inside = (k < BLOCK_K) & (k < K - start)
        a = tl.load(a_ptr + start + k, mask=inside & (m < M), other=0.0)
        b = tl.load(b_ptr + start + k, mask=inside, other=0.0)
        scale = tl.load(a_scales_ptr + block) * tl.load(b_scales_ptr + block)
        # The fast tensor core instructions need 64 rows on the left, which B can supply.
        product = tl.dot(b, a.T).T if TILE_M < 64 else tl.dot(a, b.T)
        total += product * scale
    c_ptr += (split * M + m) * N + n.T
    tl.store(c_ptr, total.to(c_ptr.dtype.element_ty), mask=(m < M) & (n.T < N))
