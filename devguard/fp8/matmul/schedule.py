"""How the kernels share out their work, and how a split K is put together again."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from devguard.fp8.arguments import ceil_div, next_power_of_2
from devguard.fp8.formats import widen_scale
from devguard.fp8.gpu import Gpu
from devguard.fp8.launch import Launch, overlap_option
from devguard.fp8.matmul.problem import Multiply, Problem

# More shares than this cost more to add up than they save.
MOST_SPLITS = 8
_SUMS_PER_PROGRAM = 512


class Schedule(NamedTuple):
    """Each of the first `whole` tiles of C is a job. So is each share of K of every other tile."""

    tiles_m: int
    tiles_n: int
    whole: int
    splits: int
    # The blocks of K in a share. The last may have fewer, but never none.
    share: int

    @property
    def shares(self) -> int:
        return (self.tiles_m * self.tiles_n - self.whole) * self.splits

    @property
    def jobs(self) -> int:
        return self.whole + self.shares


def schedule(problem: Problem, tile_m: int, tile_n: int, splits: int, at_once: int) -> Schedule:
    """Cuts K into at most `splits` shares, in the tiles left over after rounds of `at_once`."""
    down, across = problem.tiles(tile_m, tile_n)
    share = ceil_div(problem.blocks, splits)
    splits = ceil_div(problem.blocks, share)
    left_over = down * across % at_once if splits > 1 else 0
    return Schedule(down, across, down * across - left_over, splits, share)


@triton.jit
def assign(job, whole, splits, share, blocks, SPLIT: tl.constexpr):
    """A job's tile, and its range of blocks."""
    tile, first, last = job, job * 0, blocks
    if SPLIT and job >= whole:
        tile = whole + (job - whole) // splits
        first = (job - whole) % splits * share
        last = tl.minimum(first + share, blocks)
    return tile, first, last


@triton.jit
def locate(tile, tiles_m, tiles_n):
    """Tiles run down eight rows before moving right, so that neighbours share the L2 cache."""
    top = tile // (8 * tiles_n) * 8
    height = tl.minimum(tiles_m - top, 8)
    rest = tile % (8 * tiles_n)
    return top + rest % height, rest // height


@triton.jit
def finish(total, n, N, expert, scales_ptr, bias_ptr, BLOCK_N: tl.constexpr, BY_ROW: tl.constexpr):
    """Applies to the columns `n` of C what is the same all along K."""
    if BY_ROW:
        scales_ptr += expert.to(tl.int64) * ((N - 1) // BLOCK_N + 1) + n // BLOCK_N
        total *= widen_scale(tl.load(scales_ptr, mask=(n < N) & (expert >= 0), other=0))
    if bias_ptr is not None:
        total += tl.load(bias_ptr + n, mask=n < N, other=0.0).to(tl.float32)
    return total


def summed(
    multiply: Multiply, problem: Problem, gpu: Gpu, tile_m: int, tile_n: int, work: Schedule
) -> Multiply:
    """Wraps a kernel that takes, after C, room for one float32 tile from each share of K.

    A second kernel adds them in a fixed order. Atomic adds would differ from run to run.
    """
    if not work.shares:
        return lambda C, *inputs: multiply(C, None, *inputs)
    rows = _SUMS_PER_PROGRAM // tile_n
    add = Launch(
        _sum_kernel,
        work.shares // work.splits * (tile_m // rows),
        *(problem.M, problem.N, work.tiles_m, work.tiles_n, work.whole, work.splits),
        *(problem.block_n, problem.by_row, tile_m, tile_n, rows),
        *(next_power_of_2(work.splits), gpu.hopper),
        **overlap_option(gpu),
    )
    size = work.shares * tile_m * tile_n

    def multiply_and_add(C: torch.Tensor, *inputs: torch.Tensor | None) -> None:
        *_, b_scales, bias, _table = inputs
        shares = C.new_empty(size, dtype=torch.float32)
        multiply(C, shares, *inputs)
        add(C, shares, b_scales, bias)

    return multiply_and_add


@triton.jit(do_not_specialize=["M", "tiles_m", "tiles_n", "whole", "splits"])
def _sum_kernel(
    c_ptr,
    shares_ptr,
    b_scales_ptr,
    bias_ptr,
    M,
    N,
    tiles_m,
    tiles_n,
    whole,
    splits,
    BLOCK_N: tl.constexpr,
    BY_ROW: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    ROWS: tl.constexpr,
    MOST: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    tile = tl.program_id(0) // (TILE_M // ROWS)
    row = tl.program_id(0) % (TILE_M // ROWS) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, TILE_N)[None, :]
    i, j = locate(whole + tile, tiles_m, tiles_n)
    m, n = i.to(tl.int64) * TILE_M + row, j.to(tl.int64) * TILE_N + column
    shares_ptr += (tile * splits * TILE_M + row) * TILE_N + column
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
    total = tl.zeros((ROWS, TILE_N), tl.float32)
    # Unrolled, so that all the loads are in flight together.
    for share in tl.static_range(MOST):
        exists = (share < splits) & (m < M)
        total += tl.load(shares_ptr + share * TILE_M * TILE_N, mask=exists, other=0.0)
    total = finish(total, n, N, tile * 0, b_scales_ptr, bias_ptr, BLOCK_N, BY_ROW)
    tl.store(c_ptr + m * N + n, total.to(c_ptr.dtype.element_ty), mask=(m < M) & (n < N))
