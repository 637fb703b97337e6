"""Checks a layer's arguments and chooses its kernels, once for each combination of shapes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from devguard.fp8 import matmul
from devguard.fp8.arguments import (
    ANY,
    OUTPUT_DTYPES,
    SCALE_DTYPES,
    WEIGHT_DTYPES,
    check_same_device,
    check_tensor,
)
from devguard.fp8.gpu import describe
from devguard.fp8.launch import REMEMBERED, dense, dense_scales
from devguard.fp8.layer import dequantized, fused, prepare
from devguard.fp8.layer.scales import Blocks, find_blocks, is_transposed
from devguard.fp8.matmul.problem import Problem
from devguard.fp8.tracing import opaque

# Takes x, the weight, its scales, a bias or None, and offsets or None.
Layer = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None], Tensor]

# `find_tile` holds all offsets in registers.
_MOST_EXPERTS = 4096
# The lengths of a run of x for which quantising it pays, and fits in registers.
_RUNS = range(16, 4096 + 1)

_layers: dict[tuple[object, ...], Layer] = {}


def _allocate(x: Tensor, weight: Tensor, *rest: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], *weight.shape[-2:-1])


@opaque(_allocate)
def layer_forward(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    block_size: Sequence[int] | None,
) -> Tensor:
    # Everything that `_plan` looks at. Checking it again would take as long as the launch.
    key = (
        *(x.shape, x.dtype, x.device),
        *(weight.shape, weight.stride(), weight.dtype, weight.device),
        *(scales.shape, scales.stride(), scales.dtype, scales.device),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
        None if offsets is None else (offsets.shape, offsets.dtype, offsets.device),
        block_size and tuple(block_size),
    )
    layer = _layers.get(key)
    if layer is None:
        if len(_layers) >= REMEMBERED:
            _layers.clear()
        blocks = _check(x, weight, scales, bias, offsets, block_size)
        layer = _layers[key] = _plan(x, weight, scales, bias, blocks)
    return layer(x, weight, scales, bias, offsets)


def _check(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    block_size: Sequence[int] | None,
) -> Blocks:
    grouped = offsets is not None
    name, scales_name = ("weights", "weight_scales") if grouped else ("weight", "weight_scale")
    check_tensor("x", x, OUTPUT_DTYPES, dims=2 if grouped else None)
    check_tensor(name, weight, WEIGHT_DTYPES, dims=3 if grouped else 2)
    check_tensor(scales_name, scales, SCALE_DTYPES, dims=ANY)
    check_same_device("x", x, **{name: weight, scales_name: scales})
    if weight.shape[-1] != x.shape[-1]:
        raise ValueError(
            f"{name} must have {x.shape[-1]} columns, as x has, not {weight.shape[-1]}"
        )
    if bias is not None:
        check_tensor("bias", bias, OUTPUT_DTYPES, dims=1)
        check_same_device("x", x, bias=bias)
        if len(bias) != len(weight):
            raise ValueError(
                f"bias must have {len(weight)} values, as weight has rows, not {len(bias)}"
            )
    if offsets is not None:
        check_tensor("offsets", offsets, (torch.int32,), dims=1)
        check_same_device("x", x, offsets=offsets)
        if len(offsets) != len(weight):
            raise ValueError(
                f"offsets must have {len(weight)} values, each expert's end row, not {len(offsets)}"
            )
        if len(weight) > _MOST_EXPERTS:
            raise ValueError(
                f"weights must hold at most {_MOST_EXPERTS} experts, not {len(weight)}"
            )
    return find_blocks(scales_name, scales, weight, block_size)


def _plan(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, blocks: Blocks) -> Layer:
    gpu = describe(x.device)
    *stack, N, K = weight.shape
    by_row = blocks.k >= K
    run = 128 if by_row else blocks.k
    empty = 0 in (x.numel(), weight.numel())
    if gpu is None or not gpu.fp8 or is_transposed(weight) or run not in _RUNS or empty:
        return _dequantizing(blocks)

    problem = Problem(x.numel() // K, N, K, blocks.n, run, by_row, sum(stack), prepared=True)
    if tiling := fused.choose(problem, gpu):
        fill = fused.plan(problem, gpu, tiling)
    else:
        fill = prepare.plan(problem, gpu, matmul.plan_kernel(problem, gpu))
    shape = (*x.shape[:-1], N)

    def layer(
        x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, offsets: Tensor | None
    ) -> Tensor:
        y = x.new_empty(*shape)
        bias = None if bias is None else dense(bias)
        offsets = None if offsets is None else dense(offsets)
        fill(y, dense(x), dense(weight), dense_scales(scales), bias, offsets)
        return y

    return layer


def _dequantizing(blocks: Blocks) -> Layer:
    def layer(
        x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, offsets: Tensor | None
    ) -> Tensor:
        grid = blocks.grid(scales, weight)
        return dequantized.product(x, weight, grid, blocks.n, blocks.k, bias, offsets)

    return layer
