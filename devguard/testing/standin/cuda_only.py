"""Operators, collectives and profiler calls that only GPUs have, written for simulated ones."""

import functools
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from devguard.testing import hooks
from devguard.testing.standin import placement

aten = torch.ops.aten
_GATHER = torch.ops.c10d._allgather_base_.default


def install(patches: hooks.Patches) -> None:
    patches.replace(hooks.NVTX, _nvtx())
    # Else `nn.LSTM(...).cuda()` asks cuDNN to lay out its weights.
    patches.set(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
    patches.wrap(hooks.NEW_PROCESS_GROUP, _gloo_for_nccl)


def run(operator: Any, *args: Any, **kwargs: Any) -> Any:
    if operator in _SUBSTITUTES and placement.is_simulated():
        operator = _SUBSTITUTES[operator]
    return operator(*args, **kwargs)


def _widened(
    product: Callable[..., Tensor], *args: Any, out: Tensor | None = None, **scales: Any
) -> Tensor:
    """A product with `out_dtype`, which is its last positional argument."""
    *operands, dtype = args
    result = product(*(operand.float() for operand in operands), **scales).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _gloo_for_nccl(
    original: Callable[..., Any],
    size: int,
    rank: int,
    ranks: Any,
    backend: str,
    *rest: Any,
    **options: Any,
) -> Any:
    """With no GPU, making an NCCL group can abort the process. It is also the default's choice."""
    if "nccl" in backend or backend == torch.distributed.Backend.UNDEFINED:
        backend = "gloo"
        options.update(backend_options=None, device_id=None)
    return original(size, rank, ranks, backend, *rest, **options)


def _gather_flat(output: Tensor, tensor: Tensor, *rest: Any, **options: Any) -> Any:
    """NCCL fills an output of any shape, and gloo only a concatenation."""
    return _GATHER(output.view(-1), tensor.reshape(-1), *rest, **options)


def _nvtx() -> SimpleNamespace:
    ranges: list[str] = []
    ids = itertools.count(1)

    def push(name: str) -> int:
        ranges.append(name)
        return len(ranges) - 1

    def pop() -> int:
        if not ranges:
            return -1
        ranges.pop()
        return len(ranges)

    return SimpleNamespace(
        rangePushA=push,
        rangePop=pop,
        rangeStartA=lambda name: next(ids),
        rangeEnd=lambda identifier: None,
        markA=lambda name: None,
    )


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    overload: functools.partial(_widened, packet)
    for packet in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
    for overload in (packet.dtype, packet.dtype_out)
}
_SUBSTITUTES[_GATHER] = _gather_flat
