"""Makes a tensor's GPU current for the length of a block or a call.

This file is devguard's whole guard, and can be copied into a project as it is.
It needs Python 3.10 and torch 2.4, and torch 2.5 to be traced by `torch.compile`.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import CodeType, FunctionType
from typing import Any, TypeVar, cast

import torch

__all__ = ["device_context", "guarded"]
__devguard__ = "guard"  # how the linter knows a copy of this file

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Switch = AbstractContextManager[Any]

# Looked up once, since the usual call has about a microsecond to spend.
_C, _cuda, _Tensor = torch._C, torch.cuda, torch.Tensor
_is_tracing = torch.compiler.is_dynamo_compiling

_STAY = nullcontext()
# Unlike other subclasses of Tensor, these run no code of their own when asked.
_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.Size})
_NO_HOLDERS = _TENSORS | _SCALARS
_SEQUENCES = frozenset({list, tuple})
# A set lookup costs a fraction of reading `device.type`. Indices are 8-bit, signed.
_CUDA_DEVICES = frozenset(torch.device("cuda", index) for index in range(128))
# The backends whose device context Dynamo can trace. ROCm's GPUs are "cuda" too.
_TRACEABLE = ("cuda", "xpu") if torch.__version__ >= "2.13" else ("cuda",)


def device_context(
    tensor_or_device: object, static_device_count: bool = False
) -> AbstractContextManager[Any]:
    """Make the argument's GPU current inside a `with`, and restore the earlier one.

    Takes a tensor, anything else with a `.device`, a device, its name or its index.
    Where there is nothing to switch, the result is a `contextlib.nullcontext`.

    `static_device_count` changes nothing. Unsloth passes it to ask for a guard that
    does not break a compiled graph, and this one never does.
    """
    del static_device_count
    where: Any = tensor_or_device
    if not _is_tracing():
        # The usual case, a device that is already current, in few calls.
        index = None
        if isinstance(where, _Tensor):
            index = where.get_device() if where.is_cuda else None
        elif type(where) is int:
            index = where
        elif type(where) is torch.device and where in _CUDA_DEVICES:
            index = where.index
        if index is not None and _cuda._initialized and index == _C._cuda_getDevice():
            return _STAY
    if where is None:
        return _STAY
    if isinstance(where, _Tensor):
        switch = _switch_to(where.device, may_be_fake=True)
    else:
        switch = _switch_to(_as_device(where))
    return _STAY if switch is None else switch


def guarded(function: _Function) -> _Function:
    """Run `function` with the GPU of its first argument that is on one current.

    Tensors count first, also as items of a list or tuple. If none is on a GPU, a
    `torch.device` counts, or an object whose `.device` is one.
    """
    if _is_tracing():  # a nested function, defined in compiled code
        return cast("_Function", _wrap(function, ()))
    if (
        inspect.isgeneratorfunction(function)
        or inspect.iscoroutinefunction(function)
        or inspect.isasyncgenfunction(function)
    ):
        raise TypeError(
            "@guarded cannot hold a device across `yield` or `await`: "
            "put `with device_context(...)` round the launch instead"
        )
    inner = inspect.unwrap(function)
    inner = getattr(inner, "__func__", inner)
    if isinstance(inner, FunctionType):
        # Not `inspect.signature`, which evaluates annotations from Python 3.14 on.
        code = inner.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        wrapper = _adopt(_wrap(function, names), inner)
    else:
        wrapper = _wrap(function, tuple(inspect.signature(function).parameters))
    return cast("_Function", functools.update_wrapper(wrapper, function))


def _wrap(function: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
    context_for = _context_for_call

    # `_adopt` moves this to another module, so it must name no global or builtin.
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        context = context_for(args, kwargs, names)
        if context is None:
            return function(*args, **kwargs) if kwargs else function(*args)
        with context:
            return function(*args, **kwargs)

    return wrapper


def _adopt(wrapper: Callable[..., Any], owner: FunctionType) -> Callable[..., Any]:
    """Copy `wrapper`, with the globals of `owner` and a code object of its own.

    `custom_op` evaluates string annotations in a function's globals. Dynamo limits
    the compilations of each code object, and all wrappers would share one.
    """
    name = f"guarded_{owner.__module__}_{owner.__qualname__}".replace(".", "_")
    code = _copy_of(wrapper.__code__, name, owner.__code__)
    return FunctionType(code, owner.__globals__, closure=wrapper.__closure__)


@functools.lru_cache(maxsize=4096)
def _copy_of(code: CodeType, name: str, _owner: CodeType) -> CodeType:
    # One for each `def`: a nested one runs many times, and should be compiled once.
    return code.replace(co_name=name)


def _context_for_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], names: tuple[str, ...]
) -> _Switch | None:
    if _is_tracing():
        return _context_for_traced_call(_in_order(args, kwargs, names))
    # The usual call begins with a tensor, or a list of them, whose GPU is current.
    first: Any = args[0] if args else kwargs.get(names[0]) if names else None
    if type(first) in _SEQUENCES and first:
        first = first[0]
    if (
        type(first) in _TENSORS
        and first.is_cuda
        and _cuda._initialized
        and first.get_device() == _C._cuda_getDevice()
    ):
        return None
    found = _first_gpu_tensor(args) if args else None
    if found is None and kwargs:
        found = _first_gpu_tensor(map(kwargs.get, names))
        if found is None:
            found = _first_gpu_tensor(kwargs.values())
    if found is None:
        found = _first_gpu_holder(_in_order(args, kwargs, names) if kwargs else args)
        if found is None:
            return None
    if type(found) is int:
        if _cuda._initialized and found == _C._cuda_getDevice():
            return None
        found = torch.device("cuda", found)
    return _switch_to(found, may_be_fake=True)


def _in_order(
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    names: tuple[str, ...],
) -> list[Any]:
    """A call's arguments in the order of the signature, whatever that of the call."""
    declared = [kwargs[name] for name in names if name in kwargs]
    return [*args, *declared, *[kwargs[name] for name in kwargs if name not in names]]


