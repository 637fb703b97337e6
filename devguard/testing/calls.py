"""Rewrites the many ways to ask torch for a device into one: a `device=` keyword."""

from typing import Any

import torch
from torch import Tensor

from devguard.testing import hooks
from devguard.testing.labels import device_of

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]


def as_device(value: torch.device | str | int) -> torch.device:
    # A build without CUDA does not know what kind of device a bare index means.
    return torch.device("cuda", value) if isinstance(value, int) else torch.device(value)


def only_names_a_device(func: Any) -> bool:
    return func is torch.device or func is hooks.PARSE_TO.value


def with_device_keyword(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Call:
    """The same call, with a `torch.device` as `kwargs["device"]` if it asks for a device."""
    kwargs = dict(kwargs or {})
    if func is Tensor.cpu:
        func, kwargs["device"] = Tensor.to, "cpu"
    elif func is Tensor.cuda:
        kwargs.update(zip(("device", "non_blocking"), args[1:], strict=False))
        func, args = Tensor.to, args[:1]
        if kwargs.get("device") is None:
            kwargs["device"] = "cuda"
    elif func in (Tensor.to, Tensor.type_as) and len(args) > 1:
        target, *rest = args[1:]
        if isinstance(target, Tensor):
            rest.insert(0, target.dtype)
            target = device_of(target)
        if not isinstance(target, torch.dtype):
            kwargs.update(zip(("dtype", "non_blocking", "copy"), rest, strict=False), device=target)
            func, args = Tensor.to, args[:1]
    elif kwargs.get("device") is None and hooks.DEFAULT_DEVICE.value and func in hooks.FACTORIES():
        kwargs["device"] = hooks.DEFAULT_DEVICE.value
    if kwargs.get("device") is not None:
        kwargs["device"] = as_device(kwargs["device"])
    return func, args, kwargs
