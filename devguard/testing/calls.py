"""Rewrites the many ways to ask torch for a device into one: a `device=` keyword."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from devguard.testing import hooks
from devguard.testing.labels import device_of

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]

# The methods themselves, since libraries replace `Tensor.to` with wrappers that call them.
TO, _CPU, _CUDA, _TYPE_AS = (vars(Tensor.__base__)[n] for n in ("to", "cpu", "cuda", "type_as"))
_MOVES = frozenset({TO, _CPU, _CUDA, _TYPE_AS})
_USUAL_HANDLER = vars(Tensor)["__torch_function__"].__func__
# Most calls are these questions, whose answers do not depend on the device.
_MEMBERS = vars(Tensor.__base__)
_ABOUT_LAYOUT = frozenset(
    [_MEMBERS[name].__get__ for name in ("shape", "dtype", "ndim", "requires_grad")]
    + [_MEMBERS[name] for name in ("size", "stride", "dim", "numel", "data_ptr", "is_contiguous")]
)
_PLAIN = ((), (Tensor,))
_PARSE_TO = hooks.PARSE_TO.value


def are_plain(types: tuple[Any, ...]) -> bool:
    return types in _PLAIN


def is_about_layout(func: Any, types: tuple[Any, ...]) -> bool:
    return func in _ABOUT_LAYOUT and types in _PLAIN


def is_for_a_subclass(types: tuple[Any, ...]) -> bool:
    """Whether an argument's class has code of its own that is yet to handle the call."""
    if types in _PLAIN:
        return False
    handlers = (getattr(kind.__torch_function__, "__func__", _USUAL_HANDLER) for kind in types)
    return any(each is not _USUAL_HANDLER for each in handlers) and hooks.SUBCLASSES_ARE_ASKED()


def may_ask_for_a_device(func: Any, kwargs: dict[str, Any] | None) -> bool:
    return func in _MOVES or "device" in (kwargs or ()) or bool(hooks.DEFAULT_DEVICE.value)


def install(patches: hooks.Patches) -> None:
    """These two take a device, and tell no function mode."""
    patches.set(torch, "range", _telling_modes(torch.range))
    patches.replace(hooks.MAKE_WRAPPER, staticmethod(_telling_modes(hooks.MAKE_WRAPPER.value)))


def _telling_modes(original: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if hooks.MODES_ARE_ASKED():
            return handle_torch_function(function, (), *args, **kwargs)
        return original(*args, **kwargs)

    return function


def as_device(value: torch.device | str | int) -> torch.device:
    # A build without CUDA does not know what kind of device a bare index means.
    return torch.device("cuda", value) if isinstance(value, int) else torch.device(value)


def only_names_a_device(func: Any) -> bool:
    return func is torch.device or func is _PARSE_TO


def with_device_keyword(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Call:
    """The same call, with a `torch.device` as `kwargs["device"]` if it asks for a device."""
    kwargs = dict(kwargs or {})
    if func is _CPU:
        func, kwargs["device"] = TO, "cpu"
    elif func is _CUDA:
        kwargs.update(zip(("device", "non_blocking"), args[1:], strict=False))
        func, args = TO, args[:1]
        if kwargs.get("device") is None:
            kwargs["device"] = "cuda"
    elif func in (TO, _TYPE_AS) and len(args) > 1:
        target, *rest = args[1:]
        if isinstance(target, Tensor):
            rest.insert(0, target.dtype)
            target = device_of(target)
        if not isinstance(target, torch.dtype):
            kwargs.update(zip(("dtype", "non_blocking", "copy"), rest, strict=False), device=target)
            func, args = TO, args[:1]
    elif kwargs.get("device") is None and hooks.DEFAULT_DEVICE.value and func in hooks.FACTORIES():
        kwargs["device"] = hooks.DEFAULT_DEVICE.value
    if kwargs.get("device") is not None:
        kwargs["device"] = as_device(kwargs["device"])
    return func, args, kwargs
