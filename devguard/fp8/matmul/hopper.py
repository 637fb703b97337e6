"""When and how to launch the Hopper kernel."""

import math
from typing import NamedTuple

import torch
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from devguard.fp8.arguments import ceil_div
from devguard.fp8.gpu import Gpu
from devguard.fp8.launch import Launch
from devguard.fp8.matmul.hopper_kernel import hopper_kernel
from devguard.fp8.matmul.problem import Multiply, Problem
from devguard.fp8.matmul.schedule import MOST_SPLITS, overlap_option, summed

_BYTES_PER_MICROSECOND = 2.8e6
_FP8_TILE = NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2)


class Tiling(NamedTuple):
    m: int
    n: int
    # As many as fit in shared memory.
    stages: int
    # Microseconds for one block of K on a busy H100.
    step: float
    splits: int = 1


TILINGS = (
    Tiling(64, 64, stages=12, step=0.20),
    Tiling(64, 128, stages=8, step=0.28),
    Tiling(128, 64, stages=8, step=0.27),
    Tiling(128, 128, stages=6, step=0.41),
    Tiling(128, 256, stages=4, step=0.77),
)


def takes(problem: Problem, gpu: Gpu) -> bool:
    M, N, K, block_n, block_k = problem
    # The copy engine needs rows that start on 16 bytes, and counts in 32 bits.
    return gpu.hopper and block_n == block_k == 128 and K % 16 == 0 and max(M, N, K) <= 2**30


def choose(problem: Problem, gpu: Gpu) -> Tiling:
    """The tiling with the lowest estimate. Timing them would pause on every new batch size."""
    candidates = []
    for tiling in TILINGS:
        spare = gpu.processors // math.prod(problem.tiles(tiling.m, tiling.n))
        most = max(min(spare, MOST_SPLITS), 1)
        candidates += [tiling._replace(splits=splits) for splits in range(1, most + 1)]
    return min(candidates, key=lambda tiling: microseconds(problem, gpu, tiling))


def microseconds(problem: Problem, gpu: Gpu, tiling: Tiling) -> float:
    """A rough time, fitted to an H100 well enough to rank the tilings."""
    M, N, K, _, _ = problem
    splits, share = problem.split(tiling.splits)
    waves = ceil_div(math.prod(problem.tiles(tiling.m, tiling.n)) * splits, gpu.processors)
    multiplying = waves * (share + 1) * tiling.step
    reading = (M + N) * K / _BYTES_PER_MICROSECOND
    last_store = tiling.m * tiling.n / 32768
    summing = 1 + splits * M * N * 3e-6 if splits > 1 else 0
    # Reading and multiplying overlap, but not perfectly.
    return max(reading, multiplying) + multiplying / 10 + last_store + summing


def plan(problem: Problem, gpu: Gpu, tiling: Tiling) -> Multiply:
    down, across = problem.tiles(tiling.m, tiling.n)
    splits, share = problem.split(tiling.splits)
    launch = Launch(
        hopper_kernel,
        min(down * across * splits, gpu.processors),
        *(problem.M, problem.N, problem.blocks, down, across, splits, share, tiling.stages),
        # Leaves registers free for the kernel that adds up a split K, so it can start early.
        maxnreg=128 if tiling.m == 64 else 168,
        **overlap_option(gpu),
    )

    def multiply(C: torch.Tensor, A: torch.Tensor, B: torch.Tensor, *scales: torch.Tensor) -> None:
        launch(C, _in_tiles(A, tiling.m), _in_tiles(B, tiling.n), *scales)

    return summed(multiply, splits, problem, gpu)


def _in_tiles(matrix: torch.Tensor, rows: int) -> TensorDescriptor:
    K = matrix.shape[-1]
    return TensorDescriptor(matrix, [matrix.numel() // K, K], [K, 1], [rows, 128], _FP8_TILE)
