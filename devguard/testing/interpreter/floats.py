"""Right arithmetic for bfloat16 and float8, which numpy lacks.

The interpreter keeps them as unsigned integers, rounds wrongly when it casts them, and does
arithmetic on the raw bits. Here they are widened to float32 and rounded back by torch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl

from devguard.testing import hooks

_NARROW = {
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
    tl.float8e4b8: torch.float8_e4m3fnuz,
    tl.float8e5b16: torch.float8_e5m2fnuz,
}


def install(patches: hooks.Patches) -> None:
    patches.replace(hooks.CAST, lambda builder, value, dtype: handle(numbers(value), dtype))
    patches.replace(hooks.FLOAT_CAST, _cast_with_rounding)
    for hook in (hooks.UNARY, hooks.BINARY, hooks.FMA):
        patches.wrap(hook, _in_float32)
    patches.wrap(hooks.DOT, lambda dot, builder, *args: dot(builder, *map(_widened, args)))
    patches.wrap(hooks.REDUCE_OR_SCAN, _reduce_in_float32)
    # Triton 3.6 has no bfloat16 constants, and its plain `maximum` lets NaN win, unlike a GPU's.
    patches.set(hooks.CAST.owner, "get_bf16", lambda _, x: handle(np.array([x]), tl.bfloat16))
    # numpy 2 refuses -1 as an unsigned number.
    patches.set(hooks.CAST.owner, "get_all_ones_value", lambda _, to: handle(np.array([-1]), to))
    patches.replace(hooks.MAX_NUMBER, lambda builder, a, b: builder.binary_op(a, b, np.fmax))
    patches.replace(hooks.MIN_NUMBER, lambda builder, a, b: builder.binary_op(a, b, np.fmin))


def _is_narrow(value: Any) -> bool:
    return (
        isinstance(value, hooks.HANDLE.value)
        and value.data.dtype.kind == "u"
        and not value.dtype.scalar.is_ptr()
        and value.dtype.scalar in _NARROW
    )


def numbers(value: Any) -> Any:
    """The numpy array of the values that a handle holds."""
    if not _is_narrow(value):
        return value.data
    bits = torch.from_numpy(np.array(value.data, order="C"))
    return bits.view(_NARROW[value.dtype.scalar]).float().numpy()


def handle(array: Any, dtype: Any) -> Any:
    """A handle that holds `array` rounded to the nearest values of `dtype`."""
    dtype = dtype.scalar
    if dtype.is_ptr() or dtype not in _NARROW:
        return hooks.HANDLE(array.astype(hooks.NUMPY_DTYPE(dtype)), dtype)
    wide, narrow = torch.from_numpy(np.array(array, np.float32, order="C")), _NARROW[dtype]
    if dtype.is_fp8():  # a GPU saturates, where torch overflows to NaN
        wide = wide.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
    bits = wide.to(narrow).view(torch.uint8 if dtype.is_fp8() else torch.uint16)
    return hooks.HANDLE(bits.numpy(), dtype)


def _cast_with_rounding(builder: Any, value: Any, dtype: Any, rounding: Any) -> Any:
    exact = numbers(value)
    result = handle(exact, dtype)
    if getattr(rounding, "name", None) == "RTZ":
        # Floats of one sign are ordered like their bits, so one less is one step towards zero.
        bits = result.data.view(f"u{result.data.itemsize}")
        bits -= abs(numbers(result)) > abs(exact)
    return result


def _widened(value: Any) -> Any:
    return hooks.HANDLE(numbers(value), tl.float32) if _is_narrow(value) else value


def _in_float32(original: Callable[..., Any], builder: Any, *args: Any) -> Any:
    result = original(builder, *map(_widened, args))
    # The interpreter gives a comparison its operands' type, and a later broadcast believes that.
    if result.data.dtype == np.bool_:
        return hooks.HANDLE(result.data, tl.int1)
    return handle(result.data, args[0].dtype) if _is_narrow(args[0]) else result


def _reduce_in_float32(original: Callable[..., Any], reduction: Any, inputs: Any) -> Any:
    if not isinstance(inputs, tuple):  # the original calls back with a tuple
        return original(reduction, inputs)
    results = original(
        reduction, tuple(x.to(tl.float32) if _is_narrow(x.handle) else x for x in inputs)
    )
    return tuple(
        result.to(x.dtype) if _is_narrow(x.handle) else result
        for result, x in zip(results, inputs, strict=True)
    )
