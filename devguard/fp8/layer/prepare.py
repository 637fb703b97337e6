"""The layer as two kernels: one quantises x and cuts its groups into tiles, and one multiplies."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from devguard.fp8.arguments import FP8, ceil_div, next_power_of_2
from devguard.fp8.formats import quantize_runs
from devguard.fp8.gpu import Gpu
from devguard.fp8.groups import find_tile, lanes_for, most_tiles, write_tile
from devguard.fp8.launch import Launch, overlap_option
from devguard.fp8.matmul.problem import Multiply, Problem, Way
from devguard.fp8.prefetch import PREFETCHED_BYTES, prefetch

_VALUES_PER_PROGRAM = 2048
_HINTS_PER_PROGRAM = 512

# A, As, and a table of tiles if there are groups.
Operands = tuple[Tensor, Tensor, Tensor | None]


def plan(problem: Problem, gpu: Gpu, way: Way) -> Multiply:
    """The result takes y, x, the weights, their scales, a bias or None, and offsets or None."""
    prepare = plan_operands(problem, gpu, way)

    def layer(
        y: Tensor,
        x: Tensor,
        weights: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        offsets: Tensor | None,
    ) -> None:
        A, As, table = prepare(x, weights, scales, offsets)
        way.multiply(y, A, weights, As, scales, bias, table)

    return layer


def plan_operands(problem: Problem, gpu: Gpu, way: Way) -> Callable[..., Operands]:
    M, K, blocks, experts = problem.M, problem.K, problem.blocks, problem.experts
    _, block_stride = problem.a_scale_strides
    width = next_power_of_2(problem.block_k)
    height = max(_VALUES_PER_PROGRAM // width, 1)
    tiles = most_tiles(M, experts, way.tile_m) if experts else 0
    # Where the matmul starts to read the weights, and how many blocks to fetch from each place.
    starts = ceil_div(blocks, way.share) if way.first_rows else 0
    ahead = min(PREFETCHED_BYTES // max(way.first_rows * starts * 128, 1), way.share)
    hints = way.first_rows * starts * ahead
    helpers = tiles or ceil_div(hints, _HINTS_PER_PROGRAM)
    scale_count = ceil_div(problem.N, problem.block_n) * (1 if problem.by_row else blocks)
    launch = Launch(
        _prepare_kernel,
        helpers + ceil_div(M, height) * blocks,
        *(
            M,
            K,
            blocks,
            block_stride,
            helpers,
            experts,
            hints,
            starts,
            way.share,
            ahead,
            scale_count,
        ),
        *(problem.block_k, height, width, way.tile_m if experts else 0, lanes_for(experts)),
        *(_HINTS_PER_PROGRAM, gpu.hopper),
        **overlap_option(gpu),
    )
    # The rows that pad a tile are never written, and their results never stored.
    a_size = max(M, way.tile_m) * K

    def prepare(x: Tensor, weights: Tensor, scales: Tensor, offsets: Tensor | None) -> Operands:
        A = x.new_empty(a_size, dtype=FP8)
        As = x.new_empty(blocks * block_stride, dtype=torch.float32)
        table = None if offsets is None else offsets.new_empty(tiles * 4)
        launch(A, As, table, x, weights, scales, offsets)
        return A, As, table

    return prepare


@triton.jit(
    do_not_specialize=[
        *("M", "blocks", "block_stride", "helpers", "experts"),
        *("hints", "starts", "share", "ahead", "scale_count"),
    ]
)
def _prepare_kernel(
    a_ptr,
    a_scales_ptr,
    table_ptr,
    x_ptr,
    w_ptr,
    w_scales_ptr,
    offsets_ptr,
    M,
    K,
    blocks,
    block_stride,
    helpers,
    experts,
    hints,
    starts,
    share,
    ahead,
    scale_count,
    BLOCK_K: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_M: tl.constexpr,
    LANES: tl.constexpr,
    HINTS: tl.constexpr,
    HOPPER: tl.constexpr,
):
    """Each program quantises one block of HEIGHT rows, but for the first `helpers`.

    With groups, each of those finds one tile. Without, they fetch the first weights that the
    matmul will read, since memory would be idle until it starts.
    """
    program = tl.program_id(0)
    block = ((program - helpers) % blocks).to(tl.int64)
    m = ((program - helpers) // blocks).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    k = block * BLOCK_K + column
    inside = (m < M) & (column < BLOCK_K) & (k < K)
    if HOPPER:
        gdc_launch_dependents()
        if offsets_ptr is None and program < helpers:
            hint = tl.minimum(program * HINTS + tl.arange(0, HINTS), hints - 1)
            row, start = hint // ahead // starts, hint // ahead % starts
            w_ptrs = (
                w_ptr
                + row.to(tl.int64) * K
                + tl.minimum((start * share + hint % ahead) * 128, K - 1)
            )
            # Sooner, they would compete with the reads of the kernel before.
            gdc_wait()
            if program * 1024 < scale_count:
                prefetch(
                    w_scales_ptr
                    + tl.minimum(program * 1024 + tl.arange(0, 128) * 8, scale_count - 1)
                )
            prefetch(w_ptrs)
            return
        gdc_wait()
    if offsets_ptr is not None and program < helpers:
        write_tile(table_ptr, program, find_tile(offsets_ptr, program, M, experts, TILE_M, LANES))
        return
    x = tl.load(x_ptr + m * K + k, mask=inside, other=0.0, eviction_policy="evict_first")
    a, scale = quantize_runs(x.to(tl.float32), 1, HOPPER)
    tl.store(a_ptr + m * K + k, a, mask=inside)
    tl.store(a_scales_ptr + block * block_stride + m, scale, mask=m < M)
