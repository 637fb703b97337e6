"""`--devguard-dry`: simulated devices on which no kernel's body runs.

Nor do torch's operators on large floating-point tensors. Tests spend most of their time and
memory on those, for reference results that nothing here compares. Shapes, indices and small
tensors stay right, since they decide which kernels are launched.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from devguard.testing import hooks
from devguard.testing.interpreter import launch
from devguard.testing.labels import tensors_in
from devguard.testing.standin import cuda_only, tensors

aten = torch.ops.aten

_LARGE = 1 << 18  # elements
_ALLOCATORS = frozenset(
    {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
)
_META = torch.device("meta")


def install(patches: hooks.Patches) -> None:
    patches.set(launch, "interpret", lambda source, grid, args: None)
    patches.set(tensors, "run_on_gpu", _run_or_skip)
    patches.set(torch.cuda, "CUDAGraph", _Graph)
    patches.set(torch.cuda, "graph", _capture)
    patches.set(torch.cuda, "graph_pool_handle", lambda: (0, 0))


class _Graph:
    """Its launches are judged as they are captured, and a replay would only run their bodies."""

    def _nothing(self, *args: object, **options: object) -> None:
        pass

    __init__ = capture_begin = capture_end = instantiate = replay = reset = pool = _nothing


def _capture(graph: _Graph, pool: object = None, stream: Any = None, *_: Any, **__: Any) -> Any:
    return torch.cuda.stream(stream)


def _run_or_skip(operator: Any, *args: Any, **kwargs: Any) -> Any:
    is_allocator = operator.overloadpacket in _ALLOCATORS
    if not operator.is_view and _is_large(args) and torch.Tag.inplace_view not in operator.tags:
        if operator._schema.is_mutable:
            if operator.overloadpacket.__name__.endswith("_") and _is_numbers(args[0]):
                return args[0]
        elif shapes := _shapes(operator, args, kwargs):
            made = tensors_in(shapes)
            is_about_numbers = any(map(_is_numbers, made + tensors_in(args)))
            is_indices = not all(_is_numbers(each) or each.dtype is torch.bool for each in made)
            if is_allocator or (made and is_about_numbers and not is_indices):
                return hooks.MAP_TENSORS(Tensor, _zeros_like, shapes[0])
    result = cuda_only.run(operator, *args, **kwargs)
    if is_allocator and result.layout == torch.strided:
        # What a skipped kernel leaves unwritten may be used as an index or a size.
        result.zero_()
    return result


def _is_large(args: tuple[Any, ...]) -> bool:
    for value in args:
        if isinstance(value, Tensor):
            if value.numel() >= _LARGE:
                return True
        elif type(value) is list and value:
            is_size = all(type(item) is int for item in value)
            if math.prod(value) >= _LARGE if is_size else _is_large(tuple(value)):
                return True
    return False


def _is_numbers(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _shapes(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any] | None:
    """The result on the meta device, or None if it depends on the values or is an error."""

    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)

    try:
        args, kwargs = hooks.MAP_TENSORS(Tensor, on_meta, (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = _META
        return (operator(*args, **kwargs),)
    except Exception:
        return None


def _zeros_like(shape: Tensor) -> Tensor:
    # numpy's zeros take no memory or time until they are written.
    memory = torch.from_numpy(np.zeros(shape.untyped_storage().nbytes(), np.uint8))
    tensor = torch.empty(0, dtype=shape.dtype, device="cpu")
    return tensor.set_(memory.untyped_storage(), 0, shape.shape, shape.stride())
