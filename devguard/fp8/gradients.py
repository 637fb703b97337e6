"""Makes a backward through quantised activations raise, where it would lose a gradient."""

from typing import Any

import torch

from devguard.fp8.tracing import opaque


def without_gradient(result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
    """`result`, which was just computed from `sources`. A backward that reaches it raises."""
    if torch.is_grad_enabled():
        for source in sources:
            if source.requires_grad:
                return _Refusal.apply(source, [result])  # type: ignore[no-any-return]
    return result


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, result: list[torch.Tensor]) -> torch.Tensor:
        ctx.shape, ctx.dtype = source.shape, source.dtype
        # Autograd forbids writing in place to an argument that is returned as it came, so the
        # result comes in a list. Compiled, it would count as one still.
        return result[0].clone() if torch.compiler.is_compiling() else result[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _refuse_gradient(gradient, ctx.shape, ctx.dtype), None


def _fake(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return gradient.new_empty(shape, dtype=dtype)


# An operator, because torch.compile traces a backward even if nobody will run it.
@opaque(_fake)
def _refuse_gradient(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    raise RuntimeError(
        "No gradient flows through act_quant or through what is computed from its results. "
        "Call devguard.fp8.fp8_linear, which has one, or detach the tensor before quantising it"
    )
