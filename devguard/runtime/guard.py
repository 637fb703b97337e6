"""Makes a tensor's device current for the length of a block or a call."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
from torch import _C, Tensor, cuda
from torch.compiler import is_dynamo_compiling

P = ParamSpec("P")
R = TypeVar("R")

_STAY = nullcontext()
# A set lookup costs a fraction of reading `device.type`. Indices are 8-bit and signed.
_CUDA_DEVICES = frozenset(torch.device("cuda", index) for index in range(128))


class HasDevice(Protocol):
    @property
    def device(self) -> torch.device: ...


def device_context(tensor_or_device: HasDevice | torch.device | str) -> AbstractContextManager[Any]:
    """Make the argument's GPU current inside a `with`, and restore the earlier one after it.

    Where there is nothing to switch (one GPU, a CPU or meta tensor, or the device is already
    current) the result is a `contextlib.nullcontext`.
    """
    if not is_dynamo_compiling():
        # The usual case, a device that is already current, with as few calls as possible.
        index = -1
        if isinstance(tensor_or_device, Tensor):
            index = tensor_or_device.get_device()
        elif isinstance(tensor_or_device, torch.device) and tensor_or_device in _CUDA_DEVICES:
            index = tensor_or_device.index
        if index >= 0 and cuda._initialized and index == _C._cuda_getDevice():
            return _STAY
    return _switch_to(getattr(tensor_or_device, "device", tensor_or_device))


def _switch_to(device: Any) -> AbstractContextManager[Any]:
    if isinstance(device, str):
        device = torch.device(device)
    elif not hasattr(device, "type"):
        raise TypeError(f"device_context needs a tensor or a device, not {type(device).__name__}")
    # ROCm's GPUs are "cuda" too. A device without an index means the current one.
    if device.type not in ("cuda", "xpu") or device.index is None:
        return _STAY
    backend = getattr(torch, device.type)
    # A graph may run later under another current device, and `device_count` would break it.
    if not is_dynamo_compiling() and (
        backend.device_count() < 2 or backend.current_device() == device.index
    ):
        return _STAY
    # Unlike a pair of `set_device` calls, this creates no context on the device it returns to.
    switch: AbstractContextManager[Any] = backend.device(device)
    return switch


def guarded(function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` inside the `device_context` of its first tensor argument."""
    suspends = (
        inspect.isgeneratorfunction,
        inspect.iscoroutinefunction,
        inspect.isasyncgenfunction,
    )
    if any(test(function) for test in suspends):
        raise TypeError(
            "@guarded cannot hold a device across `yield` or `await`: "
            "put `with device_context(...)` round the launch instead"
        )
    parameters = tuple(inspect.signature(function).parameters)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        tensor = _first_tensor(args, kwargs, parameters)
        with _STAY if tensor is None else device_context(tensor):
            return function(*args, **kwargs)

    return wrapper


def _first_tensor(
    args: tuple[object, ...], kwargs: dict[str, object], parameters: tuple[str, ...]
) -> Tensor | None:
    for value in args:
        if isinstance(value, Tensor):
            return value
    # Declared order first, so that the order of keywords in a call does not matter.
    for name in (*parameters, *kwargs):
        value = kwargs.get(name)
        if isinstance(value, Tensor):
            return value
    return None
