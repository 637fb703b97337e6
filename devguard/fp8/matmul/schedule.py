"""How both kernels share out their work, and how a split K is put together again."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from devguard.fp8.arguments import ceil_div, next_power_of_2
from devguard.fp8.gpu import Gpu
from devguard.fp8.launch import Launch
from devguard.fp8.matmul.problem import Multiply, Problem

# More shares than this cost more to add up than they save.
MOST_SPLITS = 8
_SUMS_PER_PROGRAM = 512


@triton.jit
def locate(job, tiles_m, tiles_n, splits):
    """A job's row and column among the tiles, and which share of K it takes.

    Jobs walk down eight rows of tiles before moving right, so that neighbours share the L2 cache.
    """
    tile = job // splits
    top = tile // (8 * tiles_n) * 8
    height = tl.minimum(tiles_m - top, 8)
    rest = tile % (8 * tiles_n)
    return top + rest % height, rest // height, job % splits


def overlap_option(gpu: Gpu) -> dict[str, int]:
    """On Hopper a kernel may start before the previous one ends, which hides its set-up.

    It must then call `gdc_wait` before it touches global memory, and can call
    `gdc_launch_dependents` to let the next kernel start likewise.
    """
    return {"launch_pdl": True} if gpu.hopper else {}


def summed(multiply: Multiply, splits: int, problem: Problem, gpu: Gpu) -> Multiply:
    """Wraps a kernel that writes one M x N result for each share of K.

    A second kernel adds them in a fixed order. Atomic adds would differ from run to run.
    """
    if splits == 1:
        return multiply
    count = problem.M * problem.N
    programs = ceil_div(count, _SUMS_PER_PROGRAM)
    constants = (next_power_of_2(splits), _SUMS_PER_PROGRAM, gpu.hopper)
    add = Launch(_sum_kernel, programs, count, splits, *constants, **overlap_option(gpu))

    def multiply_and_add(C: torch.Tensor, *inputs: torch.Tensor) -> None:
        shares = C.new_empty(splits, count, dtype=torch.float32)
        multiply(shares, *inputs)
        add(C, shares)

    return multiply_and_add


@triton.jit(do_not_specialize=["splits"])
def _sum_kernel(
    c_ptr, shares_ptr, count, splits, MOST: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr
):
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    i = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    # Unrolled, so that all the loads are in flight together.
    for share in tl.static_range(MOST):
        offset = share * count + i
        total += tl.load(shares_ptr + offset, mask=offset < splits * count, other=0.0)
    tl.store(c_ptr + i, total.to(c_ptr.dtype.element_ty), mask=i < count)