def _first_gpu_tensor(values: Iterable[Any], nested: bool = False) -> Any:
    """Its device, or None. A bare index stands for CUDA's, being quicker to get."""
    for value in values:
        kind = type(value)
        if kind in _TENSORS:
            if value.is_cuda:
                return value.get_device()
            if not value.is_cpu and _backend_of(value.device):
                return value.device
        elif kind in _SCALARS:
            continue
        elif issubclass(kind, (list, tuple)):
            if not nested:
                # A subclass's own `__iter__` might do anything.
                base: Any = list if issubclass(kind, list) else tuple
                items = value if kind is base else base.__iter__(value)
                found = _first_gpu_tensor(items, nested=True)
                if found is not None:
                    return found
        elif type(kind) is type:  # Tensor has a metaclass, which slows `issubclass`
            continue
        elif issubclass(kind, _Tensor) and (found := _gpu_of(value)):
            return found
    return None


def _first_gpu_holder(values: Iterable[Any]) -> torch.device | None:
    """The first GPU that is given as a `torch.device`, or as an object's `.device`."""
    for value in values:
        kind = type(value)
        if kind in _NO_HOLDERS:
            continue
        for item in value if kind is list or kind is tuple else (value,):
            if type(item) not in _NO_HOLDERS and (found := _gpu_of(item)):
                return found
    return None


def _gpu_of(value: Any) -> torch.device | None:
    """The GPU that an object of any class says it is on, if it will say."""
    with suppress(Exception):
        if type(value) is not torch.device:
            # Not `value.device`: a `__getattr__` may load or create what it is asked.
            value = object.__getattribute__(value, "device")
        if type(value) is torch.device and _backend_of(value):
            return value
    return None


def _context_for_traced_call(values: list[Any]) -> _Switch | None:
    """The search for a tensor again, in the little Python that Dynamo can follow."""
    kinds = [kind for kind in _TRACEABLE if getattr(torch, kind).is_available()]
    if not kinds:
        return None
    # Lists come last: Dynamo can say of any value whether it is a tensor, but fails
    # on `isinstance` of some, such as kernels and their descriptors.
    for value in values:
        if torch.is_tensor(value) and value.device.type in kinds:
            return _switch_to(value.device)
    for value in values:
        for item in value if isinstance(value, (list, tuple)) else ():
            if torch.is_tensor(item) and item.device.type in kinds:
                return _switch_to(item.device)
    return None


def _as_device(where: Any) -> Any:
    if not isinstance(where, int):  # Dynamo cannot ask a dynamic one for attributes
        where = getattr(where, "device", where)
    if isinstance(where, str):
        return torch.device(where)
    if isinstance(where, int):
        if where < 0:
            return torch.device("cpu")
        return torch.device(_accelerator(), operator.index(where))
    if not hasattr(where, "type"):
        raise TypeError(
            "device_context needs a tensor or a device, or a device's name or index, "
            f"not {type(where).__name__}"
        )
    return where


def _accelerator() -> str:
    """The kind of device that a bare index refers to."""
    if _cuda.is_available():
        return "cuda"
    return "cpu" if _is_tracing() else _C._get_accelerator().type


def _backend_of(device: torch.device) -> Any:
    """The module that selects `device`, such as `torch.cuda`, or None."""
    # A device without an index means the current one.
    if device.index is None or device.type == "cpu":
        return None
    backend = getattr(torch, device.type, None)
    can_select = hasattr(backend, "current_device") and hasattr(backend, "device_count")
    return backend if can_select else None


def _switch_to(device: torch.device, may_be_fake: bool = False) -> _Switch | None:
    """A context that selects `device`, or None if there is nothing to do."""
    backend: Any
    if _is_tracing():
        # The graph may run under another current device, so it always switches.
        if device.type not in _TRACEABLE or device.index is None:
            return None
        backend = getattr(torch, device.type)
        return backend.device(device) if backend.is_available() else None
    backend = _backend_of(device)
    count = backend.device_count() if backend else 0
    # A fake tensor can be on a GPU that this machine does not have.
    if count < 2 or (may_be_fake and device.index >= count):
        return None
    if backend.current_device() == device.index:
        return None
    if not hasattr(backend, "device"):
        return _set_and_restore(backend, device.index)
    # Unlike `set_device`, this creates no context on the device that it returns to.
    switch: _Switch = backend.device(device)
    return switch


@contextmanager
def _set_and_restore(backend: Any, index: int) -> Iterator[None]:
    earlier = backend.current_device()
    backend.set_device(index)
    try:
        yield
    finally:
        backend.set_device(earlier)
