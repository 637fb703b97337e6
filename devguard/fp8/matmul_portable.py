"""The matmul for any GPU, shape and block size."""

import torch
import triton
import triton.language as tl

from devguard import _fp8_triton_device_context
from devguard.fp8.arguments import ceil_div, next_power_of_2
from devguard.fp8.schedule import tile_position


def multiply(
    A: torch.Tensor,
    B: torch.Tensor,
    As: torch.Tensor,
    Bs: torch.Tensor,
    C: torch.Tensor,
    block_n: int,
    block_k: int,
) -> None:
    (M, K), N = A.shape, B.shape[0]
    tile_m = min(max(next_power_of_2(M), 16), 64)
    tile_k = min(max(next_power_of_2(block_k), 32), 128)
    grid = (ceil_div(M, tile_m) * ceil_div(N, 64),)
    with _fp8_triton_device_context(A):
        _kernel[grid](A, B, As, Bs, C, M, N, K, block_n, block_k, tile_m, 64, tile_k)


@triton.jit(do_not_specialize=["M"])
def _kernel(
    a_ptr,
    b_ptr,
    as_ptr,
    bs_ptr,
    c_ptr,
    M,
    N,
    K,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
):
    STEPS: tl.constexpr = (BLOCK_K + TILE_K - 1) // TILE_K
    i, j = tile_position(tl.program_id(0), tl.cdiv(M, TILE_M), tl.cdiv(N, TILE_N), 8)
    m = i.to(tl.int64) * TILE_M + tl.arange(0, TILE_M)
    n = j.to(tl.int64) * TILE_N + tl.arange(0, TILE_N)
    blocks = tl.cdiv(K, BLOCK_K)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(blocks * STEPS):
        block = step // STEPS
        within = step % STEPS * TILE_K + tl.arange(0, TILE_K)[None, :]
        k = block * BLOCK_K + within
        inside = (within < BLOCK_K) & (k < K)
        a = tl.load(a_ptr + (m % M)[:, None] * K + k, mask=inside, other=0.0)
        b = tl.load(b_ptr + (n % N)[:, None] * K + k, mask=inside, other=0.0)
        a_scale = tl.load(as_ptr + m % M * blocks + block)
        b_scale = tl.load(bs_ptr + n % N // BLOCK_N * blocks + block)
        total += tl.dot(a, b.T) * a_scale[:, None] * b_scale[None, :]
    inside = (m < M)[:, None] & (n < N)[None, :]
    tl.store(c_ptr + m[:, None] * N + n[None, :], total.to(c_ptr.dtype.element_ty), mask=inside)
