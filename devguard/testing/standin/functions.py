"""Answers Python's questions about devices from labels, and turns its requests into labels."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, get_autocast_dtype, is_autocast_enabled  # tests mock these two in torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from devguard.testing import calls, frames, hooks
from devguard.testing.labels import (
    HOST,
    PINNED,
    UNDECIDED,
    device_of,
    index_of,
    label_of,
    set_label,
    storage_of,
    tensors_in,
)
from devguard.testing.standin import current, overrides, placement, shortcut

_PROPERTIES = vars(Tensor.__base__)
_GETTERS: dict[Any, Callable[[torch.device], object]] = {
    _PROPERTIES["device"].__get__: lambda device: device,
    _PROPERTIES["is_cuda"].__get__: lambda device: device.type == "cuda",
    _PROPERTIES["is_cpu"].__get__: lambda device: device.type == "cpu",
    Tensor.get_device: lambda device: HOST if device.index is None else device.index,
}
# Methods whose Python binding selects the tensor's device, for any kernel that they lead to.
_GUARDED = frozenset(
    _PROPERTIES[name]
    for name in ("__getitem__", "__setitem__", "__invert__", "contiguous", "copy_", "nonzero")
)
_PINS = (Tensor.pin_memory, torch.ops.aten.pin_memory, torch.ops.aten._pin_memory)
_SET_ITEM = _PROPERTIES["__setitem__"]
_ATTENTION = torch.nn.functional.scaled_dot_product_attention
_MAY_RETURN_THEIR_INPUT = (calls.TO, torch.as_tensor, torch.asarray)
# These move their parts to `device=`, which by default is that of the values.
_MAKE_SPARSE = frozenset(
    getattr(torch, f"sparse_{layout}_tensor")
    for layout in ("coo", "csr", "csc", "bsr", "bsc", "compressed")
)
_function_modes = hooks.FUNCTION_MODE_COUNT.value
_push, _pop = hooks.PUSH_FUNCTION_MODE.value, hooks.POP_FUNCTION_MODE.value


class _Move(torch.autograd.Function):
    """A copy to another device, whose gradient is copied back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, index: int) -> Tensor:
        with hooks.NO_FUNCTION_MODES():
            ctx.source, ctx.real_source = index_of(tensor), tensor.device
        return _copy(tensor, placement.real_device(index), index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _copy(gradient, ctx.real_source, ctx.source), None


def _copy(tensor: Tensor, real_device: torch.device, index: int) -> Tensor:
    with hooks.NO_FUNCTION_MODES(), placement.request(HOST):
        return _label_all(tensor.to(real_device, copy=True), index)


def _label_all(tensor: Any, index: int) -> Tensor:
    if hasattr(type(tensor), "__tensor_flatten__"):  # a subclass that wraps other tensors
        for inner in tensors_in([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]):
            _label_all(inner, index)
    return set_label(tensor, index)


class _PythonCalls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not placement.memory or calls.is_about_layout(func, types):
            return func(*args, **kwargs)
        if placement.tracing_on() is not None:
            if sys._getframe(1).f_code.co_filename.startswith(frames.TORCH):
                return _call_for_a_tracer(func, args, kwargs)
        elif calls.is_for_a_subclass(types):
            return NotImplemented  # it then runs with this mode still on, and calls back
        if func in _GETTERS:
            return _GETTERS[func](_apparent_device(args[0]))
        if calls.only_names_a_device(func):
            if args and isinstance(args[0], int):
                args = (calls.as_device(args[0]), *args[1:])
            return func(*args, **kwargs)
        if placement.is_simulated():
            return _call_without_a_gpu(func, args, kwargs)
        return _call(func, args, kwargs)


def _apparent_device(tensor: Tensor) -> torch.device:
    if tensor.is_meta:  # a fake tensor shares its storage, and so its label, with such a one
        return tensor.device
    device, index = device_of(tensor), placement.tracing_on()
    if index is not None and device == placement.memory[0]:
        is_known = label_of(tensor) not in (None, UNDECIDED)
        return device if is_known else torch.device("cuda", index)
    return device


def _call_for_a_tracer(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(func, hooks.OPERATOR.value) and func.namespace not in ("aten", "prim", "prims"):
        with observed():  # for the operator's fake kernel, which is the user's code
            return hooks.CALL_UNSEEN(func._handle, *args, **kwargs)
    return func(*args, **kwargs)


def _call_without_a_gpu(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func in _PINS:
        return set_label(args[0].clone(), PINNED)
    if func is Tensor.is_pinned:
        return label_of(args[0]) == PINNED
    if kwargs.get("pin_memory"):
        return set_label(_call(func, args, {**kwargs, "pin_memory": False}), PINNED)
    if func is _SET_ITEM and (gpus := _gpus_in(args[:1])):
        args = (args[0], _indices_on(gpus[0], args[1]), *args[2:])
    is_cast = is_autocast_enabled("cuda")
    if not (is_cast or func is _ATTENTION) or not _gpus_in(args):
        return _call(func, args, kwargs)
    # torch picks both the autocast rules and the kind of attention by the real device.
    with ExitStack() as stack:
        if is_cast:
            dtype = get_autocast_dtype("cuda")
            stack.enter_context(torch.autocast("cpu", dtype, cache_enabled=False))
        if func is _ATTENTION:
            stack.enter_context(sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]))
        return _call(func, args, kwargs)


def _indices_on(index: int, key: Any) -> Any:
    """torch moves host indices to the tensor's GPU before it makes `x[key] = 0` a fill."""
    if type(key) is tuple:
        return tuple(_indices_on(index, part) for part in key)
    if isinstance(key, Tensor) and key.dim() and index_of(key) == HOST:
        return _copy(key, placement.real_device(index), index)
    return key


def _gpus_in(args: tuple[Any, ...]) -> list[int]:
    return placement.gpus_among(map(label_of, tensors_in(args)))


def _call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func in _MAKE_SPARSE:
        args, kwargs = _with_parts_moved(args, kwargs)
    if calls.may_ask_for_a_device(func, kwargs):
        func, args, kwargs = calls.with_device_keyword(func, args, kwargs)
        if kwargs.get("device") is not None and kwargs["device"].type in ("cpu", "cuda"):
            return _call_for_device(func, args, kwargs)
    if (result := shortcut.call(func, args, kwargs)) is not shortcut.DECLINED:
        return result
    if func in _GUARDED and overrides.any_for_aten():
        with current.guard_like_torchs(args[0]):
            result = func(*args, **kwargs)
    else:
        result = func(*args, **kwargs)
    if isinstance(result, Tensor):
        _settle(result, args)
    elif isinstance(result, tuple) and result and isinstance(result[0], Tensor):
        for tensor in tensors_in(result):
            _settle(tensor, args)
    return result


def _with_parts_moved(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    parts, device = tensors_in((args, kwargs)), kwargs.get("device")
    if not parts:
        return args, kwargs
    device = device_of(parts[-1]) if device is None else calls.as_device(device)
    if device.type not in ("cpu", "cuda"):
        return args, kwargs
    index = HOST if device.type == "cpu" else current.index_for(device)
    return hooks.MAP_TENSORS(Tensor, lambda part: _moved(part, index), (args, kwargs))


def _moved(tensor: Tensor, index: int) -> Tensor:
    moved: Tensor = tensor if index_of(tensor) == index else _Move.apply(tensor, index)
    return moved


def _settle(result: Tensor, args: tuple[Any, ...]) -> None:
    """Place a result that no operator did: `new_tensor` and `deepcopy` call none on their input."""
    label = label_of(result)
    if label not in (None, UNDECIDED):
        return
    inputs = [arg for arg in args if isinstance(arg, Tensor)]
    labels = [label_of(tensor) for tensor in inputs]
    if gpus := placement.gpus_among(labels):
        if all(storage_of(result) is not storage_of(tensor) for tensor in inputs):
            placement.adopt([result], gpus[0])
    elif label == UNDECIDED and UNDECIDED not in labels:
        set_label(result, HOST)


def _call_for_device(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    device = kwargs["device"]
    index = HOST if device.type == "cpu" else current.index_for(device)
    if index == HOST and isinstance(func, hooks.OPERATOR.value) and not tensors_in(args):
        return func(*args, **kwargs)  # a traced graph's "cpu" may have been a simulated GPU
    kwargs["device"] = placement.real_device(index)
    if func in _MAY_RETURN_THEIR_INPUT and args and isinstance(args[0], Tensor):
        return func(_moved(args[0], index), *args[1:], **kwargs)
    if (result := shortcut.call(func, args, kwargs)) is shortcut.DECLINED:
        with placement.request(index):
            result = func(*args, **kwargs)
    for tensor in tensors_in(result):
        set_label(tensor, index)
    return result


def pass_on(func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`func(*args, **kwargs)` for a mode above this one, less torch's slow way between modes."""
    if not calls.are_plain(types) or placement.tracing_on() is not None or not _function_modes():
        return func(*args, **kwargs)
    mode = _pop()
    try:
        return mode.__torch_function__(func, types, args, kwargs)
    finally:
        _push(mode)


def is_on() -> bool:
    """torch takes a mode off the stack while it handles a call."""
    return any(isinstance(mode, _PythonCalls) for mode in hooks.FUNCTION_MODES())


@contextmanager
def observed() -> Iterator[None]:
    with nullcontext() if is_on() else _PythonCalls():
        yield
