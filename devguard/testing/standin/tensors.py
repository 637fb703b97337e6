"""Makes tensors appear to be on the stand-in devices, while one real device holds them all."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from devguard.testing import hooks
from devguard.testing.calls import as_device, only_names_a_device, with_device_keyword
from devguard.testing.labels import (
    HOST,
    PINNED,
    device_of,
    index_of,
    label_of,
    set_label,
    storage_of,
    tensors_in,
)
from devguard.testing.standin.current import valid

_CPU = torch.device("cpu")
_GETTERS: dict[Any, Callable[[Tensor], object]] = {
    vars(Tensor.__base__)["device"].__get__: device_of,
    vars(Tensor.__base__)["is_cuda"].__get__: lambda tensor: index_of(tensor) != HOST,
    vars(Tensor.__base__)["is_cpu"].__get__: lambda tensor: device_of(tensor).type == "cpu",
    Tensor.get_device: index_of,
}
_MAY_RETURN_THEIR_INPUT = (Tensor.to, torch.as_tensor, torch.asarray)
_CROSS_DEVICE_OPERATORS = ("aten::copy_", "aten::set_", "aten::_foreach")
_BUILT_IN_NAMESPACES = ("aten", "prim", "prims", "profiler")

# The real device behind the stand-ins. Empty outside a block, where a thread that was started
# inside one may still have the modes below.
_memory: list[torch.device] = []


def _real_device(index: int) -> torch.device:
    return _CPU if index == HOST else _memory[0]


def _gpu_labels(tensors: Iterable[Tensor]) -> list[int]:
    labels = dict.fromkeys(label_of(tensor) for tensor in tensors)
    return [label for label in labels if label is not None and label >= 0]


def _adopt(tensors: Iterable[Tensor], index: int) -> None:
    """Label what torch allocated in C++, where it sees only the real device."""
    for tensor in tensors:
        with hooks.NO_FUNCTION_MODES():
            if label_of(tensor) is None and tensor.device == _memory[0]:
                set_label(tensor, index)


class _Move(torch.autograd.Function):
    """A copy to another device, whose gradient is copied back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, index: int) -> Tensor:
        with hooks.NO_FUNCTION_MODES():
            ctx.source, ctx.real_source = index_of(tensor), tensor.device
            return set_label(tensor.to(_real_device(index), copy=True), index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        with hooks.NO_FUNCTION_MODES():
            return set_label(gradient.to(ctx.real_source, copy=True), ctx.source), None


class _PythonCalls(TorchFunctionMode):
    """Answers questions about devices from labels, and turns requests for a device into labels."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _memory:
            return func(*args, **(kwargs or {}))
        if func in _GETTERS:
            return _GETTERS[func](args[0])
        if only_names_a_device(func):
            if args and isinstance(args[0], int):
                args = (as_device(args[0]), *args[1:])
            return func(*args, **(kwargs or {}))
        func, args, kwargs = with_device_keyword(func, args, kwargs)
        if _memory[0] == _CPU:  # a machine without a GPU cannot pin memory
            if func is Tensor.pin_memory:
                return set_label(args[0].clone(), PINNED)
            if kwargs.pop("pin_memory", False):
                return set_label(func(*args, **kwargs), PINNED)
        if kwargs.get("device") is not None and kwargs["device"].type in ("cpu", "cuda"):
            return _call_for_device(func, args, kwargs)
        result = func(*args, **kwargs)
        # `new_tensor` and `deepcopy`, for example, call no operator on their input.
        if isinstance(result, Tensor) and label_of(result) is None:
            inputs = [arg for arg in args if isinstance(arg, Tensor)]
            is_new = all(storage_of(result) is not storage_of(tensor) for tensor in inputs)
            if is_new and (labels := _gpu_labels(inputs)):
                _adopt([result], labels[0])
        return result


def _call_for_device(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    device = kwargs["device"]
    if device.type == "cpu":
        index = HOST
    else:
        index = torch.cuda.current_device() if device.index is None else valid(device.index)
    kwargs["device"] = _real_device(index)
    if func in _MAY_RETURN_THEIR_INPUT and args and isinstance(args[0], Tensor):
        source = args[0]
        if index_of(source) != index:
            source = _Move.apply(source, index)  # type: ignore[no-untyped-call]
        return func(source, *args[1:], **kwargs)
    result = func(*args, **kwargs)
    for tensor in tensors_in(result):
        set_label(tensor, index)
    return result


class _Operators(hooks.DISPATCH_MODE.value):  # type: ignore[misc,name-defined]
    """Puts each operator's results on its inputs' device. This sees backward's operators too."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        labels = _gpu_labels(tensors_in((args, kwargs))) if _memory else []
        if not labels or func.name().startswith(_CROSS_DEVICE_OPERATORS):
            return _run_operator(func, args, kwargs)
        if func.namespace not in _BUILT_IN_NAMESPACES:
            # A custom operator is user code: run its CUDA body, and let that see the labels.
            with _observed():
                cuda = hooks.DISPATCH_KEY_SET(hooks.DISPATCH_KEY.value.CUDA)
                result = func.redispatch(cuda, *args, **kwargs)
        elif len(labels) > 1:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"cuda:{labels[0]} and cuda:{labels[1]}, in {func.name()}"
            )
        else:
            result = _run_operator(func, args, kwargs)
        _adopt(tensors_in(result), labels[0])
        return result


def _run_operator(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # By now a `device=` names the real device, and must not be taken for a user's request.
    with hooks.NO_FUNCTION_MODES():
        return func(*args, **kwargs)


@contextmanager
def _python_calls_observed() -> Iterator[None]:
    # torch takes a mode off the stack while it handles a call, so callbacks need it put back.
    active = any(isinstance(mode, _PythonCalls) for mode in hooks.FUNCTION_MODES())
    with nullcontext() if active else _PythonCalls():
        yield


@contextmanager
def _observed() -> Iterator[None]:
    # Not `with _Operators():`, which also sets flags that all threads share.
    hooks.PUSH_DISPATCH_MODE(_Operators())
    try:
        with _python_calls_observed():
            yield
    finally:
        hooks.POP_DISPATCH_MODE(None)


def _run_thread(original: Callable[[Any], None], thread: Any) -> None:
    with _observed():
        original(thread)


def _push_saved_tensor_hooks(original: Callable[..., None], pack: Any, unpack: Any) -> None:
    original(_python_calls_observed()(pack), _python_calls_observed()(unpack))


def _on_gradients_device(apply: Callable[..., Any]) -> Callable[..., Any]:
    """The autograd engine selects a node's device before it runs it, but only a real device."""

    def run(node: Any, *gradients: Any) -> Any:
        labels = _gpu_labels(tensors_in(gradients))
        if not labels:
            return apply(node, *gradients)
        _adopt(tensors_in(gradients), labels[0])  # the zeros that stand for unused outputs
        with torch.cuda.device(labels[0]):
            return apply(node, *gradients)

    return run


def install(patches: hooks.Patches, memory: torch.device) -> None:
    _memory.append(memory)
    patches.callback(_memory.pop)
    patches.wrap(hooks.THREAD_MAIN, _run_thread)
    patches.replace(hooks.RUN_BACKWARD, _python_calls_observed()(hooks.RUN_BACKWARD.value))
    patches.wrap(hooks.SAVED_TENSOR_HOOKS, _push_saved_tensor_hooks)
    node = hooks.BACKWARD_NODE.value
    for name in hooks.BACKWARD_METHODS:
        if hasattr(node, name):
            patches.set(node, name, _on_gradients_device(getattr(node, name)))
    patches.enter_context(_observed())
