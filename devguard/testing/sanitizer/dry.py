"""`--devguard-dry`: simulated devices on which no kernel's body runs.

Nor do torch's operators on large floating-point tensors. Tests spend most of their time and
memory on those, for reference results that nothing here compares. Shapes, indices and small
tensors stay right, since they decide which kernels are launched.
"""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from devguard.testing import hooks
from devguard.testing.interpreter import launch
from devguard.testing.labels import storage_of, tensors_in, unobserved
from devguard.testing.standin import cuda_only, tensors

aten = torch.ops.aten

_LARGE = 1 << 18  # elements
_ALLOCATORS = frozenset(
    {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
)
_ITEM = aten._local_scalar_dense.default
_META = torch.device("meta")


class _Counts:
    """An integer that a skipped kernel was to write reads as 1: code launches nothing for 0."""

    _MOST_GUESSES = 32  # in one test, so that a loop that waits for 0 ends

    def __init__(self) -> None:
        # The integer tensors from `empty`, each with whether a kernel has been given it.
        self._blanks: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._guesses = 0

    def begin_test(self) -> None:
        self._guesses = 0

    def allocated(self, tensor: Tensor) -> None:
        if not _is_numbers(tensor) and tensor.dtype is not torch.bool:
            self._blanks[storage_of(tensor)] = False

    def skip_kernel(self, source: object, grid: object, args: tuple[Any, ...]) -> None:
        for storage in map(storage_of, tensors_in(args) if self._blanks else ()):
            if storage in self._blanks:
                self._blanks[storage] = True

    def guess(self, tensor: Tensor) -> bool:
        storage = storage_of(tensor)
        if storage is None or not self._blanks.get(storage):
            return False
        with unobserved():  # torch's operators may have filled it
            if torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).any():
                return False
        self._guesses += 1
        return self._guesses <= self._MOST_GUESSES


counts = _Counts()


def install(patches: hooks.Patches) -> None:
    patches.set(launch, "interpret", counts.skip_kernel)
    patches.set(tensors, "run_on_gpu", _run_or_skip)
    patches.set(torch.testing, "assert_close", _unless_large(torch.testing.assert_close))
    patches.set(torch.cuda, "CUDAGraph", _Graph)
    patches.set(torch.cuda, "graph", _capture)
    patches.set(torch.cuda, "graph_pool_handle", lambda: (0, 0))


def _unless_large(compare: Callable[..., None]) -> Callable[..., None]:
    """Describing a mismatch that nobody will read takes many times the tensors' memory."""

    @functools.wraps(compare)
    def assert_close(*args: Any, **kwargs: Any) -> None:
        if not _is_large(tuple(tensors_in((args, kwargs)))):
            compare(*args, **kwargs)

    return assert_close


class _Graph:
    """Its launches are judged as they are captured, and a replay would only run their bodies."""

    def _nothing(self, *args: object, **options: object) -> None:
        pass

    __init__ = capture_begin = capture_end = instantiate = replay = reset = pool = _nothing


def _capture(graph: _Graph, pool: object = None, stream: Any = None, *_: Any, **__: Any) -> Any:
    return torch.cuda.stream(stream)


def _run_or_skip(operator: Any, *args: Any, **kwargs: Any) -> Any:
    if operator is _ITEM and counts.guess(args[0]):
        return 1
    is_allocator = operator.overloadpacket in _ALLOCATORS
    if not operator.is_view and _is_large(args) and torch.Tag.inplace_view not in operator.tags:
        if operator._schema.is_mutable:
            if operator.overloadpacket.__name__.endswith("_") and _is_numbers(args[0]):
                return args[0]
            if _only_fills_out(operator, args, kwargs):
                return kwargs["out"]
        elif shapes := _shapes(operator, args, kwargs):
            made = tensors_in(shapes)
            is_about_numbers = any(map(_is_numbers, made + tensors_in(args)))
            is_indices = not all(_is_numbers(each) or each.dtype is torch.bool for each in made)
            if is_allocator or (made and is_about_numbers and not is_indices):
                return hooks.MAP_TENSORS(Tensor, _zeros_like, shapes[0])
    try:
        result = cuda_only.run(operator, *args, **kwargs)
    except NotImplementedError:  # torch has it for GPUs alone
        shapes = None if operator._schema.is_mutable else _shapes(operator, args, kwargs)
        if shapes is None:
            raise
        return hooks.MAP_TENSORS(Tensor, _zeros_like, shapes[0])
    if is_allocator and result.layout == torch.strided:
        # What a skipped kernel leaves unwritten may be used as an index or a size.
        counts.allocated(result.zero_())
    return result


def _only_fills_out(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether it would write numbers into `out=`, and leave that tensor's shape as it is."""
    shapes = _shapes(operator, args, kwargs) if _is_numbers(kwargs.get("out")) else None
    if shapes is None or not isinstance(shapes[0], Tensor):
        return False
    return bool(shapes[0].shape == kwargs["out"].shape)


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
    """The result on the meta device, or None if it is sparse, an error, or up to the values."""

    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)

    try:
        args, kwargs = hooks.MAP_TENSORS(Tensor, on_meta, (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = _META
        result = operator(*args, **kwargs)
    except Exception:
        return None
    return (result,) if all(each.layout == torch.strided for each in tensors_in(result)) else None


def _zeros_like(shape: Tensor) -> Tensor:
    size = shape.untyped_storage().nbytes()
    if size < _LARGE:
        memory = torch.zeros(size, dtype=torch.uint8, device="cpu")
    else:  # numpy's zeros take no memory or time until they are written, but cannot grow
        memory = torch.from_numpy(np.zeros(size, np.uint8))
    tensor = torch.empty(0, dtype=shape.dtype, device="cpu")
    return tensor.set_(memory.untyped_storage(), 0, shape.shape, shape.stride())
