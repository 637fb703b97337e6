"""The block-scaled matmul: its arguments, and which kernel takes them."""

import functools
from collections.abc import Sequence

import torch

from devguard.fp8.arguments import (
    FP8,
    OUTPUT_DTYPES,
    ceil_div,
    check_block,
    check_dtype,
    check_same_device,
    check_scales,
    check_tensor,
)
from devguard.fp8.gpu import describe
from devguard.fp8.launch import REMEMBERED, dense
from devguard.fp8.matmul import cublas, hopper, portable
from devguard.fp8.matmul.problem import Multiply, Problem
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
    return _matmul(A, B, As, Bs, block_n, block_k, output_dtype, False)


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
    return _matmul(A, B, As, Bs, block_n, block_k, output_dtype, True)


def _check(
    A: torch.Tensor,
    B: torch.Tensor,
    As: torch.Tensor,
    Bs: torch.Tensor,
    block_size: Sequence[int] | None,
    output_dtype: torch.dtype,
) -> tuple[int, int]:
    """Raises unless the arguments fit together. Returns the block's two sizes."""
    if block_size is None:
        block_size = (128, 128)
    if not isinstance(block_size, (list, tuple)) or len(block_size) != 2:
        raise ValueError(f"block_size must be [n, k] or None, not {block_size}")
    block_n, block_k = block_size
    check_block("block_size[0]", block_n)
    check_block("block_size[1]", block_k)
    check_tensor("A", A, (FP8,))
    check_tensor("B", B, (FP8,), dims=2)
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
    multiply = _plan(A.device, dtype, problem, allow_cublas)
    C = _allocate(A, B, As, Bs, block_n, block_k, dtype, allow_cublas)
    multiply(C, dense(A), dense(B), dense(As.float()), dense(Bs.float()))
    return C


@functools.lru_cache(REMEMBERED)
def _plan(
    device: torch.device, dtype: torch.dtype, problem: Problem, allow_cublas: bool
) -> Multiply:
    gpu = describe("A", device)
    if 0 in problem:
        return _zero
    if problem.M <= portable.FEW_ROWS or not hopper.takes(problem, gpu):
        return portable.plan(problem, gpu, portable.choose(problem, gpu))
    tiling = hopper.choose(problem, gpu)
    estimate = hopper.microseconds(problem, gpu, tiling)
    if allow_cublas and cublas.takes(problem, gpu) and cublas.is_faster(problem, estimate):
        return cublas.multiply
    return hopper.plan(problem, gpu, tiling)


def _zero(C: torch.Tensor, *inputs: torch.Tensor) -> None:
    C.zero_()
