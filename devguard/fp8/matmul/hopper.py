"""When and how to launch the Hopper kernel."""

import math
from typing import NamedTuple

import torch
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from devguard import device_context
from devguard.fp8.arguments import ceil_div
from devguard.fp8.gpu import BYTES_PER_MICROSECOND, Gpu, overlapped
from devguard.fp8.launch import Launch, overlap_option
from devguard.fp8.matmul.hopper_kernel import hopper_kernel
from devguard.fp8.matmul.problem import Problem, Way
from devguard.fp8.matmul.schedule import MOST_SPLITS, schedule, summed

_FP8_TILE = NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2)


class Tiling(NamedTuple):
    m: int
    n: int
    # About as many as fit in shared memory.
    stages: int
    # Microseconds for one block of K on a busy H100.
    step: float
    splits: int = 1


TILINGS = (
    Tiling(16, 64, stages=16, step=0.112),
    Tiling(16, 128, stages=10, step=0.174),
    Tiling(32, 64, stages=14, step=0.126),
    Tiling(32, 128, stages=10, step=0.215),
    Tiling(64, 64, stages=12, step=0.153),
    Tiling(64, 128, stages=8, step=0.233),
    Tiling(128, 64, stages=8, step=0.248),
    Tiling(128, 128, stages=5, step=0.347),
    Tiling(192, 128, stages=4, step=0.449),
    Tiling(128, 256, stages=4, step=0.59),
)


def takes(problem: Problem, gpu: Gpu) -> bool:
    b_rows = problem.N * max(problem.experts, 1)
    return (
        gpu.hopper
        and problem.block_k == 128
        and (problem.block_n == 128 or problem.by_row)
        # The copy engine needs rows that start on 16 bytes. Rows and scales count in 32 bits.
        and problem.K % 16 == 0
        and max(problem.K, b_rows, max(problem.M, b_rows // 128) * problem.blocks) <= 2**30
    )


def choose(problem: Problem, gpu: Gpu) -> Tiling:
    """The tiling with the lowest estimate. Timing them would pause on every new batch size."""
    if problem.experts:
        candidates = [tiling for tiling in TILINGS if tiling.n <= 128]  # wider was seldom faster
    else:
        candidates = [t._replace(splits=i + 1) for t in TILINGS for i in range(MOST_SPLITS)]
    return min(candidates, key=lambda tiling: _microseconds(problem, gpu, tiling))


def _microseconds(problem: Problem, gpu: Gpu, tiling: Tiling) -> float:
    """A rough time, fitted to an H100 well enough to rank the tilings."""
    work = schedule(problem, tiling.m, tiling.n, tiling.splits, gpu.processors)
    matrices = 1.0
    if problem.experts:
        # Only the GPU knows the groups, so take the rows to choose their experts at random.
        matrices = -problem.experts * math.expm1(-problem.M / problem.experts)
        rows = max(problem.M / matrices, 2)
        each = [math.ceil((rows + side * math.sqrt(rows)) / tiling.m) for side in (-1, 1)]
        down = math.ceil(matrices * sum(each) / 2)
        work = work._replace(tiles_m=down, whole=down * work.tiles_n)
    # Starting and ending a job take about two steps.
    longest = ceil_div(work.whole, gpu.processors) * (problem.blocks + 2)
    longest += ceil_div(work.shares, gpu.processors) * (work.share + 2)
    # Processors share the L2 cache and the power, so that idle ones speed up the others.
    average = 1.06 * work.tiles_m * work.tiles_n * (problem.blocks + 2) / gpu.processors
    reading = matrices * problem.N * problem.K / BYTES_PER_MICROSECOND
    area = tiling.m * tiling.n
    summing = 1.1 + work.shares * area * 2.7e-6 if work.shares else 0
    return overlapped(longest * tiling.step, average * tiling.step, reading) + area * 2e-5 + summing


def plan(problem: Problem, gpu: Gpu, tiling: Tiling) -> Way:
    M, N, K = problem[:3]
    work = schedule(problem, tiling.m, tiling.n, tiling.splits, gpu.processors)
    programs = min(work.jobs, gpu.processors)
    a_rows = max(M, tiling.m) if problem.prepared else M
    launch = Launch(
        hopper_kernel,
        programs,
        *(M, N, a_rows, problem.blocks, *problem.a_scale_strides, *work),
        *(problem.block_n, problem.by_row, tiling.m, tiling.stages),
        # Two or three groups of warps share all registers. One leaves half for other kernels.
        maxnreg=168 if tiling.m == 128 else 128,
        **overlap_option(gpu),
    )
    a_layout = ([a_rows, K], [K, 1], [min(tiling.m, 64), 128], _FP8_TILE)
    b_layout = ([N * max(problem.experts, 1), K], [K, 1], [tiling.n, 128], _FP8_TILE)

    def multiply(
        C: torch.Tensor,
        shares: torch.Tensor | None,
        A: torch.Tensor,
        B: torch.Tensor,
        *rest: object,
    ) -> None:
        with device_context(C):
            # Triton encodes descriptors before it gives a new thread its CUDA context. Any call
            # of CUDA's runtime does that, and this one is cheap and allowed during a capture.
            torch.cuda.is_current_stream_capturing()
            launch(C, shares, _Tiles(A, *a_layout), _Tiles(B, *b_layout), *rest)

    way = Way(summed(multiply, problem, gpu, tiling.m, tiling.n, work), tiling.m)
    if problem.experts or M > 32:  # with more rows, fetching B early only delays x
        return way
    first_tiles = programs if work.whole else ceil_div(programs, work.splits)
    first_rows = min(ceil_div(first_tiles, work.tiles_m) * tiling.n, N)
    return way._replace(first_rows=first_rows, share=problem.blocks if work.whole else work.share)


class _Tiles(TensorDescriptor):  # type: ignore[misc]
    def __post_init__(self) -> None:
        """Skips checks that take longer than a launch. `takes` and `dense` have made them."""
