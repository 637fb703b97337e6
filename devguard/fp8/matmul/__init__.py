"""The block-scaled matmul: its arguments, and which kernel takes them."""

import functools
from collections.abc import Sequence

import torch

from devguard.fp8.arguments import (
    FP8,
    OUTPUT_DTYPES,
    WEIGHT_DTYPES,
    ceil_div,
    check_block_pair,
    check_dtype,
    check_same_device,
    check_scales,
    check_tensor,
)
from devguard.fp8.gpu import Gpu, require_fp8
from devguard.fp8.gradients import without_gradient
from devguard.fp8.launch import REMEMBERED, dense, dense_scales
from devguard.fp8.matmul import cublas, hopper, portable
from devguard.fp8.matmul.problem import Multiply, Problem, Way
from devguard.fp8.tracing import opaque


def w8a8_block_fp8_matmul_triton(
    A: torch.Tensor,
    B: torch.Tensor,
    As: torch.Tensor,
    Bs: torch.Tensor,
    block_size: Sequence[int] | None,
    output_dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """`A[..., K]` times `B[N, K]` transposed, in Triton, accumulating in float32.

    `block_size` is `[n, k]`, or None for `[128, 128]`. `As` holds a scale for each run of `k`
    values of `A`, and `Bs` one for each `n` x `k` tile of `B`.
    """
    block_n, block_k = _check(A, B, As, Bs, block_size, output_dtype)
    return without_gradient(_matmul(A, B, As, Bs, block_n, block_k, output_dtype, False), As, A)


def fp8_block_matmul(
    A: torch.Tensor,
    B: torch.Tensor,
    As: torch.Tensor,
    Bs: torch.Tensor,
    block_size: Sequence[int] | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """`w8a8_block_fp8_matmul_triton`, by the fastest path for the shape and the GPU."""
    block_n, block_k = _check(A, B, As, Bs, block_size, output_dtype)
    return without_gradient(_matmul(A, B, As, Bs, block_n, block_k, output_dtype, True), As, A)


def _check(
    A: torch.Tensor,
    B: torch.Tensor,
    As: torch.Tensor,
    Bs: torch.Tensor,
    block_size: Sequence[int] | None,
    output_dtype: torch.dtype,
) -> tuple[int, int]:
    """Raises unless the arguments fit together. Returns the block's two sizes."""
    block_n, block_k = (
        (128, 128) if block_size is None else check_block_pair("block_size", block_size)
    )
    check_tensor("A", A, (FP8,))
    check_tensor("B", B, WEIGHT_DTYPES, dims=2)
    *batch, K = A.shape
    N, columns = B.shape
    if columns != K:
        raise ValueError(f"B must have {K} columns, as A has, not {columns}")
    check_scales("As", As, (*batch, ceil_div(K, block_k)))
    check_scales("Bs", Bs, (ceil_div(N, block_n), ceil_div(K, block_k)))
    check_dtype("output_dtype", output_dtype, OUTPUT_DTYPES)
    check_same_device("A", A, B=B, As=As, Bs=Bs)
    return block_n, block_k


def _allocate(
    A: torch.Tensor,
    B: torch.Tensor,
    As: torch.Tensor,
    Bs: torch.Tensor,
    block_n: int,
    block_k: int,
    dtype: torch.dtype,
    allow_cublas: bool,
) -> torch.Tensor:
    return A.new_empty(*A.shape[:-1], B.shape[0], dtype=dtype)


@opaque(_allocate)
def _matmul(
    A: torch.Tensor,
    B: torch.Tensor,
    As: torch.Tensor,
    Bs: torch.Tensor,
    block_n: int,
    block_k: int,
    dtype: torch.dtype,
    allow_cublas: bool,
) -> torch.Tensor:
    N, K = B.shape
    problem = Problem(A.shape[:-1].numel(), N, K, block_n, block_k)
    multiply = _plan(A.device, problem, allow_cublas, B.dtype, Bs.dtype, dtype)
    C = _allocate(A, B, As, Bs, block_n, block_k, dtype, allow_cublas)
    multiply(C, dense(A), dense(B), dense(As.float()), dense_scales(Bs), None, None)
    return C


@functools.lru_cache(REMEMBERED)
def _plan(
    device: torch.device,
    problem: Problem,
    allow_cublas: bool,
    weights: torch.dtype,
    scales: torch.dtype,
    result: torch.dtype,
) -> Multiply:
    gpu = require_fp8("A", device)
    if 0 in (problem.M, problem.N, problem.K):
        return _zero
    plain = allow_cublas and weights == FP8 and scales == torch.float32
    if plain and cublas.takes(problem, gpu) and cublas.is_faster(problem):
        return cublas.multiply
    return plan_kernel(problem, gpu).multiply


def plan_kernel(problem: Problem, gpu: Gpu) -> Way:
    # Hopper's kernel is slow to copy rows that do not exist, and only the layer pads A.
    if hopper.takes(problem, gpu) and (problem.prepared or problem.M > portable.FEW_ROWS):
        return hopper.plan(problem, gpu, hopper.choose(problem, gpu))
    return portable.plan(problem, gpu, portable.choose(problem, gpu))


def _zero(C: torch.Tensor, *inputs: object) -> None:
    C.zero_()
