"""libdevice's functions, for which the interpreter has nothing to call."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from devguard.testing.interpreter.floats import handle


def _from_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    return lambda *arrays: function(*map(torch.tensor, arrays)).numpy()


def _round_half_away(x: Any) -> Any:
    return np.trunc(x + np.copysign(0.5, x))


_SAME_NAME_IN_NUMPY = """
    abs cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmax fmin fmod hypot isinf isnan
    ldexp log log10 log1p log2 nextafter rint signbit sin sinh sqrt tan tanh trunc
"""
_SAME_NAME_IN_TORCH = """
    acos acosh add asin asinh atan atan2 atanh div erf erfc erfinv lgamma mul pow rsqrt sub
"""
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME_IN_NUMPY.split()},
    **{name: _from_torch(getattr(torch, name)) for name in _SAME_NAME_IN_TORCH.split()},
    "cospi": lambda x: np.cos(np.pi * x),
    "divide": np.divide,
    "exp10": lambda x: 10.0**x,
    "finite": np.isfinite,
    "float2int": np.rint,
    "fma": lambda x, y, z: x * y + z,
    "isfinite": np.isfinite,
    "llrint": np.rint,
    "llround": _round_half_away,
    "nearbyint": np.rint,
    "normcdf": _from_torch(torch.special.ndtr),
    "powi": np.power,
    "rcp": np.reciprocal,
    "round": _round_half_away,
    "saturate": lambda x: np.clip(np.nan_to_num(x), 0, 1),
    "sinpi": lambda x: np.sin(np.pi * x),
}


def call(builder: Any, library: str, path: str, symbol: str, args: Any, dtype: Any, *_: Any) -> Any:
    arrays = [x.data.astype(np.float64) if x.data.dtype.kind == "f" else x.data for x in args]
    return handle(np.asarray(_find(symbol)(*arrays)), dtype)


def _find(symbol: str) -> Callable[..., Any]:
    # __nv_tanhf, __nv_fast_expf, __nv_fdiv_rn: an `f` or a `d` at either end gives the precision.
    name = re.sub(r"^__nv_(fast_)?|_rn$", "", symbol)
    for candidate in (name, re.sub("[fd]$", "", name), re.sub("^[fd]|f$", "", name)):
        if candidate in _FUNCTIONS:
            return _FUNCTIONS[candidate]
    raise NotImplementedError(f"simulated devices lack the library function {symbol}")
