"""Runs a launch's programs one after another, in place, on host memory."""

import itertools
import threading
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from devguard.testing import hooks
from devguard.testing.interpreter import floats, language
from devguard.testing.labels import unobserved

_one_at_a_time = threading.Lock()  # the interpreter's state is global


def interpret(source: Any, grid: tuple[int, int, int], args: tuple[Any, ...]) -> None:
    kernel, builder = source.fn, hooks.BUILDER.value
    if kernel.is_gluon():
        raise InterpreterError(f"simulated devices cannot run the Gluon kernel {source.name}")
    # The language is patched for this launch only, so that real compiling still works after it.
    with _one_at_a_time, unobserved(), np.errstate(all="ignore"), hooks.Patches() as patches:
        program = language.install(patches)(kernel)
        values = {
            name: _argument(value, source.signature.get(name, "constexpr"))
            for name, value in zip(kernel.arg_names, args, strict=True)
        }
        builder.set_grid_dim(*grid)
        try:
            for z, y, x in itertools.product(*map(range, reversed(grid))):
                builder.set_grid_idx(x, y, z)
                program(**values)
        except Exception as error:
            raise InterpreterError(
                f"{source.name} failed on a simulated device: {error!r}"
            ) from error


def _argument(value: Any, kind: Any) -> Any:
    """`value` as the type, such as "fp32" or "*bf16", for which Triton would have compiled."""
    if isinstance(kind, tuple):
        items = map(_argument, value, kind)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if kind == "constexpr":
        return value.value if isinstance(value, tl.constexpr) else value
    if isinstance(value, int | float):
        dtype = tl.str_to_ty(kind, None)
        return tl.tensor(floats.handle(np.array([value]), dtype), dtype)
    return hooks.CONVERT_ARGUMENT(value)


def as_if_compiled(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """Send a kernel that was defined under TRITON_INTERPRET=1 the same way as any other."""
    if not hasattr(kernel, "devguard_jit"):
        kernel.devguard_jit = triton.JITFunction(kernel.fn, **kernel.kwargs)
        kernel.devguard_jit.pre_run_hooks = kernel.pre_run_hooks
    return kernel.devguard_jit.run(*args, **kwargs)
