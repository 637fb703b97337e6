"""The matmul through cuBLAS."""

import torch

from devguard import device_context
from devguard.fp8.gpu import Gpu
from devguard.fp8.matmul.problem import Problem


def takes(problem: Problem, gpu: Gpu) -> bool:
    M, N, K, block_n, block_k = problem[:5]
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return (
        gpu.hopper
        and cuda >= (12, 9)
        and block_n == block_k == 128
        # It reads both kinds of scale in rows that start on 16 bytes.
        and M % 4 == 0
        and K % (4 * 128) == 0
        and N % 16 == 0
        and max(M * K, N * K, M * N) < 2**31
    )


def is_faster(problem: Problem) -> bool:
    """Than Hopper's kernel.

    cuBLAS starts and ends a tile more slowly and needs A's scales transposed, but is a few percent
    faster in between.
    """
    return problem.K >= 4096 and problem.M >= 2048


def multiply(C: torch.Tensor, *inputs: torch.Tensor) -> None:
    # Detached because `out=` refuses tensors that need gradients.
    C, A, B, As, Bs = (t.detach().flatten(end_dim=-2) for t in (C, *inputs[:4]))
    with device_context(A):
        by_column = As.t().contiguous().t()
        torch._scaled_mm(A, B.t(), by_column, Bs.t(), out_dtype=C.dtype, out=C)
