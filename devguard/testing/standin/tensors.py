"""Makes tensors appear to be on the stand-in devices, while one real device holds them all.

Two modes do it: `functions` sees calls from Python, and `Operators` here sees what they become.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from devguard.testing import hooks, scopes
from devguard.testing.labels import HOST, UNDECIDED, label_of, set_label, tensors_in
from devguard.testing.standin import (
    backward,
    cuda_only,
    fakes,
    functions,
    overrides,
    placement,
    shortcut,
)

_BUILT_IN_NAMESPACES = ("aten", "prim", "prims", "profiler")
_LIFT = torch.ops.aten.lift_fresh.default  # its input is a list that C++ has just made a tensor
_PACK = torch.ops.aten._pack_padded_sequence.default  # its batch sizes stay on the host

run_on_gpu = cuda_only.run  # a built-in operator. A dry run replaces this.


class _Operators(hooks.DISPATCH_MODE.value):  # type: ignore[misc,name-defined]
    """Puts each operator's results on its inputs' device. This sees backward's operators too."""

    supports_higher_order_operators = True
    only_places_results = True  # how `shortcut` knows this mode

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled in a block, and the wrapper that skips is slow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not placement.memory:
            return func(*args, **kwargs)
        if (result := shortcut.dispatch(func, args, kwargs)) is not shortcut.DECLINED:
            return result
        inputs = tensors_in((args, kwargs) if kwargs else args)
        labels = [label_of(tensor) for tensor in inputs]
        gpus = placement.gpus_among(labels)
        index = gpus[0] if gpus else _index_without_labels(func, inputs)
        if index is None:
            result = _run_built_in(func, args, kwargs)
            if placement.is_simulated():
                _mark_undecided(func, labels, result)
            return result
        if isinstance(func, hooks.HIGHER_ORDER_OPERATOR.value):
            result = _run_higher_order(func, args, kwargs)
        elif _is_tracing() or any(kind.__module__.startswith("torch._sub") for kind in types):
            result = func(*args, **kwargs)
        elif types:
            with _users_code(kwargs, index) as kwargs:
                result = types[0].__torch_dispatch__(func, types, args, kwargs)
        elif func.namespace == "c10d":  # a collective's thread would inherit the modes, and fail
            result = _run_built_in(cuda_only.run, (func, *args), kwargs)
        elif placement.requested() != HOST and overrides.has_cuda_kernel(func):
            result = _run_cuda_kernel(func, index, args, kwargs)
        elif func.namespace not in _BUILT_IN_NAMESPACES:
            with _users_code(kwargs, index) as kwargs:  # one body for every device
                result = func.redispatch(_key_of(placement.memory[0].type), *args, **kwargs)
        elif placement.may_span_gpus(func):
            result = _run_built_in(run_on_gpu, (func, *args), kwargs)
            placement.adopt([t for t in inputs if label_of(t) == UNDECIDED], index)
            if len(gpus) > 1 or len(placement.gpus_among(labels[:1])) == 0:
                return result
        else:
            if len(set(labels)) > 1 and placement.tracing_on() is None:
                placement.refuse_mixing(func, inputs, labels)
            result = _run_built_in(run_on_gpu, (func, *args), kwargs)
        if func is _PACK:
            set_label(result[1], HOST)
        placement.adopt(tensors_in(result), index)
        return result


def _index_without_labels(func: Any, inputs: list[Tensor]) -> int | None:
    """The GPU of a factory, or of a traced operator whose inputs have lost their labels."""
    if not inputs and placement.requested() not in (None, HOST):
        return placement.requested()
    return None if func.namespace in _BUILT_IN_NAMESPACES else placement.tracing_on()


def _mark_undecided(func: Any, labels: list[int | None], result: Any) -> None:
    """What C++ makes from nothing, as in `backward`, may be meant for a GPU or for the host."""
    if func is _LIFT:
        if not functions.is_on():  # else Python has made it, with `torch.from_numpy`
            placement.adopt(tensors_in(result), UNDECIDED)
    elif all(label == UNDECIDED for label in labels):
        placement.adopt(tensors_in(result), UNDECIDED)


def _is_tracing() -> bool:
    keys = hooks.TRACING_MODE_KEYS.value.__members__.values
    return bool(hooks.DISPATCH_MODE_COUNT()) and any(map(hooks.TRACING_MODE, keys()))


@functools.cache
def _key_of(device_type: str) -> Any:
    return hooks.DISPATCH_KEY_SET(getattr(hooks.DISPATCH_KEY.value, device_type.upper()))


def _run_built_in(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # By now a `device=` names the real device, and must not be taken for a user's request.
    with hooks.NO_FUNCTION_MODES():
        if placement.is_simulated():
            return func(*args, **kwargs)
        # A Python kernel that torch's C++ calls from here cannot see labels, so cannot guard.
        return scopes.call_unjudged(func, args, kwargs)


def _run_cuda_kernel(func: Any, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with _users_code(kwargs, index) as kwargs, _ToCudaKernel():
        return func(*args, **kwargs)


class _ToCudaKernel(TorchFunctionMode):
    """`redispatch` takes a number for a tensor, as in `x / 2`, only inside an operator's call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func.redispatch(_key_of("cuda"), *args, **(kwargs or {}))


def _run_higher_order(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _is_tracing():
        return func(*args, **kwargs)
    # Some insist that no dispatch mode is on, so it is put back only for the functions they call.
    args = tuple(observed()(arg) if callable(arg) else arg for arg in args)
    with functions.observed():
        return func.dispatch(hooks.DISPATCH_KEY.value.CPU, *args, **kwargs)


@contextmanager
def _users_code(kwargs: dict[str, Any], index: int) -> Iterator[dict[str, Any]]:
    """Prepare to call Python code from C++: it must see labels, also in its `device=`."""
    if kwargs.get("device") == placement.memory[0]:
        target = index if (asked := placement.requested()) is None else asked
        if target != HOST:
            kwargs = {**kwargs, "device": torch.device("cuda", target)}
    with (
        placement.request(None),
        hooks.WITH_FUNCTION_MODES(),
        observed(),
        backward.guard_of_built_in_node(index),
    ):
        yield kwargs


@contextmanager
def observed() -> Iterator[None]:
    with ExitStack() as stack:
        if not any(isinstance(mode, _Operators) for mode in hooks.DISPATCH_MODES()):
            # Not `with mode:`, which also sets flags that all threads share. The name keeps the
            # mode alive: before torch 2.11, popping one that only the stack holds frees it early.
            mode = _Operators()
            hooks.PUSH_DISPATCH_MODE(mode)
            stack.callback(hooks.POP_DISPATCH_MODE, None)
        with functions.observed():
            yield


def install(patches: hooks.Patches, memory: torch.device) -> None:
    placement.memory.append(memory)
    patches.callback(placement.memory.pop)
    patches.replace(hooks.THREAD_MAIN, observed()(hooks.THREAD_MAIN.value))
    backward.install(patches)
    fakes.install(patches)
    overrides.install(patches, _run_cuda_kernel)
    patches.enter_context(observed())
