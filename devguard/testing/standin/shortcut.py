"""Beside a real GPU, most torch calls need no dispatch mode, which costs more than they do.

If a call's tensors are all on one device, so are its results, and the real GPU refuses host tensors
for itself. Whatever may call back into the user's code takes the long way.
"""

import functools
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from devguard.testing import hooks, scopes
from devguard.testing.labels import plain_label_of, tensors_in
from devguard.testing.standin import overrides, placement

DECLINED = object()

_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_SEQUENCES = frozenset({list, tuple})
_INERT = frozenset(
    {int, float, complex, bool, str, type(None), type(...), torch.Size, torch.Generator}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_TORCHS_MODULES = frozenset(
    {"torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch.nn.init"}
    | {f"torch._C{part}" for part in ("", "._nn", "._linalg", "._special", "._fft")}
)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)

# Every call comes this way, and none of these is ever patched.
_no_function_modes, _function_modes = hooks.NO_FUNCTION_MODES.value, hooks.FUNCTION_MODE_COUNT.value
_dispatch_modes, _dispatch_mode = hooks.DISPATCH_MODE_COUNT.value, hooks.DISPATCH_MODE_AT.value
_push, _pop = hooks.PUSH_DISPATCH_MODE.value, hooks.POP_DISPATCH_MODE.value
_saved_tensor_hooks = hooks.TOP_SAVED_TENSOR_HOOKS.value
_is_transforming = hooks.IS_TRANSFORMING.value


def call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a function mode: the result with its labels, or `DECLINED` if `func` was not called."""
    if (
        placement.is_simulated()
        or not _is_torchs_function(func)
        or _dispatch_modes() != 1
        or not hasattr(_dispatch_mode(0), "only_places_results")
        or _function_modes()
        or _saved_tensor_hooks(True)
        or _is_transforming()  # functorch's wrappers hide the tensors that carry the labels
    ):
        return DECLINED
    mode = _pop(None)
    try:
        return _run(func, args, kwargs)
    finally:
        _push(mode)


def dispatch(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The same for the dispatch mode, which still sees the operators of backward."""
    if placement.is_simulated() or not _is_atens(operator) or _dispatch_modes():
        return DECLINED
    return DECLINED if placement.requested() is not None else _run(operator._op, args, kwargs)


def _run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if overrides.any_for_aten() or placement.tracing_on() is not None:
        return DECLINED
    labels: set[int | None] = set()
    with _no_function_modes():
        is_plain = _gather(args, labels) and (not kwargs or _gather(kwargs.values(), labels))
        if not is_plain or len(labels) > 1:
            return DECLINED
        # A Python kernel of torch's own cannot see labels from here, so cannot guard.
        result = scopes.call_unjudged(func, args, kwargs)
        label = labels.pop() if labels else None
        if label is not None and label >= 0:
            if type(result) is Tensor:
                placement.adopt_plain(result, label)
            elif isinstance(result, tuple | list) and func is not Tensor.tolist:
                placement.adopt(tensors_in(result), label)
    return result


@functools.lru_cache(maxsize=4096)
def _is_torchs_function(func: Any) -> bool:
    if isinstance(func, _METHODS):
        return func.__objclass__ is Tensor.__base__
    is_torchs = isinstance(func, _FUNCTIONS) and func.__module__ in _TORCHS_MODULES
    return is_torchs and func.__name__ != "backward"


@functools.lru_cache(maxsize=4096)
def _is_atens(operator: Any) -> bool:
    return isinstance(operator, hooks.OPERATOR.value) and operator.namespace == "aten"


def _gather(values: Iterable[Any], labels: set[int | None]) -> bool:
    """Add the tensors' labels. False if a value is of a kind that could run code of its own."""
    for value in values:
        kind = type(value)
        if kind in _TENSORS:
            labels.add(plain_label_of(value))
        elif kind is slice:
            if not _gather((value.start, value.stop, value.step), labels):
                return False
        elif kind not in _INERT and not (kind in _SEQUENCES and _gather(value, labels)):
            return False
    return True
