"""Linear layers with FP8 weights, dense and mixture-of-experts, and their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from devguard.fp8.arguments import check_block_pair, check_is_tensor
from devguard.fp8.layer import dequantized
from devguard.fp8.layer.forward import layer_forward
from devguard.fp8.layer.scales import find_blocks
from devguard.fp8.tracing import opaque


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    block_size: Sequence[int] | None = None,
) -> Tensor:
    """`x[..., K]` times the FP8 `weight[N, K]` transposed, plus `bias`, in x's dtype.

    `weight_scale` has one value for each block, for each row, or for the whole weight. Blocks are
    128 x 128 unless `block_size` says otherwise. Gradients reach `x` and `bias` only.
    """
    check_is_tensor("x", x)
    check_is_tensor("weight", weight)
    check_is_tensor("weight_scale", weight_scale)
    if bias is not None:
        check_is_tensor("bias", bias)
    return _layer(x, weight, weight_scale, bias, None, block_size)


def fp8_grouped_linear(
    x: Tensor,
    weights: Tensor,
    weight_scales: Tensor,
    offsets: Tensor,
    *,
    block_size: Sequence[int] | None = None,
) -> Tensor:
    """`fp8_linear` of each group of rows of `x[M, K]` with its expert in `weights[E, N, K]`.

    The int32 `offsets[E]` holds the row at which each group ends, and is read on the device only.
    Rows after the last group give zeros.
    """
    check_is_tensor("x", x)
    check_is_tensor("weights", weights)
    check_is_tensor("weight_scales", weight_scales)
    check_is_tensor("offsets", offsets)
    return _layer(x, weights, weight_scales, None, offsets, block_size)


def _layer(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    block_size: Sequence[int] | None,
) -> Tensor:
    if block_size is None:  # Unsloth marks the tensors instead
        block_size = getattr(weight, "block_size", None) or getattr(scales, "block_size", None)
    if block_size is not None:
        block_size = check_block_pair("block_size", block_size)
    trains = x.requires_grad or (bias is not None and bias.requires_grad)
    if trains and torch.is_grad_enabled() and _gradients_fit(x, weight, bias):
        y: Tensor = _Layer.apply(x, weight, scales, bias, offsets, block_size)
        return y
    return layer_forward(x, weight, scales, bias, offsets, block_size)


def _gradients_fit(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """If not, torch.compile would fail on the backward before the forward could name the cause."""
    return (
        weight.ndim > 1
        and x.shape[-1:] == weight.shape[-1:]
        and (bias is None or bias.shape == weight.shape[-2:-1])
    )


class _Layer(torch.autograd.Function):
    """The gradient is that of the layer with its weight dequantised and `x` left as it is."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        offsets: Tensor | None,
        block_size: Sequence[int] | None,
    ) -> Tensor:
        ctx.save_for_backward(weight, scales, offsets)
        ctx.block_size, ctx.bias_dtype = block_size, None if bias is None else bias.dtype
        return layer_forward(x, weight, scales, bias, offsets, block_size)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        for_x = for_bias = None
        if ctx.needs_input_grad[0]:
            weight, scales, offsets = ctx.saved_tensors
            for_x = _layer_backward(gradient, weight, scales, offsets, ctx.block_size)
        if ctx.needs_input_grad[3]:
            rows = gradient.unsqueeze(0).flatten(end_dim=-2)
            for_bias = rows.sum(0, dtype=torch.float32).to(ctx.bias_dtype)
        return for_x, None, None, for_bias, None, None


def _allocate_gradient(gradient: Tensor, weight: Tensor, *rest: object) -> Tensor:
    return gradient.new_empty(*gradient.shape[:-1], weight.shape[-1])


@opaque(_allocate_gradient)
def _layer_backward(
    gradient: Tensor,
    weight: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    block_size: Sequence[int] | None,
) -> Tensor:
    blocks = find_blocks("weight_scale", scales, weight, block_size)
    grid = blocks.grid(scales, weight)
    return dequantized.product(gradient, weight.mT, grid.mT, blocks.k, blocks.n, offsets=offsets)
