"""The matmul for any GPU, shape and block size."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from devguard.fp8.arguments import ceil_div, next_power_of_2
from devguard.fp8.formats import widen_scale
from devguard.fp8.gpu import Gpu
from devguard.fp8.groups import count_tiles, read_tile
from devguard.fp8.launch import Launch, overlap_option
from devguard.fp8.matmul.problem import Problem, Way
from devguard.fp8.matmul.schedule import MOST_SPLITS, assign, finish, locate, schedule, summed

FEW_ROWS = 16


class Tiling(NamedTuple):
    m: int
    n: int
    stages: int
    splits: int


def choose(problem: Problem, gpu: Gpu) -> Tiling:
    rows = ceil_div(problem.M, max(problem.experts, 1))
    tile_m = min(max(next_power_of_2(rows), FEW_ROWS), 64)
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
    return Tiling(tile_m, tile_n, stages, 1 if problem.experts else splits)


def plan(problem: Problem, gpu: Gpu, tiling: Tiling) -> Way:
    work = schedule(problem, tiling.m, tiling.n, tiling.splits, at_once=2 * gpu.processors)
    tile_k = min(max(next_power_of_2(problem.block_k), 32), 128)
    launch = Launch(
        _portable_kernel,
        work.jobs,
        *(problem.M, problem.N, problem.K, problem.blocks, *problem.a_scale_strides, *work),
        *(problem.block_n, problem.block_k, problem.by_row),
        *(tiling.m, tiling.n, tile_k, tiling.stages, gpu.hopper),
        num_stages=tiling.stages,
        **overlap_option(gpu),
    )
    return Way(summed(launch, problem, gpu, tiling.m, tiling.n, work), tiling.m)


@triton.jit(
    do_not_specialize=[
        *("M", "blocks", "row_stride", "block_stride"),
        *("tiles_m", "tiles_n", "whole", "splits", "share"),
    ]
)
def _portable_kernel(
    c_ptr,
    shares_ptr,
    a_ptr,
    b_ptr,
    a_scales_ptr,
    b_scales_ptr,
    bias_ptr,
    table_ptr,
    M,
    N,
    K,
    blocks,
    row_stride,
    block_stride,
    tiles_m,
    tiles_n,
    whole,
    splits,
    share,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BY_ROW: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    if OVERLAP:
        gdc_wait()
        # Another matmul that started this early would crowd onto the idle processors.
        if shares_ptr is not None:
            gdc_launch_dependents()
    job = tl.program_id(0)
    tile, first, last = assign(job, whole, splits, share, blocks, shares_ptr is not None)
    tiles_m = count_tiles(table_ptr, tiles_m)
    if tile >= tiles_m * tiles_n:
        return
    i, j = locate(tile, tiles_m, tiles_n)
    expert, top, bottom = read_tile(table_ptr, i.to(tl.int64), M, TILE_M)
    last = tl.where(expert < 0, first, last)

    row, column = tl.arange(0, TILE_M)[:, None], tl.arange(0, TILE_N)[None, :]
    left = j.to(tl.int64) * TILE_N
    m, n = top.to(tl.int64) + row, left + column
    # Where a tile cannot cross the edge of a block of B, one scale serves all its columns.
    n_block = left // BLOCK_N if BLOCK_N % TILE_N == 0 else tl.minimum(n, N - 1) // BLOCK_N
    a_ptr += m * K
    b_ptr += (expert.to(tl.int64) * N + tl.minimum(n.T, N - 1)) * K
    a_scales_ptr += tl.minimum(m, M - 1) * row_stride
    block_scales_ptr = b_scales_ptr + (expert * tl.cdiv(N, BLOCK_N) + n_block) * blocks

    STEPS_PER_BLOCK: tl.constexpr = (BLOCK_K + TILE_K - 1) // TILE_K
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in tl.range(first * STEPS_PER_BLOCK, last * STEPS_PER_BLOCK, num_stages=STAGES):
        block = tl.cast(step // STEPS_PER_BLOCK, tl.int64)
        start = block * BLOCK_K
        k = step % STEPS_PER_BLOCK * TILE_K + tl.arange(0, TILE_K)[None, :]
        inside = (k < BLOCK_K) & (k < K - start)
        a = tl.load(a_ptr + start + k, mask=inside & (m < bottom), other=0.0)
        b = tl.load(b_ptr + start + k, mask=inside, other=0.0)
        scale = tl.load(a_scales_ptr + block * block_stride)
        if not BY_ROW:
            scale *= widen_scale(tl.load(block_scales_ptr + block))
        # The fast tensor core instructions need 64 rows on the left, which B can supply.
        product = tl.dot(b, a.T).T if TILE_M < 64 else tl.dot(a, b.T)
        total += product * scale

    if shares_ptr is not None and job >= whole:
        cell = ((job - whole) * TILE_M + row) * TILE_N + column
        tl.store(shares_ptr + cell, total, mask=m < M)
        return
    total = finish(total, n, N, expert, b_scales_ptr, bias_ptr, BLOCK_N, BY_ROW)
    tl.store(c_ptr + m * N + n, total.to(c_ptr.dtype.element_ty), mask=(m < bottom) & (n < N))
